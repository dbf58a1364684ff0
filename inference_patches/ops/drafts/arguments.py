"""What the operators on drafts work on."""

from typing import NamedTuple

import torch

from inference_patches.runtime import native

CANDIDATES = native.limit("draft_candidates")  # of a row of logits
SCORED = native.limit("screen_teams")  # rows of each part of a screen
LONGEST_MATCH = native.limit("lookup_match")  # beyond which the later of two matches wins


class Sampling(NamedTuple):
    requests: torch.Tensor  # int64 [row]: its index in the last four; a negative one is greedy
    positions: torch.Tensor  # int64 [row], of the token before the draft
    temperatures: torch.Tensor  # float32
    seeds: torch.Tensor  # int64
    top_k: torch.Tensor  # int32
    top_p: torch.Tensor  # float32


class Texts(NamedTuple):
    tokens: torch.Tensor  # int32 [request, position]
    lengths: torch.Tensor  # int32 [request]
    requests: torch.Tensor  # int64 [sequence]: its index in those; a negative one is left alone
