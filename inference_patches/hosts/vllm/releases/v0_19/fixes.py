"""Fixes for faults of vLLM 0.19 that a V100's owner would otherwise run into."""

import logging
import os
import re
from typing import Any

import torch

from inference_patches import secret_options
from inference_patches.hosts.vllm import patching

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def allow_one_sequence() -> None:
    """Let a hybrid model start with --max-num-seqs 1 on Triton attention.

    vLLM then measures its graphs' memory on a throwaway cache of two blocks, and asserts because
    it cannot tell the block axis from the K/V axis. Triton's layout needs no change anyway.
    """
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    @patching.wrap(GPUModelRunner, "_update_hybrid_attention_mamba_layout")
    def unless_ambiguous(
        update_layout: Any, runner: GPUModelRunner, caches: dict[str, Any]
    ) -> None:
        if not any(isinstance(c, torch.Tensor) and c.shape[:2] == (2, 2) for c in caches.values()):
            update_layout(runner, caches)


def capture_the_largest_batch() -> None:
    """Give every batch up to --max-num-seqs a full graph, unless the user chose the sizes.

    vLLM pads a batch to its next size, but captures no decode beyond the limit. So with a limit of
    12, batches of 9 to 12 would run without.
    """
    from vllm.config import VllmConfig

    @patching.wrap(VllmConfig, "_set_cudagraph_sizes")
    def with_the_largest(set_sizes: Any, config: VllmConfig) -> None:
        compilation = config.compilation_config
        is_chosen = compilation.cudagraph_capture_sizes or compilation.max_cudagraph_capture_size
        set_sizes(config)
        sizes = compilation.cudagraph_capture_sizes
        largest = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
        if sizes and not is_chosen and largest <= config.scheduler_config.max_num_batched_tokens:
            compilation.cudagraph_capture_sizes = sorted({*sizes, largest})
            compilation.max_cudagraph_capture_size = max(largest, *sizes)


def allow_expandable_segments() -> None:
    """vLLM's all-reduce shares a graph's own tensors over IPC, which that allocator forbids.

    It then copies them to its shared buffer first, as it does outside graphs.
    """
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce

    settings = " ".join(os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES)
    if re.search(r"expandable_segments\s*:\s*True", settings):

        @patching.wrap(CustomAllreduce, "all_reduce")
        def from_a_copy(reduce: Any, *args: Any, **options: Any) -> Any:
            return reduce(*args, **options | {"registered": False})


def keep_secrets_out_of_the_log() -> None:
    """vLLM logs its arguments as they were given."""

    def masking(record: logging.LogRecord) -> bool:
        if isinstance(record.args, dict):
            record.args = {
                k: "***" if k in secret_options.NAMES else v for k, v in record.args.items()
            }
        return True

    logging.getLogger("vllm.entrypoints.utils").addFilter(masking)


def stop_while_starting() -> None:
    """vLLM swallows a SIGTERM that comes while its engine loads, and goes on to serve."""
    from vllm.v1.engine import utils

    @patching.wrap(utils, "wait_for_engine_startup")
    def until_stopped(wait: Any, *args: Any, **kwargs: Any) -> None:
        try:
            wait(*args, **kwargs)
        except KeyboardInterrupt:  # which is what its handler makes of SIGTERM too
            raise SystemExit("Stopped while starting.") from None


def keep_the_prompts_states() -> None:
    """A draft's graphs reuse the memory from which vLLM later takes `prompt_logprobs`."""
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    @patching.wrap(GPUModelRunner, "sample_tokens")
    def from_a_copy(sample: Any, runner: GPUModelRunner, *args: Any, **kwargs: Any) -> Any:
        if runner.num_prompt_logprobs and (step := runner.execute_model_state) is not None:
            runner.execute_model_state = step._replace(hidden_states=step.hidden_states.clone())
        return sample(runner, *args, **kwargs)
