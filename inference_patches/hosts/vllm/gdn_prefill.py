"""Stands for the GDN layer's `chunk_gated_delta_rule`, whose Triton products are slow on Volta."""

import torch

from inference_patches.ops import gdn_prefill


class RecurrentPrefill(torch.nn.Module):
    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor,
        initial_state: torch.Tensor,
        output_final_state: bool,
        cu_seqlens: torch.Tensor,
        use_qk_l2norm_in_kernel: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Tokens come as a batch of one."""
        assert use_qk_l2norm_in_kernel
        tokens = gdn_prefill.Tokens(q[0], k[0], v[0], g[0], beta[0])
        out, states = v.new_empty(v.shape), initial_state.to(torch.float32, copy=True)
        gdn_prefill.advance_into(out[0], tokens, cu_seqlens[: len(states) + 1], states)
        return out, states
