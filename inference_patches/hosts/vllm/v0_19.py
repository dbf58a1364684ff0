"""The hooks into vLLM 0.19."""

import itertools
from typing import Any

import torch

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import (
    admission,
    api,
    decoder,
    fp16_routes,
    mends,
    patching,
    tuning,
)


def register(routes: Routes) -> None:
    mends.capture_the_largest_batch()
    mends.stop_while_starting()
    fp16_routes.register(routes)
    if api.is_this_process():
        from inference_patches.hosts.vllm.api import older_schemas

        older_schemas.install()
    if routes.linear:
        from inference_patches.hosts.vllm import quantization

        quantization.QuantizableLMHead.install()
    if routes.decoder:
        from vllm.config import CompilationConfig

        CompilationConfig._attention_ops.extend(decoder.BATCH_OPERATORS)


def _watch_logits() -> None:
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    from inference_patches.hosts.vllm import overflow

    @patching.wrap(GPUModelRunner, "_sample")
    def watching(sample: Any, runner: Any, logits: torch.Tensor, speculation: Any) -> Any:
        drafts = speculation.num_draft_tokens if speculation else [0] * len(logits)
        starts = [0, *itertools.accumulate(1 + count for count in drafts)]
        overflow.watch(logits, runner.input_batch.req_ids, starts)
        return sample(runner, logits, speculation)

    overflow.mark_outputs(GPUModelRunner)


def before_load(routes: Routes, vllm_config: Any) -> None:
    # Only in a worker: importing vLLM's GDN kernels initialises CUDA.
    from vllm.v1.worker.gpu_worker import Worker

    from inference_patches.hosts.vllm import gdn, gdn_backend, peer_guard

    gdn.register(gdn.WritingGatedDeltaNet)
    fp16_routes.before_load(routes)
    _watch_logits()
    tuning.pin(vllm_config)
    mends.allow_one_sequence()
    if vllm_config.speculative_config:
        gdn_backend.follow_speculation()
        mends.keep_the_prompts_states()
    if vllm_config.parallel_config.tensor_parallel_size > 1 and admission.has_gpu():
        mends.allow_expandable_segments()
        peer_guard.guard(Worker)


def after_load(model: torch.nn.Module, routes: Routes, vllm_config: Any) -> None:
    fp16_routes.after_load(model, routes, vllm_config)
