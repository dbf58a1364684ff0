"""The hooks into vLLM 0.19."""

import itertools
from typing import Any

import torch

from inference_patches.envs import FeatureFlags
from inference_patches.hosts.vllm import api, patching
from inference_patches.hosts.vllm.layers import decoder
from inference_patches.hosts.vllm.platform import kernel_pins
from inference_patches.hosts.vllm.releases.v0_19 import fixes
from inference_patches.plan import Cards, Plan


def register(flags: FeatureFlags) -> None:
    fixes.capture_the_largest_batch()
    fixes.stop_while_starting()
    fixes.keep_secrets_out_of_the_log()
    if api.is_this_process():
        from inference_patches.hosts.vllm.releases.v0_19 import request_schemas

        request_schemas.install()
    if flags.linear:
        from inference_patches.hosts.vllm.loading import quantization

        quantization.QuantizableLMHead.install()
    if flags.decoder:
        from vllm.config import CompilationConfig

        CompilationConfig._attention_ops.extend(decoder.BATCH_OPERATORS)


def _watch_logits() -> None:
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    from inference_patches.hosts.vllm.engine import overflow

    @patching.wrap(GPUModelRunner, "_sample")
    def watching(sample: Any, runner: Any, logits: torch.Tensor, speculation: Any) -> Any:
        drafts = speculation.num_draft_tokens if speculation else [0] * len(logits)
        starts = [0, *itertools.accumulate(1 + count for count in drafts)]
        overflow.watch(logits, runner.input_batch.req_ids, starts)
        return sample(runner, logits, speculation)

    overflow.mark_outputs(GPUModelRunner)


def before_load(plan: Plan, vllm_config: Any) -> None:
    from vllm.v1.worker.gpu_worker import Worker

    from inference_patches.hosts.vllm.layers.gdn import register as register_gdn
    from inference_patches.hosts.vllm.platform import peer_guard
    from inference_patches.hosts.vllm.releases.v0_19 import gdn

    register_gdn(gdn.WritingGatedDeltaNet)
    _watch_logits()
    kernel_pins.pin(vllm_config)
    fixes.allow_one_sequence()
    if vllm_config.speculative_config:
        gdn.follow_speculation()
        fixes.keep_the_prompts_states()
    if plan.engine.ranks > 1 and plan.engine.cards is not Cards.NONE:
        fixes.allow_expandable_segments()
        peer_guard.guard(Worker)
