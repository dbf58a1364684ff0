"""The hooks into vLLM 0.19."""

import itertools
from typing import Any

import torch

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import fp16_routes, machine, patches
from inference_patches.hosts.vllm.layers import decoder
from inference_patches.hosts.vllm.patches import api, kernel_pins
from inference_patches.hosts.vllm.releases.v0_19 import fixes


def register(routes: Routes) -> None:
    fixes.capture_the_largest_batch()
    fixes.stop_while_starting()
    fp16_routes.register(routes)
    if api.is_this_process():
        from inference_patches.hosts.vllm.releases.v0_19 import request_schemas

        request_schemas.install()
    if routes.linear:
        from inference_patches.hosts.vllm.loading import quantization

        quantization.QuantizableLMHead.install()
    if routes.decoder:
        from vllm.config import CompilationConfig

        CompilationConfig._attention_ops.extend(decoder.BATCH_OPERATORS)


def _watch_logits() -> None:
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    from inference_patches.hosts.vllm.patches import overflow

    @patches.wrap(GPUModelRunner, "_sample")
    def watching(sample: Any, runner: Any, logits: torch.Tensor, speculation: Any) -> Any:
        drafts = speculation.num_draft_tokens if speculation else [0] * len(logits)
        starts = [0, *itertools.accumulate(1 + count for count in drafts)]
        overflow.watch(logits, runner.input_batch.req_ids, starts)
        return sample(runner, logits, speculation)

    overflow.mark_outputs(GPUModelRunner)


def before_load(routes: Routes, vllm_config: Any) -> None:
    # Only in a worker: importing vLLM's GDN kernels initialises CUDA.
    from vllm.v1.worker.gpu_worker import Worker

    from inference_patches.hosts.vllm.layers import gdn, gdn_backend
    from inference_patches.hosts.vllm.patches import peer_guard

    gdn.register(gdn.WritingGatedDeltaNet)
    fp16_routes.before_load(routes)
    _watch_logits()
    kernel_pins.pin(vllm_config)
    fixes.allow_one_sequence()
    if vllm_config.speculative_config:
        gdn_backend.follow_speculation()
        fixes.keep_the_prompts_states()
    if vllm_config.parallel_config.tensor_parallel_size > 1 and machine.has_gpu():
        fixes.allow_expandable_segments()
        peer_guard.guard(Worker)


def after_load(model: torch.nn.Module, routes: Routes, vllm_config: Any) -> None:
    fp16_routes.after_load(model, routes, vllm_config)
