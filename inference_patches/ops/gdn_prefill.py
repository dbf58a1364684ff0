"""The gated delta rule over whole prompts, with its queries and keys normalised, in FP32."""

import itertools
from typing import NamedTuple

import torch

from inference_patches.runtime import devices

KEY_SIZE = 128
_VALUE_ROWS = 16


class Tokens(NamedTuple):
    queries: torch.Tensor  # [token, key head, KEY_SIZE]
    keys: torch.Tensor
    values: torch.Tensor  # [token, head, value size]
    log_decays: torch.Tensor  # float32 [token, head]
    rates: torch.Tensor


def prepare(device: torch.device) -> None:
    devices.load("gdn_prefill", device)


def refusal(dtype: torch.dtype, key_size: int, value_size: int) -> str | None:
    if dtype != torch.float16:
        return f"the model is {dtype}, not float16"
    if key_size != KEY_SIZE or value_size % _VALUE_ROWS:
        return f"heads are {key_size} x {value_size}, not {KEY_SIZE} x a multiple of {_VALUE_ROWS}"
    return None


def reference(tokens: Tokens, state: torch.Tensor) -> torch.Tensor:
    """For one sequence, whose FP32 state [head, value size, key size] is advanced."""

    def unit_heads(heads: torch.Tensor) -> torch.Tensor:
        unit = heads * (heads.float().square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
        return unit.repeat_interleave(len(state) // heads.shape[1], dim=1)

    queries = unit_heads(tokens.queries) / state.shape[-1] ** 0.5
    steps = (queries, unit_heads(tokens.keys), tokens.values, tokens.log_decays.exp(), tokens.rates)
    out = torch.empty_like(tokens.values, dtype=torch.float32)
    for at, (query, key, value, decay, rate) in enumerate(zip(*steps, strict=True)):
        state *= decay[:, None, None]
        state += (value[..., None] - state @ key[..., None]) * rate[:, None, None] * key[:, None]
        out[at] = (state @ query[..., None])[..., 0]
    return out


def advance_into(
    out: torch.Tensor, tokens: Tokens, starts: torch.Tensor, states: torch.Tensor
) -> None:
    """`starts` bounds the sequences, and `states` holds one for each, advanced in place."""
    if out.is_cuda:
        devices.launch(
            "gdn_prefill", out.device, *map(devices.aligned, tokens), starts, states, out
        )
        return
    for state, bounds in zip(states, itertools.pairwise(starts.tolist()), strict=True):
        own = slice(*bounds)
        out[own] = reference(Tokens(*(tensor[own] for tensor in tokens)), state)
