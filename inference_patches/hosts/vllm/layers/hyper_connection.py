"""Routes the host's `GatedResidual` modules through our kernels, on the host's own weights."""

import functools
from typing import Any

import torch

from inference_patches.ops import hc
from inference_patches.ops.hc import contract
from inference_patches.plan import Route
from inference_patches.runtime.ranks.peer_channel import PeerChannel

Mixed = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # state, block input, injection


# With more tokens and no ranks to share the weights with, the host's tensor-core products win.
_MAX_UNSHARDED_TOKENS = 4


def _weights(module: Any) -> hc.Weights:
    """Read at every call, since the host may reload or move them."""
    if module.use_combine:
        padded = module.input_mix_weight_down_block_inject.weight
        down = padded[: module.hc_lowrank + module.hc_count]
    else:
        down = module.input_mix_weight_down.weight
    up = module.input_mix_weight_up.weight
    return hc.Weights(module.hc_norm.weight.data, down.data, up.data, module.config.rms_norm_eps)


class _Routed:
    """Goes before the host's class, to which it leaves every call outside the contract.

    The host does not trace this model, so the branch on the token count is live in each capture.
    """

    channel: PeerChannel | None

    def _mix(self, inputs: hc.Inputs) -> Mixed | None:
        weights = _weights(self)
        is_slower = self.channel is None and len(inputs.state) > _MAX_UNSHARDED_TOKENS
        if is_slower or contract.refusal(weights, inputs):
            return None
        out = hc.mix(weights, inputs, self.channel)
        return out.state, out.mixed, out.injection

    def mix(self, hidden_states: torch.Tensor) -> Mixed:
        host: Any = super()
        return self._mix(hc.Inputs(hidden_states)) or host.mix(hidden_states)

    def combine_and_mix(
        self,
        hidden_states: torch.Tensor,
        prev_block_output: torch.Tensor,
        prev_injection: torch.Tensor | None,
    ) -> Mixed:
        host: Any = super()
        inputs = hc.Inputs(hidden_states, prev_block_output, prev_injection)
        return self._mix(inputs) or host.combine_and_mix(*inputs)

    def combine(
        self,
        hidden_states: torch.Tensor,
        block_output: torch.Tensor,
        injection: torch.Tensor | None,
    ) -> torch.Tensor:
        host: Any = super()
        inputs = hc.Inputs(hidden_states, block_output, injection)
        return (
            host.combine(*inputs)
            if contract.refusal(_weights(self), inputs)
            else hc.combine(inputs)
        )


@functools.cache
def _routed(host_class: type) -> type:
    return type(f"Routed{host_class.__name__}", (_Routed, host_class), {})


def route(module: Any, taken: Route, channel: PeerChannel | None) -> None:
    """`channel` joins the ranks, if there are several."""
    module.routes_taken = {"hyper-connection": taken}
    if taken.is_ours:
        hc.prepare(_weights(module).up.device)
        module.__class__ = _routed(module.__class__)
        module.channel = None if taken.reason else channel
