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
from inference_patches.suites.attention.samples import RANK_OF_27B, sample
from inference_patches.suites.baselines import volta_triton
from inference_patches.suites.decode.samples import gdn_sample
from inference_patches.suites.support import timing

_K, _CHUNK = 1024, 2048
_LARGE = 1 << 30  # as a size of weights: two copies take turns


def _attention_row(
    case: str, sequences: list[tuple[int, int]], e4m3: bool, device: torch.device
) -> dict[str, Any]:
    tokens, length = sequences[0]
    size = len(sequences) * length * 2 * RANK_OF_27B.size * (1 if e4m3 else 2)

    def ours() -> timing.Call:
        queries, cache, batch, scale, _ = sample(RANK_OF_27B, sequences, e4m3, device)
        out = torch.empty_like(queries)
        if tokens == 1:
            return partial(attention.decode_into, out, queries, cache, batch, scale, 1)
        return partial(attention.prefill_into, out, queries, cache, batch.tables[0], length, scale)

    def triton() -> timing.Call:
        return baselines.volta_triton_attention(*sample(RANK_OF_27B, sequences, e4m3, device)[:4])

    contenders: dict[str, Callable[[], timing.Call]] = {"ours": ours}
    if baselines.has_volta_kernels() and not e4m3:
        contenders["triton"] = triton
    if tokens == 1:
        contenders["floor"] = lambda: read_floor.reader(size, device)
    return timing.timed_row(
        f"{case} E4M3" if e4m3 else case, contenders, size if tokens == 1 else _LARGE
    )


def _gdn_row(device: torch.device) -> dict[str, Any]:
    tokens, norm, batch, cache, layer = gdn_sample([_CHUNK], device)
    out = norm.z.new_empty(norm.z.shape, dtype=torch.float32)
    convolved = tokens._replace(qkv=tokens.qkv.float())
    contenders: dict[str, Callable[[], timing.Call]] = {
        "ours": lambda: partial(gdn_core.recur_into, out, convolved, batch, cache, layer)
    }
    if baselines.has_volta_kernels():
        contenders["triton"] = lambda: baselines.volta_triton_gdn_prefill(tokens, cache.states)
    return timing.timed_row(f"GDN prefill {_CHUNK}", contenders, _LARGE)


def bench(device: torch.device) -> timing.Report:
    attention.prepare(device)
    gdn_core.prepare(device)
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        if baselines.has_volta_kernels():
            os.environ["TRITON_CACHE_DIR"] = scratch
            volta_triton.generate_for_volta()
        rows = [
            _attention_row(f"decode {n}K", [(1, n * _K)], e4m3, device)
            for e4m3 in (False, True)
            for n in (1, 32, 128)
        ]
        rows.append(_attention_row("decode 32 x 4K", [(1, 4 * _K)] * 32, False, device))
        for tokens, n in ((_CHUNK, 2), (_CHUNK, 32), (32, 32)):
            rows.append(
                _attention_row(f"prefill {tokens} at {n}K", [(tokens, n * _K)], False, device)
            )
        rows.append(_gdn_row(device))
    notes = ["`triton` is vLLM's kernel as generated for sm_70, which reads no E4M3."]
    if not devices.is_real_volta(device):
        notes.append("Our prefill runs torch's kernel for this card, not the one for a V100.")
    return timing.Report(rows, notes)
