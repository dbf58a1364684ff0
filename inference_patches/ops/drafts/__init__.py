"""Choosing drafts, extending them from a request's text, and accepting them.

See docs/design/speculation.md.
"""

import torch

from inference_patches.formats import packed, table
from inference_patches.formats import screen as screens
from inference_patches.formats.packed import PackedWeight
from inference_patches.formats.screen import Screen
from inference_patches.ops import linear
from inference_patches.ops.drafts import reference
from inference_patches.ops.drafts.arguments import CANDIDATES, Sampling, Texts
from inference_patches.runtime import devices, native

__all__ = ["CANDIDATES", "Sampling", "Texts"]

_WIDEST = native.limit("candidate_width")
_TERMS = native.limit("screen_terms")


def prepare(device: torch.device) -> None:
    devices.load("drafts", device)


def refusal(dtype: torch.dtype, width: int) -> str | None:
    """Why `candidates` cannot take such logits."""
    if dtype != torch.float16 or width % reference.UNIT or width > _WIDEST:
        return f"a rank's logits are not float16, a multiple of 8 wide and at most {_WIDEST}"
    return None


def candidates(logits: torch.Tensor) -> torch.Tensor:
    """Of one rank's logits, the best of each of 256 interleaved parts. Only `choose` reads them."""
    if not logits.is_cuda:
        return reference.candidates(logits)
    out = logits.new_empty((len(logits), CANDIDATES), dtype=torch.int32)
    devices.launch("drafts.candidates", out.device, devices.rows(logits), out)
    return out


def screen_of(head: PackedWeight, tokens: int) -> Screen:
    """Of its first rows, with the columns in the order in which its kernels take them."""
    own = head.row_range(0, tokens)
    return screens.build(
        lambda: (linear.as_kernel_input(rows, head) for rows in packed.row_ranges(own)), tokens
    )


def is_worth_screening(rows: int, head: PackedWeight) -> bool:
    """By count, each row of x costs a screen as much as half a bit a weight costs the head."""
    return rows <= 2 * table.sizes(head.format).code_bits


def screened_candidates(x: torch.Tensor, head: PackedWeight, screen: Screen) -> torch.Tensor:
    """As `candidates` of x's logits, of which it computes only two in each part of the screen."""
    if not x.is_cuda:
        exact = linear.reference(x, head)
        return reference.screened(linear.as_kernel_input(x, head), exact, screen)
    codes = screen.signs.new_empty((len(x), screen.signs.shape[1] * screens.UNIT))
    terms = screen.scales.new_empty((len(x), _TERMS))
    out = x.new_empty((len(x), CANDIDATES), dtype=torch.int32)
    inputs = linear.as_kernel_input(x, head), linear.native_weight(head), screen
    devices.launch("drafts.screen", x.device, *inputs, codes, terms, out)
    return out


def choose(joined: torch.Tensor, rank_tokens: int, sampling: Sampling) -> torch.Tensor:
    """A token for each row of the ranks' candidates, drawn with the noise of vLLM's sampler."""
    if not joined.is_cuda:
        return reference.choose(joined, rank_tokens, sampling)
    out = joined.new_empty(len(joined), dtype=torch.int64)
    devices.launch("drafts.choose", out.device, joined, rank_tokens, sampling, out)
    return out


def noise(tokens: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Added to the logits of each row's tokens, it makes their argmax that sampler's draw."""
    if not tokens.is_cuda:
        return reference.noise(tokens, sampling)
    out = tokens.new_empty(tokens.shape, dtype=torch.float32)
    devices.launch("drafts.noise", out.device, tokens.contiguous(), sampling, out)
    return out


def accept(
    tokens: torch.Tensor, inputs: torch.Tensor, starts: torch.Tensor, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence's sampled tokens up to the first that is not the next row's input, then -1.

    Also their counts. `starts` are those of each sequence's rows, and the end of the last.
    """
    accepted, counts = tokens.new_empty((len(starts) - 1, width)), starts.new_empty(len(starts) - 1)
    if tokens.is_cuda:
        devices.launch("drafts.accept", tokens.device, tokens, inputs, starts, accepted, counts)
    else:
        reference.accept_into(accepted, counts, tokens, inputs, starts)
    return accepted, counts


def look_up(drafts: torch.Tensor, known: int, texts: Texts) -> None:
    """Behind its first `known`, fills each row with what followed their longest match."""
    if drafts.is_cuda:
        devices.launch("drafts.look_up", drafts.device, *texts, drafts, known)
    else:
        reference.look_up(drafts, known, texts)
