"""vLLM's own kernels, as the baselines of `verify` and `bench`. vLLM is imported only on use."""

import functools
import importlib.util
from collections.abc import Callable

import torch

from inference_patches.formats.quantize import Integers
from inference_patches.formats.stored_linear import Stored
from inference_patches.hosts.vllm.releases import adapter
from inference_patches.ops.attention import Batch, PagedCache
from inference_patches.ops.gdn_core import Tokens
from inference_patches.ops.hc import Inputs, Mix
from inference_patches.releases import BY_VERSION, V0_19, V0_35, installed_version

# Makes stock vLLM run FP8 and NVFP4 weight-only on Marlin, even where the card has better.
MARLIN_ENVIRONMENT = {"VLLM_TEST_FORCE_FP8_MARLIN": "1", "VLLM_NVFP4_GEMM_BACKEND": "marlin"}
_MARLIN_CAPABILITY = (7, 5)


def installed() -> bool:
    return importlib.util.find_spec("vllm") is not None


def _keep_libraries_out() -> None:
    """No flag is on in these commands, so vLLM would load what a V100's environment cannot."""
    if installed_version() in BY_VERSION:
        adapter().keep_out_what_cannot_load()


def has_volta_kernels() -> bool:
    return installed_version() == V0_19.version


def has_marlin(device: torch.device) -> bool:
    return has_volta_kernels() and torch.cuda.get_device_capability(device) >= _MARLIN_CAPABILITY


def _marlin_int4(stored: Integers, columns: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Symmetric and with no act-order, as vLLM runs GPTQ's."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    rows, device = len(stored.codes), stored.codes.device
    empty = marlin_utils.marlin_make_empty_g_idx(device)
    words, scales = (
        part.T.contiguous() for part in (stored.codes.view(torch.int32), stored.scales)
    )
    return functools.partial(
        marlin_utils.apply_gptq_marlin_linear,
        weight=_custom_ops.gptq_marlin_repack(words, empty, columns, rows, stored.bits),
        weight_scale=marlin_utils.marlin_permute_scales(scales, columns, rows, stored.group_size),
        weight_zp=empty,
        g_idx=empty,
        g_idx_sort_indices=empty,
        workspace=marlin_utils.marlin_make_workspace_new(device),
        wtype=scalar_types.uint4b8,
        output_size_per_partition=rows,
        input_size_per_partition=columns,
        is_k_full=True,
    )


def marlin(stored: Stored | Integers, columns: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A linear on a copy of the weight that vLLM has repacked for Marlin."""
    if isinstance(stored, Integers):
        return _marlin_int4(stored, columns)
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, marlin_utils_fp8

    rows = len(stored["weight_scale"])
    layer = torch.nn.Module()
    vars(layer).update(
        output_size_per_partition=rows,
        input_size_per_partition=columns,
        orig_dtype=torch.float16,
        params_dtype=torch.float16,
    )
    for name, tensor in stored.items():
        setattr(layer, name.removesuffix("_packed"), torch.nn.Parameter(tensor, False))
    if "weight_packed" in stored:
        layer.weight_global_scale = torch.nn.Parameter(1 / stored["weight_global_scale"][0], False)
        marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
        apply = marlin_utils_fp4.apply_fp4_marlin_linear
    else:
        marlin_utils_fp8.prepare_fp8_layer_for_marlin(layer, size_k_first=False)
        apply = marlin_utils_fp8.apply_fp8_marlin_linear
    return functools.partial(
        apply,
        **dict(layer.named_parameters()),
        workspace=layer.workspace,
        size_n=rows,
        size_k=columns,
        bias=None,
    )


def hyper_connection() -> tuple[Mix, Callable[[Inputs], torch.Tensor]] | None:
    """A module and a lone combine, on the Triton and cuBLAS kernels of a vLLM that has them."""
    if installed_version() != V0_35.version:
        return None
    _keep_libraries_out()
    from inference_patches.suites.baselines import hyper_connections

    return hyper_connections.stock_mix, hyper_connections.stock_combine


def routed_norm() -> Callable[..., torch.Tensor]:
    """The gated norm as the server runs it: (x, z, weight, eps, activation, one_pass)."""
    _keep_libraries_out()
    from inference_patches.hosts.vllm.layers.gated_norm import routed_norm

    return routed_norm


def top_k_top_p() -> Callable[..., torch.Tensor]:
    """Top-k and top-p as vLLM applies them to fewer than eight rows: (logits, k, p)."""
    _keep_libraries_out()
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
    from vllm.model_executor.layers.fla.ops import chunk_gated_delta_rule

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
