"""The paged KV cache, and the copies into and out of it."""

from typing import NamedTuple

import torch

from inference_patches.formats.stored_linear import to_e4m3
from inference_patches.runtime import devices


class PagedCache(NamedTuple):
    """An E4M3 cache is uint8, and stands for code * scale. An FP16 one ignores its scales."""

    values: torch.Tensor  # [block, K or V, token in block, KV head, head size]
    k_scales: torch.Tensor  # float32: one, or one for each KV head
    v_scales: torch.Tensor

    @property
    def block_size(self) -> int:
        return self.values.shape[2]

    @property
    def is_e4m3(self) -> bool:
        return self.values.dtype == torch.uint8

    def scales(self) -> torch.Tensor:
        """Shaped for [token, K or V, KV head, head size]."""
        return torch.stack((self.k_scales, self.v_scales))[..., None]


def write(cache: PagedCache, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> None:
    """A slot is block * block size + token in block. A negative one is skipped."""
    if not len(slots):
        return
    if keys.is_cuda:
        devices.launch(
            "attention.write", keys.device, cache, devices.rows(keys), devices.rows(values), slots
        )
        return
    new, slots = torch.stack((keys, values), dim=1)[slots >= 0], slots[slots >= 0]
    if cache.is_e4m3:
        new = to_e4m3(new.float() / cache.scales()).view(torch.uint8)
    cache.values[slots // cache.block_size, :, slots % cache.block_size] = new


def with_overflow(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The queries, NaN where their own key or value is not finite, which E4M3 would hide."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    return torch.addcmul(grouped, keys[:, :, None] * 0, values[:, :, None]).flatten(1, 2)


def _stored(cache: PagedCache, table: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    stored = cache.values[table[positions // cache.block_size], :, positions % cache.block_size]
    return (stored.view(torch.float8_e4m3fn) if cache.is_e4m3 else stored).float()


def read(cache: PagedCache, table: torch.Tensor, first: int, tokens: int) -> torch.Tensor:
    """The reference: FP32 [K or V, token, KV head, head size]."""
    stored = _stored(cache, table, torch.arange(first, first + tokens, device=table.device))
    return (stored * cache.scales() if cache.is_e4m3 else stored).transpose(0, 1)


def gather_into(
    out: torch.Tensor, cache: PagedCache, table: torch.Tensor, first: int, length: int
) -> None:
    """Fill FP16 [K or V, token, KV head, head size] with one sequence's tokens from `first`.

    They lack the cache's scales, so nothing rounds. Past `length`, the last token is repeated.
    """
    if out.is_cuda:
        devices.launch("attention.gather", out.device, cache, table, first, length, out)
    else:
        positions = torch.arange(first, first + out.shape[1]).clamp(max=length - 1)
        out.copy_(_stored(cache, table, positions).transpose(0, 1))
