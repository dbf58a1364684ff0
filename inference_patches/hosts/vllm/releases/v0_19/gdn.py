"""The GDN layer and its backend, as vLLM 0.19 calls them."""

from typing import Any

import torch
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers.gdn import RoutedGatedDeltaNet
from inference_patches.hosts.vllm.layers.gdn_backend import GdnStep


class WritingGatedDeltaNet(RoutedGatedDeltaNet):
    def forward(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        output[: hidden_states.shape[0]] = self.run(hidden_states)

    def split_ba(self, ba: torch.Tensor) -> list[torch.Tensor]:
        return [part.contiguous() for part in ba.chunk(2, dim=1)]

    def run_core(self, *tensors: torch.Tensor) -> None:
        torch.ops.vllm.gdn_attention_core(*tensors, self.prefix)


def follow_speculation() -> None:
    """Tell every step how many tokens the last one accepted, and which sequences have drafts.

    vLLM tells a builder only in steps with drafts, though the step after one needs it as well.
    """

    @patching.wrap(GPUModelRunner, "_build_attention_metadata")
    def with_speculation(build: Any, runner: GPUModelRunner, **arguments: Any) -> Any:
        steps, _ = built = build(runner, **arguments)
        accepted, drafts = runner.num_accepted_tokens.gpu, runner.num_decode_draft_tokens.gpu
        if not arguments.get("use_spec_decode"):
            drafts.fill_(-1)
        for step in steps.values():
            if isinstance(step, GdnStep) and step.batch.accepted is None:
                own = slice(len(step.batch.lengths))
                step.batch = step.batch._replace(accepted=accepted[own], drafts=drafts[own])
        return built
