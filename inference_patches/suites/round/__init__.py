"""Rounds of speculation through the server: of the rank twin, or of an owner's checkpoint."""

import torch

from inference_patches.serving.arguments import CommandLine
from inference_patches.suites.round import choices, drafts
from inference_patches.suites.support.timing import Report


def bench(device: torch.device, line: CommandLine | None = None) -> Report:
    """`line` is that of `serve`, for an owner's checkpoint in place of the twin."""
    return choices.compare(line) if line else drafts.time_the_twin(device)
