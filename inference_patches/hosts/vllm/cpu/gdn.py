"""A GDN layer's convolution and gated delta rule in FP32, one token at a time."""

import itertools
from typing import Any

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context


def _convolve(layer: Any, qkv: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
    """`history` holds the sequence's last inputs as [time, channel], and is advanced."""
    inputs = torch.cat((history, qkv.to(history.dtype)))
    history.copy_(inputs[-len(history) :])
    windows = inputs.float().unfold(0, layer.conv_kernel_size, 1)
    return functional.silu((windows * layer.conv1d.weight[:, 0].float()).sum(dim=-1))


def _recur(
    layer: Any, qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, stored: torch.Tensor
) -> torch.Tensor:
    """`stored` holds the sequence's state as [head, value, key], and is advanced."""
    heads, key_width = len(stored), layer.key_dim // layer.tp_size

    def unit_heads(flat: torch.Tensor) -> torch.Tensor:
        split = flat.unflatten(1, (-1, layer.head_k_dim))
        unit = split * (split.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
        return unit.repeat_interleave(heads // split.shape[1], dim=1)

    queries = unit_heads(qkv[:, :key_width]) / layer.head_k_dim**0.5
    keys = unit_heads(qkv[:, key_width : 2 * key_width])
    values = qkv[:, 2 * key_width :].unflatten(1, (heads, -1))
    decays = (-layer.A_log.exp() * functional.softplus(a.float() + layer.dt_bias.float())).exp()

    state, outputs = stored.float(), []
    for query, key, value, decay, rate in zip(
        queries, keys, values, decays, b.float().sigmoid(), strict=True
    ):
        state = state * decay[:, None, None]
        surprise = (value[..., None] - state @ key[..., None]) * rate[:, None, None]
        state = state + surprise * key[:, None, :]
        outputs.append((state @ query[..., None])[..., 0])
    stored.copy_(state)
    return torch.stack(outputs)


def forward_core(
    layer: Any,
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
) -> None:
    if (all_metadata := get_forward_context().attn_metadata) is None:  # a warm-up run
        return
    metadata = all_metadata[layer.prefix]
    bounds = itertools.pairwise(metadata.non_spec_query_start_loc.tolist())
    for request, tokens in enumerate(itertools.starmap(slice, bounds)):
        slot = metadata.non_spec_state_indices_tensor[request].item()
        history, state = (cache[slot] for cache in layer.kv_cache)
        if metadata.has_initial_state is not None and not metadata.has_initial_state[request]:
            history.zero_()
            state.zero_()
        qkv = _convolve(layer, mixed_qkv[tokens], history)
        core_attn_out[tokens] = _recur(layer, qkv, b[tokens], a[tokens], state)
