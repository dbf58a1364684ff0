"""Our side of SGLang's `fused_q_norm_rope`. Imports nothing of SGLang."""

from collections.abc import Callable

import torch

from inference_patches.ops import dsv4_rms


def fixed_tree_q_norm_rope(
    q_input: torch.Tensor,
    q_output: torch.Tensor,
    eps: float,
    freqs_cis: torch.Tensor,
    positions: torch.Tensor,
) -> None:
    rotations = torch.view_as_real(freqs_cis).flatten(-2)
    dsv4_rms.norm_and_rope(q_input, eps, rotations, positions, q_output)


def around(
    stock: Callable[..., None],
    q_input: torch.Tensor,
    q_output: torch.Tensor,
    eps: float | None,
    freqs_cis: torch.Tensor,
    positions: torch.Tensor,
) -> None:
    """Only a call with no norm, or of other widths, is left to SGLang: never a layout or dtype."""
    widths = q_input.shape[-1], 2 * freqs_cis.shape[-1]
    is_ours = eps is not None and widths == (dsv4_rms.HEAD_WIDTH, dsv4_rms.ROPE_WIDTH)
    route: Callable[..., None] = fixed_tree_q_norm_rope if is_ours else stock
    route(q_input, q_output, eps, freqs_cis, positions)
