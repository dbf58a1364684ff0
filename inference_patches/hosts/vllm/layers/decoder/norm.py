"""The norm between a decoder's blocks, with the all-reduce of the block before it."""

from typing import Any

import torch
from vllm.distributed import get_tp_group

from inference_patches import envs
from inference_patches.hosts.vllm.platform import peer_guard
from inference_patches.ops import all_reduce, fused_add_rms_norm, library
from inference_patches.ops.fused_add_rms_norm import Norm, Normed


def _reduce_and_norm(x: torch.Tensor, fused: bool, *fields: Any) -> Normed:
    if (channel := peer_guard.channel_to_sum(x)) is None:
        if envs.BATCH_INVARIANT.is_on():  # vLLM's order of summation follows the step's size
            addends = get_tp_group().all_gather(x.unsqueeze(0), dim=0).unbind()
            return fused_add_rms_norm.run(all_reduce.reference(addends), *fields)
        return fused_add_rms_norm.run(get_tp_group().all_reduce(x), *fields)
    if fused:
        out = Normed(*fused_add_rms_norm.allocate(x))
        all_reduce.reduce_and_norm_into(out, x, Norm(*fields), channel)
        return out
    total = x.new_empty(x.shape)
    all_reduce.reduce_into(total, x, channel)
    return fused_add_rms_norm.run(total, *fields)


_reduce_and_norm_op = library.define(
    f"vllm_all_reduce_norm(Tensor x, bool fused, {fused_add_rms_norm.SCHEMA}) -> (Tensor, Tensor)",
    _reduce_and_norm,
    fused_add_rms_norm.allocate,
)


class DecoderNorm(torch.nn.Module):
    """Stands for vLLM's GemmaRMSNorm. With `sums_ranks`, its input is one rank's share."""

    def __init__(self, norm: Any, fused: bool, sums_ranks: bool) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = norm.weight, norm.variance_epsilon
        self.fused, self.sums_ranks = fused, sums_ranks

    def _norm(self, residual: torch.Tensor | None) -> Norm:
        # vLLM's layer starts its residual from the embedding, which is FP16.
        return Norm(
            None if residual is None else residual.float(), self.weight, self.variance_epsilon
        )

    def apply_now(self, x: torch.Tensor, residual: torch.Tensor | None) -> Normed:
        if self.sums_ranks:
            return Normed(*_reduce_and_norm_op(x, self.fused, *self._norm(residual)))
        return fused_add_rms_norm.fused_add_rms_norm(x, self._norm(residual))

    def before_linear(
        self, x: torch.Tensor, residual: torch.Tensor | None
    ) -> tuple[torch.Tensor, Norm | None, torch.Tensor | None]:
        """The linear's input, and either the norm that is left to it or the next residual."""
        if self.fused and not self.sums_ranks:
            return x, self._norm(residual), None
        normed = self.apply_now(x, residual)
        return normed.values, None, normed.sum

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        values, total = self.apply_now(x, residual)
        return values if residual is None else (values, total)
