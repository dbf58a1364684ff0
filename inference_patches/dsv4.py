"""DeepSeek-V4's query RMS for trainers, with the bits of the SGLang route. Needs torch alone."""

from typing import Any

import torch

from inference_patches.ops import dsv4_rms

__all__ = ["DSV4QueryRMSNorm", "dsv4_query_rms_norm", "fixed_tree_mean_last_dim"]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _require_float_rows(x: torch.Tensor) -> None:
    if x.dtype not in _DTYPES:
        raise RuntimeError(f"x must be a floating-point tensor of 16 bits or more, not {x.dtype}.")
    if x.ndim == 0:
        raise RuntimeError("x must have at least one dimension, and is a scalar.")


def _require_tree_width(x: torch.Tensor) -> None:
    width = x.shape[-1]
    if width == 0 or width & (width - 1):
        raise RuntimeError(
            f"The fixed tree needs a last dimension that is a power of two, not {width}."
        )


def fixed_tree_mean_last_dim(x: torch.Tensor) -> torch.Tensor:
    """The mean over the last dimension, which stays with size 1.

    Adds adjacent pairs, level by level, in FP32 (FP64 for FP64), and rounds once to x's dtype.
    """
    _require_float_rows(x)
    _require_tree_width(x)
    return dsv4_rms.tree_mean(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


def dsv4_query_rms_norm(x: torch.Tensor, eps: float, *, batch_invariant: bool) -> torch.Tensor:
    """x * rsqrt(mean(x²) + eps) over the last dimension, in FP32, rounded once to x's dtype.

    With `batch_invariant` the mean is the fixed tree's, and otherwise torch's own.
    """
    _require_float_rows(x)
    if not batch_invariant:
        values = x.float()
        return (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    _require_tree_width(x)
    norm = dsv4_rms.norm if torch.compiler.is_compiling() else dsv4_rms.TransformableNorm.apply
    normed: torch.Tensor = norm(x, eps)
    return normed


class DSV4QueryRMSNorm(torch.nn.Module):
    """For the heads that `wq_b` gives. It has no parameters, so checkpoints do not change.

    `config` is megatron-core's `TransformerConfig`. Its `batch_invariant_mode` is read at each
    call, and `eps` defaults to its `layernorm_epsilon`.
    """

    def __init__(self, config: Any, eps: float | None = None) -> None:
        super().__init__()
        if not hasattr(config, "batch_invariant_mode"):
            raise TypeError(
                f"This {type(config).__name__} has no batch_invariant_mode. Give the "
                "TransformerConfig of a megatron-core that has it, or call dsv4_query_rms_norm."
            )
        self.config = config
        self.eps = config.layernorm_epsilon if eps is None else eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return dsv4_query_rms_norm(x, self.eps, batch_invariant=self.config.batch_invariant_mode)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, batch_invariant={self.config.batch_invariant_mode}"
