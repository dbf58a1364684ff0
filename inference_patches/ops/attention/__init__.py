"""Attention over a paged FP16 or E4M3 cache. See docs/design/attention.md."""

import torch

from inference_patches.ops import act_and_mul
from inference_patches.ops.attention.cache import PagedCache, gather_into, with_overflow, write
from inference_patches.ops.attention.decode import CAUSAL, Batch, Mask, decode_into
from inference_patches.ops.attention.prefill import prefill_into
from inference_patches.runtime import devices, workspace

__all__ = [
    "CAUSAL",
    "Batch",
    "Mask",
    "PagedCache",
    "decode_into",
    "gather_into",
    "prefill_into",
    "with_overflow",
    "write",
]

HEAD_SIZES = (64, 128, 256)
_MAX_KV_HEADS = 64  # a prefill's keys then fit the workspace


def prepare(device: torch.device) -> None:
    devices.load("attention", device)
    act_and_mul.prepare(device)
    workspace.reserve(device)


def refusal(dtype: torch.dtype, head_size: int, kv_heads: int) -> str | None:
    if dtype != torch.float16:
        return f"the model is {dtype}, not float16"
    if head_size not in HEAD_SIZES:
        return f"heads are {head_size} wide, not 64, 128 or 256"
    return f"a rank has over {_MAX_KV_HEADS} KV heads" if kv_heads > _MAX_KV_HEADS else None
