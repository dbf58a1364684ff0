"""Against FP64, from the values as they were before the cache took them."""

import itertools
from collections.abc import Iterator

import torch

from inference_patches import envs
from inference_patches.ops import attention
from inference_patches.suites.attention.samples import (
    RANK_OF_27B,
    Heads,
    Sample,
    sample,
)
from inference_patches.suites.support.checks import Check, GuardedOutput, close_to_fp64, same_bits

_HEADS = (RANK_OF_27B, Heads(24, 4, 256, 784), Heads(16, 2, 128, 16), Heads(9, 3, 64, 16))
_DECODE_LIMIT = 1.5
_PREFILL_LIMIT = 2.5  # it rounds the weights too
_LONGEST = {"cuda": 40_000, "cpu": 1300}


def _exact(drawn: Sample, mask: attention.Mask = attention.CAUSAL) -> torch.Tensor:
    rows = []
    bounds = itertools.pairwise(drawn.batch.starts.tolist())
    for (start, stop), context in zip(bounds, drawn.contexts, strict=True):
        if drawn.cache.is_e4m3:
            scales = torch.stack(drawn.cache[1:])[:, None, :, None]
            context = (context / scales).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scales
        keys, values = context.double()
        queries = drawn.queries[start:stop].double().unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * drawn.scale
        hidden, own = torch.full_like(scores[0, 0], -torch.inf), len(keys) - len(queries)
        reach = mask.window or len(keys)
        scores += hidden.tril(own - reach) + hidden.triu(own + (1 if mask.is_causal else reach))
        rows.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(dim=-1), values).flatten(1))
    return torch.cat(rows)


def _guarded_like(heads: torch.Tensor) -> GuardedOutput:
    return GuardedOutput(len(heads), heads[0].numel(), heads.device)


def _decoded(
    drawn: Sample, batch: attention.Batch, mask: attention.Mask = attention.CAUSAL
) -> torch.Tensor:
    out = _guarded_like(drawn.queries)
    target = out.target().view_as(drawn.queries)
    most = int(batch.starts.diff().max())
    attention.decode_into(target, drawn.queries, drawn.cache, batch, drawn.scale, most, mask=mask)
    return out.result()


def _check_decode(case: str, heads: Heads, e4m3: bool, device: torch.device) -> Iterator[Check]:
    lengths = [_LONGEST[device.type], 1, 3, 15, 16, 17, 783, 784, 785]
    drawn = sample(heads, [(1, n) for n in lengths], e4m3, device)
    together, exact = _decoded(drawn, drawn.batch), _exact(drawn)
    yield close_to_fp64(f"decode {case}", together, exact, _DECODE_LIMIT)
    # The short contexts' results are larger, and would hide the long one's error.
    yield close_to_fp64(f"decode {case}, longest", together[:1], exact[:1], _DECODE_LIMIT)


def _check_drafts(case: str, heads: Heads, e4m3: bool, device: torch.device) -> Iterator[Check]:
    lengths = [_LONGEST[device.type] + 7, 1, 3, 15, 16, 17, 783, 784, 785]
    drawn = sample(heads, [(min(n, 1 + n % 16), n) for n in lengths], e4m3, device)
    first = int(drawn.batch.starts[1])
    out, exact = _decoded(drawn, drawn.batch), _exact(drawn)
    yield close_to_fp64(f"drafts {case}", out, exact, _DECODE_LIMIT)
    yield close_to_fp64(f"drafts {case}, longest", out[:first], exact[:first], _DECODE_LIMIT)
    block = attention.Mask(window=300, is_causal=False)
    out, exact = _decoded(drawn, drawn.batch, block), _exact(drawn, block)
    yield close_to_fp64(f"drafts {case}, a block in a window", out, exact, _DECODE_LIMIT)
    starts, contexts, tables = drawn.batch
    with envs.BATCH_INVARIANT.turned_on():
        together = _decoded(drawn, drawn.batch)
        one = attention.Batch(starts[:2].clamp(max=1), contexts[:1] + 1 - first, tables[:1])
        alone = _decoded(drawn, one)
    yield same_bits(f"decode {case} = alone", [together[:1]], [alone[:1]])


def _check_prefill(case: str, heads: Heads, e4m3: bool, device: torch.device) -> Iterator[Check]:
    for tokens, length in (
        (100, 100),
        (33, _LONGEST[device.type]),
        (600, _LONGEST[device.type] // 2),
    ):
        drawn = sample(heads, [(tokens, length)], e4m3, device)
        out = _guarded_like(drawn.queries)
        target, table = out.target().view_as(drawn.queries), drawn.batch.tables[0]
        attention.prefill_into(target, drawn.queries, drawn.cache, table, length, drawn.scale)
        name = f"prefill {case}, {tokens} of {length}"
        yield close_to_fp64(name, out.result(), _exact(drawn), _PREFILL_LIMIT)


def _check_conversion(device: torch.device) -> Check:
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.float16)
    values = every.nan_to_num().view(-1, 1, 256)
    blocks = torch.zeros(1, 2, len(values), 1, 256, dtype=torch.uint8, device=device)
    one = torch.ones(1, device=device)
    cache = attention.PagedCache(blocks, one, one)
    attention.write(cache, values, values, torch.arange(len(values), device=device))
    read = values.new_zeros(2, *values.shape)
    attention.gather_into(read, cache, one.int() - 1, 0, len(values))
    expected = values.float().clamp(-448, 448).to(torch.float8_e4m3fn).half()
    return same_bits("every FP16 value to E4M3 and back", list(read), [expected] * 2)


def verify(device: torch.device) -> Iterator[Check]:
    attention.prepare(device)
    yield _check_conversion(device)
    for heads, e4m3 in itertools.product(_HEADS, (False, True)):
        case = f"{heads.queries}/{heads.kv} x {heads.size} {'E4M3' if e4m3 else 'FP16'}"
        yield from _check_decode(case, heads, e4m3, device)
        yield from _check_drafts(case, heads, e4m3, device)
        yield from _check_prefill(case, heads, e4m3, device)
