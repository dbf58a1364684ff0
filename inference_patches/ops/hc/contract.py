"""What the hyper-connection kernels take.

A call is refused only for its shapes, dtypes and devices, so all ranks decide it alike.
"""

from typing import NamedTuple

import torch

from inference_patches.runtime import devices, native
from inference_patches.runtime.ranks.peer_channel import CELLS

STREAMS = native.limit("hc_streams")
MAX_TOKENS = native.limit("hc_tokens")
MAX_HIDDEN, MAX_LOWRANK = native.limit("hc_hidden"), native.limit("hc_lowrank")
USUAL_HIDDEN = native.limit("hc_usual_hidden")  # which has kernels of its own
UNIT = native.limit("unit_values")


class Weights(NamedTuple):
    """vLLM's own tensors, or views of them."""

    norm: torch.Tensor  # [streams x hidden], or [hidden] for all streams
    down: torch.Tensor  # [lowrank + streams, streams x hidden]; a final mixer has lowrank rows
    up: torch.Tensor  # [streams x hidden, lowrank]
    eps: float

    @property
    def hidden(self) -> int:
        return len(self.up) // STREAMS

    @property
    def lowrank(self) -> int:
        return self.up.shape[1]

    @property
    def injects(self) -> bool:
        return len(self.down) > self.lowrank


class Inputs(NamedTuple):
    state: torch.Tensor  # [tokens, streams x hidden]
    block_output: torch.Tensor | None = None  # [tokens, hidden]; None: no combine
    injection: torch.Tensor | None = None  # [tokens, streams]; None: a gain of 1


def weight_refusal(weights: Weights) -> str | None:
    norm, down, up, _ = weights
    if up.dtype not in (torch.float16, torch.bfloat16):
        return f"the weights are {up.dtype}, not float16 or bfloat16"
    for tensor in (norm, down, up):
        if (tensor.dtype, tensor.device) != (up.dtype, up.device):
            return "the weights differ in dtype or device"
        if not devices.is_aligned(tensor):
            return "a weight is not aligned and contiguous"
    if up.ndim != 2 or len(up) % STREAMS:
        return f"the up weight has shape {list(up.shape)}, not [{STREAMS} x hidden, low rank]"
    for name, size, limit in (
        ("hidden size", weights.hidden, MAX_HIDDEN),
        ("low rank", weights.lowrank, MAX_LOWRANK),
    ):
        if size % UNIT or not 0 < size <= limit:
            return f"the {name} is {size}, not a multiple of {UNIT} up to {limit}"
    if down.shape not in [(weights.lowrank + extra, len(up)) for extra in (0, STREAMS)]:
        return f"the down weight has shape {list(down.shape)}, which does not match the up weight"
    if norm.shape not in ((len(up),), (weights.hidden,)):
        return f"the norm's weight has shape {list(norm.shape)}, not one stream's or all streams'"
    return None


def sharding_refusal(weights: Weights, ranks: int) -> str | None:
    if STREAMS % ranks:
        return f"the kernels shard over 2 or 4 ranks, not {ranks}"
    if weights.hidden % (UNIT * ranks):
        return f"a share of {ranks} ranks is not a multiple of {UNIT} values"
    return None


def summing_refusal(weights: Weights) -> str | None:
    """Why the first launch cannot also do the all-reduce of the block before it."""
    if weights.up.dtype != torch.float16:
        return f"the all-reduce takes float16, not {weights.up.dtype}"
    if weights.hidden > USUAL_HIDDEN:
        return f"the hidden size is {weights.hidden}, over {USUAL_HIDDEN}"
    return None


def input_refusal(weights: Weights, inputs: Inputs, ranks: int) -> str | None:
    tokens, most = len(inputs.state), MAX_TOKENS
    if ranks > 1:  # a token's share of the output must fit the channel, in pairs of units
        most = min(most, CELLS // 2 // -(-weights.hidden // (2 * UNIT * ranks)))
    if not 0 < tokens <= most:
        return f"the kernels take 1 to {most} tokens, not {tokens}"
    widths = STREAMS * weights.hidden, weights.hidden, STREAMS
    for name, tensor, width in zip(Inputs._fields, inputs, widths, strict=True):
        if tensor is None:
            continue
        if tensor.shape != (tokens, width):
            return f"{name} has shape {list(tensor.shape)}, not {[tokens, width]}"
        if (tensor.dtype, tensor.device) != (weights.up.dtype, weights.up.device):
            return f"{name} is not {weights.up.dtype} on {weights.up.device}"
    return None


def refusal(weights: Weights, inputs: Inputs, ranks: int = 1, is_share: bool = False) -> str | None:
    if is_share and (ranks == 1 or inputs.block_output is None):
        return "a share needs a channel, and a block's output"
    return (
        weight_refusal(weights)
        or sharding_refusal(weights, ranks)
        or (summing_refusal(weights) if is_share else None)
        or input_refusal(weights, inputs, ranks)
    )
