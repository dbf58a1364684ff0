"""A GDN layer between its projections, for prefill, decode and drafts alike.

The fused step has the bits of the convolution, the recurrence and the gated norm, one by one.
What passes between those three is FP32, since a norm follows that takes any magnitude.
"""

import functools
from collections.abc import Sequence

import torch

from inference_patches.ops import gated_norm
from inference_patches.ops.gdn_core import reference
from inference_patches.ops.gdn_core.arguments import (
    Accepted,
    Batch,
    Cache,
    Layer,
    OutputNorm,
    ReplayedLayer,
    Tokens,
)
from inference_patches.runtime import devices, native

__all__ = ["Accepted", "Batch", "Cache", "Layer", "OutputNorm", "ReplayedLayer", "Tokens"]

KEY_SIZE, TAPS = native.limit("gdn_key_size"), native.limit("gdn_taps")
MAX_STEP_TOKENS = native.limit("gdn_step_tokens")  # of a sequence
_VALUE_ROWS = native.limit("gdn_block_rows")
_ARRIVAL_COUNTERS = 32768  # one for each key head and head of each sequence of a step


@functools.cache
def _arrivals(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros(_ARRIVAL_COUNTERS, dtype=torch.int32, device=device)


def prepare(device: torch.device) -> None:
    devices.load("gdn_core", device)
    gated_norm.prepare(device)
    _arrivals(device)


def refusal(
    layer: Layer, cache_types: tuple[torch.dtype, torch.dtype], key_size: int, value_size: int
) -> str | None:
    """Why the kernels cannot take such a layer. The references take any."""
    if not layer.taps.dtype == layer.decay_biases.dtype == torch.float16:
        return f"the model is {layer.taps.dtype}, not float16"
    if cache_types not in ((torch.float16, torch.float16), (torch.float16, torch.float32)):
        return "the convolution's cache is not float16, or the state's neither that nor float32"
    if key_size != KEY_SIZE or value_size % _VALUE_ROWS:
        return f"heads are {key_size} x {value_size}, not {KEY_SIZE} x a multiple of {_VALUE_ROWS}"
    if layer.taps.shape[1] != TAPS:
        return f"the convolution has {layer.taps.shape[1]} taps, not {TAPS}"
    return None


def with_gates(histories: torch.Tensor, states: torch.Tensor) -> Cache:
    """With room for the gates of as many drafts as the histories have room for."""
    slots, drafts, heads = len(states), histories.shape[1] - (TAPS - 1), states.shape[1]
    gates = states.new_zeros((slots, drafts, heads, 2), dtype=torch.float32) if drafts else None
    return Cache(histories, states, gates)


class Replay:
    """A step with drafts stores the state behind its first token. This adds the accepted drafts.

    It must come once between such a step and the next. All the layers take one launch.
    """

    def __init__(self, layers: Sequence[ReplayedLayer]) -> None:
        self._layers, self._checked = tuple(layers), None
        if layers[0].taps.is_cuda:
            self._checked = native.bindings().gdn_core.Replay(devices.marshal(self._layers))

    def __call__(self, accepted: Accepted) -> None:
        if self._checked:
            devices.launch(
                "gdn_core.Replay.run", accepted.requests.device, self._checked, *accepted
            )
            return
        for layer in self._layers:
            reference.replay(layer, accepted)


def convolve_into(
    out: torch.Tensor, qkv: torch.Tensor, batch: Batch, cache: Cache, layer: Layer
) -> None:
    if out.is_cuda:
        devices.launch("gdn_core.convolve", out.device, batch, cache, layer, devices.rows(qkv), out)
    else:
        reference.convolve_into(out, qkv, batch, cache, layer)


def recur_into(out: torch.Tensor, tokens: Tokens, batch: Batch, cache: Cache, layer: Layer) -> None:
    """On convolved tokens. Rows behind the last sequence get zeros."""
    if out.is_cuda:
        devices.launch("gdn_core.recur", out.device, batch, cache, layer, *tokens, out)
    else:
        reference.recur_into(out, tokens, batch, cache, layer)


def advance_into(
    out: torch.Tensor, tokens: Tokens, batch: Batch, cache: Cache, layer: Layer
) -> None:
    """The convolution, and then the recurrence."""
    convolved = tokens.qkv.new_empty(tokens.qkv.shape, dtype=torch.float32)
    convolve_into(convolved, tokens.qkv, batch, cache, layer)
    recur_into(out, tokens._replace(qkv=convolved), batch, cache, layer)


def unfused_step_into(
    out: torch.Tensor, tokens: Tokens, norm: OutputNorm, batch: Batch, cache: Cache, layer: Layer
) -> None:
    heads = torch.empty_like(out, dtype=torch.float32)
    advance_into(heads, tokens, batch, cache, layer)
    width = norm.weight.shape[0]
    rows = (t.view(-1, width) for t in (out, heads, devices.aligned(norm.z)))
    gated_norm.norm_into(next(rows), next(rows), next(rows), *norm[1:])


def is_one_launch(batch: Batch, cache: Cache) -> bool:
    _, heads, value_size, _ = cache.states.shape
    has_counters = batch.lengths.shape[0] * 2 * heads <= _ARRIVAL_COUNTERS
    return batch.longest <= MAX_STEP_TOKENS and value_size == KEY_SIZE and has_counters


def step_into(
    out: torch.Tensor, tokens: Tokens, norm: OutputNorm, batch: Batch, cache: Cache, layer: Layer
) -> None:
    """The convolution, the recurrence and the gated norm."""
    if not (out.is_cuda and is_one_launch(batch, cache)):
        unfused_step_into(out, tokens, norm, batch, cache, layer)
        return
    arguments = devices.rows(tokens.qkv), tokens.b, tokens.a, devices.rows(norm.z), *norm[1:3]
    scratch = _arrivals(out.device), torch.empty_like(out, dtype=torch.float32)
    ending = gated_norm.IS_SILU[norm.activation], *scratch, out
    devices.launch("gdn_core.step", out.device, batch, cache, layer, *arguments, *ending)
