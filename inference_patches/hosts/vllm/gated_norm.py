"""The GDN layer's gated norm as one opaque op: vLLM's Triton kernel, or ours with its bits."""

from typing import Any

import torch
from vllm.model_executor.layers.fla.ops import layernorm_guard
from vllm.model_executor.layers.layernorm import RMSNormGated

from inference_patches.ops import gated_norm, library


def host_norm(
    x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor, eps: float, activation: str
) -> torch.Tensor:
    """The unfused route."""
    if not x.is_cuda:
        return gated_norm.reference(x, z, weight, eps, activation)
    out: torch.Tensor = layernorm_guard.rmsnorm_fn(
        x, weight, None, z=z, eps=eps, norm_before_gate=True, activation=activation
    )
    return out


def one_pass_refusal(
    x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor, activation: str
) -> str | None:
    if x.is_cuda and layernorm_guard.calc_rows_per_block(len(x), x.device) != 1:
        return "the host sums this many rows in another order"
    return gated_norm.refusal(x, z, weight, activation)


def _run(
    x: torch.Tensor,
    z: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    activation: str,
    one_pass: bool,
) -> torch.Tensor:
    admitted = one_pass and one_pass_refusal(x, z, weight, activation) is None
    return (gated_norm.gated_norm if admitted else host_norm)(x, z, weight, eps, activation)


routed_norm = library.define(
    "vllm_gated_norm(Tensor x, Tensor z, Tensor weight, float eps, str activation, bool one_pass)"
    " -> Tensor",
    _run,
    library.allocate_like_first,
)


def replacement_refusal(norm: Any) -> str | None:
    """Why the layer keeps this norm module, or None if `RoutedNorm` can stand for it."""
    if type(norm) is not RMSNormGated:
        return f"the host's {type(norm).__name__} has priority"
    if norm.bias is not None or norm.group_size is not None or not norm.norm_before_gate:
        return "the norm has a bias or groups, or follows its gate"
    return None


class RoutedNorm(torch.nn.Module):
    def __init__(self, norm: RMSNormGated, one_pass: bool) -> None:
        super().__init__()
        self.weight, self.eps, self.activation = norm.weight, norm.eps, norm.activation
        self.one_pass = one_pass
        if one_pass:
            gated_norm.prepare(self.weight.device)

    def forward(self, x: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = routed_norm(x, z, self.weight, self.eps, self.activation, self.one_pass)
        return out
