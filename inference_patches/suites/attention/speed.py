"""One layer of one TP4 rank of the 27B model, beside vLLM's Triton kernels as a V100 gets them."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from inference_patches.ops import attention, gdn_core, read_floor
from inference_patches.runtime import devices
from inference_patches.suites import baselines
from inference_patches.suites.attention.samples import RANK_OF_27B, Sample, sample
from inference_patches.suites.baselines import volta_triton
from inference_patches.suites.decode.samples import gdn_sample
from inference_patches.suites.support import timing

_K, _CHUNK = 1024, 2048
_LARGE = 1 << 30  # as a size of weights: two copies take turns
_FP16, _BOTH = (False,), (False, True)
# The kind of step, its queries, the context in K, and whether the cache is E4M3.
_BY_QUERIES = (
    ("verify", 4, 32, _BOTH),
    ("verify", 8, 32, _BOTH),
    ("verify", 8, 128, _BOTH),
    ("prefill", _CHUNK, 2, _FP16),
    ("prefill", _CHUNK, 32, _BOTH),
    ("prefill", 200, 32, _FP16),
    ("prefill", 32, 32, _FP16),
)


def _torchs_prefill(drawn: Sample) -> timing.Call:
    """Its memory-efficient kernel, which has Volta code, on a context with no pages."""
    queries, causal_from_the_end = drawn.queries[None], 2
    keys, values = drawn.contexts[0][:, None].expand(-1, -1, -1, queries.shape[2], -1)
    arguments = queries, keys, values, *[None] * 5, 0.0, causal_from_the_end
    return partial(torch.ops.aten._efficient_attention_forward, *arguments, scale=drawn.scale)


def _attention_row(
    case: str, sequences: list[tuple[int, int]], e4m3: bool, device: torch.device
) -> dict[str, Any]:
    tokens, length = sequences[0]
    is_decode = not case.startswith("prefill")
    size = len(sequences) * length * 2 * RANK_OF_27B.size * (1 if e4m3 else 2)

    def ours() -> timing.Call:
        queries, cache, batch, scale, _ = sample(RANK_OF_27B, sequences, e4m3, device)
        out = torch.empty_like(queries)
        if is_decode:
            return partial(attention.decode_into, out, queries, cache, batch, scale, tokens)
        return partial(attention.prefill_into, out, queries, cache, batch.tables[0], length, scale)

    def triton() -> timing.Call:
        return baselines.volta_triton_attention(*sample(RANK_OF_27B, sequences, e4m3, device)[:4])

    contenders: dict[str, Callable[[], timing.Call]] = {"ours": ours}
    if baselines.installed() and not e4m3:
        contenders["triton"] = triton
    if is_decode:
        contenders["floor"] = lambda: read_floor.reader(size, device)
    elif not e4m3:
        contenders["torch"] = lambda: _torchs_prefill(sample(RANK_OF_27B, sequences, e4m3, device))
    return timing.timed_row(
        f"{case} E4M3" if e4m3 else case, contenders, size if is_decode else _LARGE
    )


def _gdn_row(device: torch.device) -> dict[str, Any]:
    tokens, norm, batch, cache, layer = gdn_sample([_CHUNK], device)
    out = norm.z.new_empty(norm.z.shape, dtype=torch.float32)
    convolved = tokens._replace(qkv=tokens.qkv.float())
    contenders: dict[str, Callable[[], timing.Call]] = {
        "ours": lambda: partial(gdn_core.recur_into, out, convolved, batch, cache, layer)
    }
    if baselines.installed():
        contenders["triton"] = lambda: baselines.volta_triton_gdn_prefill(tokens, cache.states)
    return timing.timed_row(f"GDN prefill {_CHUNK}", contenders, _LARGE)


def bench(device: torch.device) -> timing.Report:
    attention.prepare(device)
    gdn_core.prepare(device)
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        if baselines.installed():
            os.environ["TRITON_CACHE_DIR"] = scratch
            volta_triton.generate_for_volta()
        rows = [
            _attention_row(f"decode {n}K", [(1, n * _K)], e4m3, device)
            for e4m3 in (False, True)
            for n in (1, 32, 128)
        ]
        rows.append(_attention_row("decode 32 x 4K", [(1, 4 * _K)] * 32, False, device))
        for kind, tokens, n, caches in _BY_QUERIES:
            case, sequences = f"{kind} {tokens} at {n}K", [(tokens, n * _K)]
            rows += [_attention_row(case, sequences, e4m3, device) for e4m3 in caches]
        rows.append(_gdn_row(device))
    notes = ["`triton` is vLLM's kernel as generated for sm_70, which reads no E4M3."]
    if not devices.is_real_volta(device):
        notes.append("Long prefills run this card's cuBLAS kernels, not those for a V100.")
    return timing.Report(rows, notes)
