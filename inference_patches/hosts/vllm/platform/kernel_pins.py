"""Fixes the choices that vLLM would make by timing kernels at every start."""

import importlib

import triton

_KERNELS = "vllm.third_party.flash_linear_attention.ops"
# Module and kernel of GDN prefill, to its block sizes and warps. Autotuning compiles 100 variants
# for sm_70, which takes minutes. docs/design/architecture.md says how these were chosen.
VOLTA_PREFILL_CONFIGS: dict[tuple[str, str], tuple[dict[str, int], int]] = {
    ("cumsum", "chunk_local_cumsum_scalar_kernel"): ({}, 2),
    ("chunk_scaled_dot_kkt", "chunk_scaled_dot_kkt_fwd_kernel"): ({"BK": 32}, 8),
    ("solve_tril", "merge_16x16_to_64x64_inverse_kernel"): ({}, 8),
    ("wy_fast", "recompute_w_u_fwd_kernel"): ({}, 8),
    ("chunk_delta_h", "chunk_gated_delta_rule_fwd_kernel_h_blockdim64"): ({"BV": 16}, 8),
    ("chunk_o", "chunk_fwd_kernel_o"): ({"BK": 32, "BV": 32}, 8),
}


def pin_gdn_prefill() -> None:
    for (module, name), (blocks, warps) in VOLTA_PREFILL_CONFIGS.items():
        kernels = importlib.import_module(f"{_KERNELS}.{module}")
        autotuner = getattr(kernels, name).fn  # inside its heuristics
        autotuner.configs = [triton.Config(blocks, num_warps=warps, num_stages=1)]
