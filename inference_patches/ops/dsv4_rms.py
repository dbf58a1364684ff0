"""DeepSeek-V4's query RMS on a fixed tree. docs/design/dsv4.md has the arithmetic.

The ops are opaque on every device, since a compiler would fuse the tree's products and sums.
"""

from typing import Any

import torch

from inference_patches.ops import library
from inference_patches.runtime import devices

HEAD_WIDTH, ROPE_WIDTH = 512, 64
_KERNEL_WIDTHS = range(8, 8192 + 1)
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def tree_mean(values: torch.Tensor) -> torch.Tensor:
    width = values.shape[-1]
    while values.shape[-1] > 1:
        values = values[..., 0::2] + values[..., 1::2]
    return values / width


def _inverse_rms(values: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.rsqrt(tree_mean(values * values) + eps)


def reference(x: torch.Tensor, eps: float) -> torch.Tensor:
    values = x.float()
    return (values * _inverse_rms(values, eps)).to(x.dtype)


def reference_backward(x: torch.Tensor, gradient: torch.Tensor, eps: float) -> torch.Tensor:
    values, gradient = x.float(), gradient.float()
    scale = _inverse_rms(values, eps)
    normed = values * scale
    return ((gradient - normed * tree_mean(gradient * normed)) * scale).to(x.dtype)


def rotate(normed: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """The trainer's RoPE on [tokens, heads, width], by complex `turns` of [tokens, 32]."""
    kept, pairs = normed[..., :-ROPE_WIDTH], normed[..., -ROPE_WIDTH:].float().contiguous()
    turned = torch.view_as_complex(pairs.unflatten(-1, (-1, 2))) * turns[:, None]
    return torch.cat((kept, torch.view_as_real(turned).flatten(-2).to(normed.dtype)), dim=-1)


def _has_kernel(x: torch.Tensor) -> bool:
    if not (x.numel() and x.dtype in _KERNEL_DTYPES and x.shape[-1] in _KERNEL_WIDTHS):
        return False
    if not devices.is_volta_or_newer(x.device):
        return False
    devices.load("dsv4_rms", x.device)
    return True


def norm_into(
    out: torch.Tensor, x: torch.Tensor, gradient: torch.Tensor | None, eps: float
) -> None:
    """To a contiguous `out`: the norm, or given the gradient of the norm, that of x."""
    if not _has_kernel(x):
        out.copy_(reference(x, eps) if gradient is None else reference_backward(x, gradient, eps))
        return
    # The kernel works in place, so a view can be gathered in `out` and needs no temporary.
    if not devices.is_aligned(x):
        x = out.copy_(x)
    if gradient is not None and not devices.is_aligned(gradient):
        gradient = devices.aligned(gradient) if x is out else out.copy_(gradient)
    rows = -1, x.shape[-1]
    gradient_rows = None if gradient is None else gradient.view(rows)
    devices.launch("dsv4_rms.rows", x.device, x.view(rows), gradient_rows, eps, out.view(rows))


def _run(x: torch.Tensor, gradient: torch.Tensor | None, eps: float) -> torch.Tensor:
    out = library.allocate_like_first(x)
    norm_into(out, x, gradient, eps)
    return out


norm = library.register(
    "dsv4_rms(Tensor x, float eps) -> Tensor",
    lambda x, eps: _run(x, None, eps),
    library.allocate_like_first,
)
norm_backward = library.register(
    "dsv4_rms_backward(Tensor x, Tensor gradient, float eps) -> Tensor",
    _run,
    library.allocate_like_first,
)


def _save(ctx: Any, inputs: tuple[torch.Tensor, float], output: torch.Tensor) -> None:
    x, ctx.eps = inputs
    ctx.save_for_backward(x)
    ctx.save_for_forward(x)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
    # For a second derivative: the reference has the same bits, and autograd can follow it.
    backward = reference_backward if torch.is_grad_enabled() else norm_backward
    (x,) = ctx.saved_tensors
    return backward(x, gradient, ctx.eps), None


torch.library.register_autograd("inference_patches::dsv4_rms", _backward, setup_context=_save)


def _over_a_batch(_: Any, axes: Any, x: torch.Tensor, eps: float) -> tuple[torch.Tensor, int]:
    return norm(x.movedim(axes[0], 0), eps), 0


torch.library.register_vmap("inference_patches::dsv4_rms", _over_a_batch)


class TransformableNorm(torch.autograd.Function):
    """For torch.func and forward mode, which an operator's own formula does not reach."""

    generate_vmap_rule = True
    forward, setup_context = staticmethod(norm), staticmethod(_save)
    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: None) -> torch.Tensor:
        """The Jacobian is symmetric."""
        return reference_backward(ctx.saved_tensors[0], tangent, ctx.eps)


def _has_readable_tokens(heads: torch.Tensor) -> bool:
    return devices.is_aligned(heads[0]) and heads.stride(0) * heads.itemsize % 16 == 0


def _run_with_rope(
    x: torch.Tensor, eps: float, rotations: torch.Tensor, positions: torch.Tensor, out: torch.Tensor
) -> None:
    if out.shape != x.shape or positions.shape != x.shape[:1]:
        raise ValueError(
            f"Queries of shape {list(x.shape)} do not match an output of {list(out.shape)} and "
            f"positions of {list(positions.shape)}."
        )
    if not _has_kernel(x):
        turns = torch.view_as_complex(rotations.unflatten(1, (-1, 2)))[positions]
        out.copy_(rotate(reference(x, eps), turns))
        return
    source = x if _has_readable_tokens(x) else devices.aligned(x)
    target = (
        out
        if out.dtype == x.dtype and _has_readable_tokens(out)
        else library.allocate_like_first(x)
    )
    table = devices.aligned(rotations)
    devices.launch("dsv4_rms.rope", x.device, source, eps, table, positions.contiguous(), target)
    if target is not out:
        out.copy_(target)


# x and out are [tokens, heads, 512], and rotations [positions, 64]: cosines and sines in turn.
norm_and_rope = library.register(
    "dsv4_rms_rope(Tensor x, float eps, Tensor rotations, Tensor positions, Tensor(a!) out) -> ()",
    _run_with_rope,
    lambda *_: None,
)
