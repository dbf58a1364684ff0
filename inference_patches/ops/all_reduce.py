"""The all-reduce of a decoder's blocks, alone or with the stream's norm in the same launch.

total = round(sum over the ranks of x), summed in FP32 in rank order.
"""

from collections.abc import Sequence

import torch

from inference_patches.formats.packed import GROUP
from inference_patches.ops import stream_norm
from inference_patches.ops.stream_norm import MAX_WIDTH, Norm, Normed
from inference_patches.runtime import devices
from inference_patches.runtime.ranks.peer_channel import PeerChannel

# Beyond this, bytes count for more than latency, and the channel sends each value twice its size.
MAX_FAST_TOKENS = 16


def prepare(device: torch.device) -> None:
    devices.load("all_reduce", device)
    stream_norm.prepare(device)


def refusal(x: torch.Tensor) -> str | None:
    """Depends on nothing in which ranks can differ, so they all choose alike."""
    if x.dtype != torch.float16:
        return f"x is {x.dtype}, not float16"
    if x.ndim != 2 or not x.numel() or x.shape[1] % GROUP or x.shape[1] > MAX_WIDTH:
        return f"x is not rows of a multiple of {GROUP} values, up to {MAX_WIDTH}"
    return None


def reference(addends: Sequence[torch.Tensor]) -> torch.Tensor:
    """From every rank's x."""
    return sum(addends[1:], start=addends[0].float()).half()


def _launch(out: torch.Tensor, x: torch.Tensor, norm: object, channel: PeerChannel) -> None:
    if reason := refusal(x):
        raise ValueError(f"all_reduce: {reason}")
    devices.launch("all_reduce", x.device, devices.aligned(x), norm, out, channel.memory)


def reduce_into(out: torch.Tensor, x: torch.Tensor, channel: PeerChannel) -> None:
    _launch(out, x, None, channel)


def reduce_and_norm_into(out: Normed, x: torch.Tensor, norm: Norm, channel: PeerChannel) -> None:
    """With the bits of `reduce_into`, followed by the stream's norm."""
    _launch(out.values, x, stream_norm.native_norm(x, norm, out.sum), channel)
