"""The operators on drafts in PyTorch. A candidate here is a logit's bits, and then its unit."""

import itertools

import torch
from torch.nn import functional

from inference_patches.formats.screen import Screen, unpacked
from inference_patches.ops.drafts.arguments import (
    CANDIDATES,
    LONGEST_MATCH,
    SCORED,
    Sampling,
    Texts,
)

UNIT = 8
_LARGEST, _WORD = torch.finfo(torch.float16).max, 0xFFFFFFFF


def candidates(logits: torch.Tensor) -> torch.Tensor:
    finite = logits.nan_to_num(-_LARGEST)
    padded = functional.pad(finite, (0, -logits.shape[1] % CANDIDATES), value=-_LARGEST)
    best, turns = padded.unflatten(1, (-1, CANDIDATES)).max(dim=1)
    units = (turns * CANDIDATES + torch.arange(CANDIDATES)) // UNIT * (best > -_LARGEST)
    return torch.stack((best.view(torch.int16), units.short()), dim=2).view(torch.int32)[..., 0]


def screened(x: torch.Tensor, logits: torch.Tensor, screen: Screen) -> torch.Tensor:
    parts, directions = len(screen.scales), screen.directions.float()
    rows = max(SCORED, -(-screen.tokens // parts))
    signs = unpacked(screen.signs[:, :, :rows].transpose(1, 2))[..., : x.shape[1]]
    scores = signs @ (x * directions[-1]).T * screen.scales[:, :rows, None]
    scores += screen.corrections[:, :rows].float() @ (directions[:-1] @ x.float().T)
    tokens = torch.arange(rows * parts).view(rows, parts)
    scores = scores.permute(2, 1, 0).where(tokens < screen.tokens, -torch.inf)
    is_scored = torch.zeros_like(scores, dtype=torch.bool)
    is_scored.scatter_(1, scores.topk(SCORED, dim=1).indices, True)
    own = slice(screen.tokens)
    return candidates(logits[:, own].where(is_scored.flatten(1)[:, own], -torch.inf))


def _rotated(word: torch.Tensor, bits: int) -> torch.Tensor:
    return ((word & _WORD) << bits | (word & _WORD) >> 32 - bits) & _WORD


def _gumbel(tokens: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """From the MurmurHash3 of the seed, the position and the token."""
    seeds, digest = sampling.seeds[sampling.requests, None], torch.zeros_like(tokens)
    for word in (seeds, seeds >> 32, sampling.positions[:, None], tokens):
        digest = (
            _rotated(digest ^ _rotated(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
        )
    digest = digest & _WORD ^ 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        digest = (digest ^ digest >> shift) * factor & _WORD
    return -(-(-(digest.double() + 0.5) / 2**32).log1p()).log().float()


def _temperatures(sampling: Sampling) -> torch.Tensor:
    return sampling.temperatures[sampling.requests].where(sampling.requests >= 0, 0)[:, None]


def noise(tokens: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    return _temperatures(sampling) * _gumbel(tokens, sampling)


def choose(joined: torch.Tensor, rank_tokens: int, sampling: Sampling) -> torch.Tensor:
    bits, units = joined.view(torch.int16).view(len(joined), -1, CANDIDATES, 2).unbind(dim=3)
    logits, ranks = bits.view(torch.float16).float().max(dim=1)
    units = units.gather(1, ranks[:, None])[:, 0].long() & 0xFFFF
    tokens = ranks * rank_tokens + units * UNIT + torch.arange(CANDIDATES) % UNIT

    temperatures = _temperatures(sampling)
    scores = (logits - logits.amax(dim=1, keepdim=True)) / temperatures.where(temperatures > 0, 1)
    is_better = logits[:, None] > logits[..., None]
    is_top_k = is_better.sum(dim=2) < sampling.top_k[sampling.requests, None]
    total = (scores.exp() * is_top_k).sum(dim=1, keepdim=True)
    before = (scores.exp()[:, None] * is_better).sum(dim=2)
    stays = is_top_k & (before < sampling.top_p[sampling.requests, None] * total) | (scores == 0)
    noisy = (scores + _gumbel(tokens, sampling)).where(stays, -torch.inf)
    scores = noisy.where(temperatures > 0, scores)
    return tokens.where(scores == scores.amax(dim=1, keepdim=True), _WORD).amin(dim=1)


def accept_into(
    accepted: torch.Tensor,
    counts: torch.Tensor,
    tokens: torch.Tensor,
    inputs: torch.Tensor,
    starts: torch.Tensor,
) -> None:
    accepted.fill_(-1)
    for at, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        count = 1 + int((tokens[start : stop - 1] == inputs[start + 1 : stop]).cumprod(dim=0).sum())
        accepted[at, :count], counts[at] = tokens[start : start + count], count


def look_up(drafts: torch.Tensor, known: int, texts: Texts) -> None:
    for row, request in zip(drafts, texts.requests.tolist(), strict=True):
        if request < 0:
            continue
        text = torch.cat((texts.tokens[request, : int(texts.lengths[request])], row[:known]))
        follower, places = len(text) - 1, torch.arange(len(text) - known)
        for back in range(min(LONGEST_MATCH, len(text))):
            places = places[places >= back]
            places = places[text[places - back] == text[-1 - back]]
            if back and len(places):
                follower = int(places[-1]) + 1
        row[known:] = text[follower + torch.arange(len(row) - known) % (len(text) - follower)]
