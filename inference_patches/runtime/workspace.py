"""The one scratch buffer of each device, which holds dequantised weights during prefill."""

import torch

from inference_patches.errors import SetupError

# Holds the largest TP4 projection of Qwen3.8-27B (85 MiB) whole; larger weights take several turns.
WORKSPACE_BYTES = 96 << 20

_buffers: dict[torch.device, torch.Tensor] = {}


def reserve(device: torch.device) -> None:
    """Allocate at weight load, so that vLLM's memory plan counts it. It never moves."""
    if device not in _buffers:
        with torch.inference_mode(False):
            _buffers[device] = torch.empty(WORKSPACE_BYTES // 2, dtype=torch.float16, device=device)


def reserved_bytes(device: torch.device) -> int:
    return _buffers[device].nbytes if device in _buffers else 0


def get(device: torch.device) -> torch.Tensor:
    if device not in _buffers:
        raise SetupError(f"{device} has no workspace: prepare the operator when its weights load.")
    return _buffers[device]
