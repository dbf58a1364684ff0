"""The kernels that only a step with drafts launches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from inference_patches.formats.packed import PackedWeight
from inference_patches.formats.quantize import pack
from inference_patches.ops import drafts, gdn_core, linear
from inference_patches.suites.decode import samples
from inference_patches.suites.support import timing, weights
from inference_patches.suites.support.checks import Check, same_bits

_DRAFTS, _ACCEPTED, _KNOWN = 15, 12, 4
_TEXT, _LONGEST_TEXT, _VOCABULARY = 20_000, 256 * 1024, 62080


def _check_replay(device: torch.device) -> Check:
    drafted = samples.gdn_sample([1 + _DRAFTS], device, _DRAFTS)
    plain, ints = drafted.with_own_cache(), drafted.batch.starts.new_tensor
    steps = (
        drafted._replace(batch=drafted.batch._replace(accepted=ints([1]), drafts=ints([_DRAFTS]))),
        plain._replace(batch=plain.batch._replace(starts=ints([0, 1 + _ACCEPTED]))),
    )
    for step in steps:
        gdn_core.step_into(step.norm.z.new_empty(step.norm.z.shape), *step)
    layer = gdn_core.ReplayedLayer(drafted.cache, drafted.layer.taps, drafted.batch.tables)
    gdn_core.Replay([layer])(gdn_core.Accepted(ints([0]).long(), ints([1 + _ACCEPTED]), None))
    case = f"GDN replay of {_ACCEPTED} drafts = a step of them"
    return same_bits(case, [drafted.cache.states], [plain.cache.states])


def _equal(case: str, ours: torch.Tensor, expected: torch.Tensor) -> Check:
    differing = int((ours != expected).sum())
    return Check(case, not differing, f"{differing} of {expected.numel()} differ")


def _check_choice(device: torch.device) -> Check:
    """Eight likely tokens a row, which fall into different candidates."""
    rows = torch.arange(16, device=device)
    likely = torch.randint(_VOCABULARY // 8, (len(rows), 8), device=device) * 8 + rows[:8]
    logits = torch.full((len(rows), _VOCABULARY), -60, dtype=torch.float16, device=device)
    logits.scatter_(1, likely, torch.randn(likely.shape, device=device).half())
    ones = torch.ones(len(rows), device=device)
    sampling = drafts.Sampling(rows, rows, ones, 7 * rows, 20 * ones.int(), ones)
    best = (logits.gather(1, likely) + drafts.noise(likely, sampling)).argmax(dim=1, keepdim=True)
    ours = drafts.choose(drafts.candidates(logits), _VOCABULARY, sampling)
    return _equal("a sampled draft = the noisy argmax", ours, likely.gather(1, best)[:, 0])


def _check_screen(device: torch.device) -> Check:
    """Each state is one of the head's rows, which is thus by far its likeliest."""
    stored = weights.random_stored("fp8", 1000, 512, device)
    exact, head = weights.exact_weight(stored), pack(stored)
    x, greedy = exact[:8].half(), torch.full([8], -1, device=device)
    ones = torch.ones(8, device=device)
    sampling = drafts.Sampling(greedy, greedy, ones, greedy, ones.int(), ones)
    candidates = drafts.screened_candidates(x, head, drafts.screen_of(head, head.rows))
    ours, expected = drafts.choose(candidates, head.rows, sampling), x.double() @ exact.T
    return _equal("a screened draft = the argmax", ours, expected.argmax(dim=1))


def _check_lookup(device: torch.device) -> Iterator[Check]:
    text = torch.randperm(_TEXT, dtype=torch.int32, device=device)
    copied, ints = text[100 : 100 + _DRAFTS].long(), text.new_tensor
    found = copied[None].clone()
    found[:, _KNOWN:] = 0
    drafts.look_up(found, _KNOWN, drafts.Texts(text[None], ints([_TEXT]), ints([0]).long()))
    yield _equal("a lookup = the text behind its match", found[0], copied)

    inputs = copied.int().roll(1)
    inputs[1 + _ACCEPTED] = -1
    accepted, count = drafts.accept(copied, inputs, ints([0, _DRAFTS]), _DRAFTS)
    expected = copied.where(torch.arange(_DRAFTS, device=device) <= _ACCEPTED, -1)
    ours, expected = torch.cat((accepted[0], count)), torch.cat((expected, ints([1 + _ACCEPTED])))
    yield _equal("accepted drafts = those that match", ours, expected)


def verify(device: torch.device) -> Iterator[Check]:
    drafts.prepare(device)
    yield _check_replay(device)
    yield _check_choice(device)
    yield _check_screen(device)
    yield from _check_lookup(device)


def _head_rows(device: torch.device) -> Iterator[dict[str, Any]]:
    head, copy = (
        pack(weights.random_stored(format, _VOCABULARY, samples.HIDDEN, device))
        for format in ("fp8", "nvfp4")
    )
    screen = drafts.screen_of(head, _VOCABULARY)

    def screened(x: torch.Tensor) -> timing.Call:
        own = screen._replace(signs=screen.signs.clone())
        return partial(drafts.screened_candidates, x, head, own)

    def whole(x: torch.Tensor, weight: PackedWeight) -> timing.Call:
        return lambda: drafts.candidates(linear.linear(x, weight))

    for rows in (1, 4, 16):
        x = weights.random_activations(rows, samples.HIDDEN, device)
        contenders = {
            "ours": partial(screened, x),
            "head": partial(whole, x, head),
            "nvfp4": partial(whole, x, copy),
        }
        yield timing.timed_row(f"a draft's candidates M={rows}", contenders, screen.signs.nbytes)


def _lookup_call(device: torch.device) -> timing.Call:
    text = torch.randint(_VOCABULARY, (1, _LONGEST_TEXT), dtype=torch.int32, device=device)
    texts = drafts.Texts(text, text.new_tensor([_LONGEST_TEXT]), text.new_zeros(1).long())
    return partial(drafts.look_up, text[:, :_DRAFTS].long(), _KNOWN, texts)


def timed_rows(device: torch.device) -> list[dict[str, Any]]:
    drafts.prepare(device)
    lookup = {"ours": partial(_lookup_call, device)}
    return [*_head_rows(device), timing.timed_row("lookup in 256K", lookup, 4 * _LONGEST_TEXT)]
