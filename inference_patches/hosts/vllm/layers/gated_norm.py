"""The GDN layer's gated norm: vLLM's Triton kernel, or ours with its bits."""

from typing import Any

import torch
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.third_party.flash_linear_attention.ops import layernorm_guard

from inference_patches.ops import gated_norm


def vllm_norm(
    x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor, eps: float, activation: str
) -> torch.Tensor:
    """The unfused route."""
    if not x.is_cuda:
        return gated_norm.reference(x, z, weight, eps, activation)
    out = gated_norm.allocate(x, z)
    layernorm_guard.layer_norm_fwd(
        x, weight, None, eps, z=z, out=out, is_rms_norm=True, activation=activation
    )
    return out


def has_our_order(x: torch.Tensor) -> bool:
    """From some number of rows on, vLLM sums each in another order."""
    return not x.is_cuda or layernorm_guard.calc_rows_per_block(len(x), x.device) == 1


def routed_norm(
    x: torch.Tensor,
    z: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    activation: str,
    one_pass: bool,
    keeps_order: bool = False,
) -> torch.Tensor:
    is_wanted = one_pass if has_our_order(x) else keeps_order
    admitted = is_wanted and gated_norm.refusal(x, z, weight, activation) is None
    return (gated_norm.gated_norm if admitted else vllm_norm)(x, z, weight, eps, activation)


def replacement_refusal(norm: Any) -> str | None:
    """Why the layer keeps this norm module, or None if `RoutedNorm` can stand for it."""
    if type(norm) is not RMSNormGated:
        return f"vLLM's {type(norm).__name__} has priority"
    if norm.bias is not None or norm.group_size is not None or not norm.norm_before_gate:
        return "the norm has a bias or groups, or follows its gate"
    return None


class RoutedNorm(torch.nn.Module):
    def __init__(self, norm: RMSNormGated, one_pass: bool, keeps_order: bool) -> None:
        """With `keeps_order`, a row has the same bits among any number of rows."""
        super().__init__()
        self.weight, self.eps, self.activation = norm.weight, norm.eps, norm.activation
        self.choices = one_pass, keeps_order
        if any(self.choices):
            gated_norm.prepare(self.weight.device)

    def forward(self, x: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        return routed_norm(x, z, self.weight, self.eps, self.activation, *self.choices)
