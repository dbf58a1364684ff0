"""vLLM's own kernels, as the baselines of `verify` and `bench`. vLLM is imported only on use."""

import functools
from collections.abc import Callable

import torch

from inference_patches import vllm_version
from inference_patches.ops.attention import Batch, PagedCache
from inference_patches.ops.gdn_core import Tokens
from inference_patches.ops.hc import Inputs, Mix
from inference_patches.serving import environment


def installed() -> bool:
    environment.add_vllm()
    return vllm_version.installed() == vllm_version.VERSION


def hyper_connection() -> tuple[Mix, Callable[[Inputs], torch.Tensor]] | None:
    """A module and a lone combine, on the Triton and cuBLAS kernels of a vLLM that has them."""
    if not installed():
        return None
    from inference_patches.suites.baselines import hyper_connections

    return hyper_connections.stock_mix, hyper_connections.stock_combine


def routed_norm() -> Callable[..., torch.Tensor]:
    """The gated norm as the server runs it: (x, z, weight, eps, activation, one_pass)."""
    from inference_patches.hosts.vllm.layers.gated_norm import routed_norm

    return routed_norm


def top_k_top_p() -> Callable[..., torch.Tensor]:
    """Top-k and top-p as vLLM applies them to fewer than eight rows: (logits, k, p)."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch


def volta_triton_attention(
    queries: torch.Tensor, cache: PagedCache, batch: Batch, scale: float
) -> Callable[[], object]:
    """A call of vLLM's Triton attention on an FP16 cache, set up as its backend does it."""
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    (tokens, heads, size), kv_heads = queries.shape, cache.values.shape[3]
    threshold = triton_attn.MIN_LAUNCH_GRID_SIZE_2D // kv_heads
    segments = (threshold, heads, triton_attn.NUM_PAR_SOFTMAX_SEGMENTS)
    ones = cache.k_scales.new_ones(len(batch.lengths), kv_heads)
    return functools.partial(
        unified_attention,
        queries,
        *cache.values.unbind(1),
        out=torch.empty_like(queries),
        cu_seqlens_q=batch.starts,
        max_seqlen_q=tokens // len(batch.lengths),
        seqused_k=batch.lengths,
        max_seqlen_k=int(batch.lengths.max()),
        softmax_scale=scale,
        causal=True,
        window_size=(-1, -1),
        block_table=batch.tables,
        softcap=0,
        q_descale=None,
        k_descale=ones,
        v_descale=ones,
        seq_threshold_3D=threshold,
        num_par_softmax_segments=segments[-1],
        softmax_segm_output=ones.new_empty(*segments, size),
        softmax_segm_max=ones.new_empty(segments),
        softmax_segm_expsum=ones.new_empty(segments),
    )


def volta_triton_gdn_prefill(tokens: Tokens, states: torch.Tensor) -> Callable[[], object]:
    """A call of vLLM's chunked Triton kernels on one sequence, in the variants that a V100 gets."""
    from vllm.third_party.flash_linear_attention.ops import chunk_gated_delta_rule

    from inference_patches.hosts.vllm.platform import kernel_pins

    kernel_pins.pin_gdn_prefill()
    both, values = tokens.qkv.unflatten(1, (-1, states.shape[3])).tensor_split(
        [-states.shape[1]], 1
    )
    inputs = *both.chunk(2, dim=1), values, -tokens.a.float().sigmoid(), tokens.b.sigmoid()
    return functools.partial(
        chunk_gated_delta_rule,
        *(tensor[None].contiguous() for tensor in inputs),
        initial_state=states,
        output_final_state=True,
        cu_seqlens=torch.tensor([0, len(values)], dtype=torch.int32, device=states.device),
        use_qk_l2norm_in_kernel=True,
    )
