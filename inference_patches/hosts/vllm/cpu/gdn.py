"""A GDN layer's convolution and gated delta rule in FP32, one token at a time."""

import itertools
from typing import Any

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context

from inference_patches.ops import gdn_prefill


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
    key_width = layer.key_dim // layer.tp_size
    queries, keys = qkv[:, : 2 * key_width].unflatten(1, (2, -1, layer.head_k_dim)).unbind(1)
    values = qkv[:, 2 * key_width :].unflatten(1, (len(stored), -1))
    log_decays = -layer.A_log.exp() * functional.softplus(a.float() + layer.dt_bias.float())
    tokens = gdn_prefill.Tokens(queries, keys, values, log_decays, b.float().sigmoid())
    state = stored.to(torch.float32, copy=True)
    out = gdn_prefill.reference(tokens, state)
    stored.copy_(state)
    return out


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
