"""Routes vLLM's `GatedResidual` modules through our kernels, on vLLM's own weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from inference_patches.ops import hc
from inference_patches.ops.hc import contract
from inference_patches.plan import Route
from inference_patches.runtime.ranks.peer_channel import PeerChannel

Mixed = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # state, block input, injection
SumRanks = Callable[[torch.Tensor], torch.Tensor]


def _most_unsharded_tokens(weights: hc.Weights) -> int:
    """With more, and no ranks to share the weights with, vLLM's products win."""
    has_batch_kernel = weights.up.dtype == torch.float16 and weights.hidden == contract.USUAL_HIDDEN
    return 8 if has_batch_kernel else 4


def _weights(module: Any) -> hc.Weights:
    """Read at every call, since vLLM may reload or move them."""
    if module.use_combine:
        padded = module.input_mix_weight_down_block_inject.weight
        down = padded[: module.hc_lowrank + module.hc_count]
    else:
        down = module.input_mix_weight_down.weight
    up = module.input_mix_weight_up.weight
    return hc.Weights(module.hc_norm.weight.data, down.data, up.data, module.config.rms_norm_eps)


class _Routed:
    """Goes before vLLM's class, to which it leaves every call outside the contract.

    vLLM does not trace this model, so the branch on the token count is live in each capture.
    """

    channel: PeerChannel | None
    sum_ranks: SumRanks | None  # given where the blocks leave their all-reduce to us

    def _mix(self, inputs: hc.Inputs, is_share: bool = False) -> Mixed | None:
        weights, tokens = _weights(self), len(inputs.state)
        if self.channel:
            is_slower = is_share and tokens > self.channel.fast_tokens
        else:
            is_slower = tokens > _most_unsharded_tokens(weights)
        ranks = self.channel.ranks if self.channel else 1
        if is_slower or contract.refusal(weights, inputs, ranks, is_share):
            return None
        out = hc.mix(weights, inputs, self.channel, is_share)
        return out.state, out.mixed, out.injection

    def _pending_sum(self, inputs: hc.Inputs) -> SumRanks | None:
        """A draft's first module gets an embedding, which is whole and has no injection."""
        return None if inputs.injection is None else self.sum_ranks

    def _whole(self, inputs: hc.Inputs) -> hc.Inputs:
        if inputs.block_output is not None and (sum_ranks := self._pending_sum(inputs)):
            return inputs._replace(block_output=sum_ranks(inputs.block_output))
        return inputs

    def mix(self, hidden_states: torch.Tensor) -> Mixed:
        stock: Any = super()
        return self._mix(hc.Inputs(hidden_states)) or stock.mix(hidden_states)

    def combine_and_mix(
        self,
        hidden_states: torch.Tensor,
        prev_block_output: torch.Tensor,
        prev_injection: torch.Tensor | None,
    ) -> Mixed:
        stock: Any = super()
        inputs = hc.Inputs(hidden_states, prev_block_output, prev_injection)
        if self._pending_sum(inputs) and (mixed := self._mix(inputs, is_share=True)):
            return mixed
        inputs = self._whole(inputs)
        return self._mix(inputs) or stock.combine_and_mix(*inputs)

    def combine(
        self,
        hidden_states: torch.Tensor,
        block_output: torch.Tensor,
        injection: torch.Tensor | None,
    ) -> torch.Tensor:
        stock: Any = super()
        inputs = self._whole(hc.Inputs(hidden_states, block_output, injection))
        return (
            stock.combine(*inputs)
            if contract.refusal(_weights(self), inputs)
            else hc.combine(inputs)
        )


@functools.cache
def _routed(vllm_class: type) -> type:
    return type(f"Routed{vllm_class.__name__}", (_Routed, vllm_class), {})


def route(
    module: Any, taken: Route, channel: PeerChannel | None, sum_ranks: SumRanks | None = None
) -> None:
    """`channel` joins the ranks, if there are several."""
    module.routes_taken = {"hyper-connection": taken}
    if taken.is_ours:
        hc.prepare(_weights(module).up.device)
        module.__class__ = _routed(module.__class__)
        module.channel, module.sum_ranks = None if taken.reason else channel, sum_ranks
