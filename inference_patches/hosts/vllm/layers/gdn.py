"""vLLM's GDN layer, with whichever of its projections, recurrence and norm the flags make ours."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from inference_patches.hosts.vllm.layers.decoder import mixers
from inference_patches.hosts.vllm.layers.gated_norm import RoutedNorm, replacement_refusal
from inference_patches.hosts.vllm.layers.gdn_backend import VoltaGdnBackend
from inference_patches.hosts.vllm.layers.linear import Fp16Method, is_unquantized, packed_weight
from inference_patches.hosts.vllm.planning import plan_of
from inference_patches.ops import gdn_core, gdn_projection
from inference_patches.plan import GdnPath, GdnRoutes, table


class RoutedGatedDeltaNet(QwenGatedDeltaNetAttention):
    norm: Any
    path, has_our_core = GdnPath.APART, False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fused_gdn_gated_rms_norm = None  # it would bypass the norm's module
        self.qkv_width = self.conv_dim // self.tp_size
        plan, ba = plan_of(get_current_vllm_config()), self.in_proj_ba
        if is_unquantized(ba) and plan.packs_beside_qkv(ba.prefix):
            ba.quant_method = Fp16Method()

    def findings(self) -> dict[str, str | None]:
        """For `Plan.found`."""
        found = {"gated norm": replacement_refusal(self.norm)}
        if self.gqa_interleaved_layout:
            found["GDN projection"] = "the rows are not ordered q, k, v, z"
        elif any(layer.bias is not None for layer in (self.in_proj_qkvz, self.in_proj_ba)):
            found["GDN projection"] = "a projection has a bias"
        if self.beta_scale != 1 or self.use_replayssm:
            found["GDN recurrence"] = "beta is scaled, or ReplaySSM is on"
        return found

    def take(self, routes: GdnRoutes) -> None:
        """Once the weights are loaded."""
        self.path, self.has_our_core = routes.path, routes.recurrence.is_ours
        if routes.norm.is_ours:
            self.norm = RoutedNorm(self.norm, routes.norm.reason is None, routes.keeps_order)
        if self.path is not GdnPath.APART:
            gdn_projection.prepare(self.A_log.device)
        if self.has_our_core:
            gdn_core.prepare(self.A_log.device)
        self.routes_taken = table.of_gdn(routes)

    def _core_weights(self) -> gdn_core.Layer:
        return gdn_core.Layer(self.conv1d.weight.data[:, 0], self.A_log.data, self.dt_bias.data)

    def get_attn_backend(self) -> Any:
        return VoltaGdnBackend if self.has_our_core else super().get_attn_backend()

    def get_cache_checkpoint_alignment(self) -> Any:
        """Our recurrence leaves a state at the end of a step alone."""
        return None if self.has_our_core else super().get_cache_checkpoint_alignment()

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        if self.has_our_core:
            self.draft_gates = gdn_core.with_gates(*self.kv_cache).gates

    def _core_cache(self) -> gdn_core.Cache:
        histories, states = self.kv_cache
        return gdn_core.Cache(histories, states, self.draft_gates)

    def replayed(self, tables: torch.Tensor) -> gdn_core.ReplayedLayer:
        return gdn_core.ReplayedLayer(self._core_cache(), self._core_weights().taps, tables)

    def core_arguments(self) -> tuple[gdn_core.Batch, gdn_core.Cache, gdn_core.Layer] | None:
        """None while vLLM only measures memory."""
        if (steps := get_forward_context().attn_metadata) is None:
            return None
        return steps[self.prefix].batch, self._core_cache(), self._core_weights()

    def _forward_core(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        if not self.has_our_core:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
        elif arguments := self.core_arguments():
            tokens = gdn_core.Tokens(mixed_qkv, b.contiguous(), a.contiguous())
            gdn_core.advance_into(core_attn_out.flatten(1), tokens, *arguments)
        else:
            core_attn_out.zero_()

    def _project_apart(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        """qkv, z, b and a, from vLLM's own linears."""
        ba, _ = self.in_proj_ba(x)
        qkvz, _ = self.in_proj_qkvz(x)
        if not self.gqa_interleaved_layout:
            return qkvz[:, : self.qkv_width], qkvz[:, self.qkv_width :], *self.split_ba(ba)
        *qkv, z, b, a = self.fix_query_key_value_ordering(qkvz, ba)
        return torch.cat([part.flatten(1) for part in qkv], dim=1), z.flatten(1), b, a

    def run(self, x: torch.Tensor) -> Any:
        """In the place of vLLM's pass, which would narrow the readout before its norm."""
        if self.path is GdnPath.FUSED_STEP:
            return mixers.fused_gdn(self, x, None)[0]
        if self.path is GdnPath.FUSED_PROJECTION:
            weights = packed_weight(self.in_proj_qkvz), packed_weight(self.in_proj_ba)
            qkv, z, b, a, readout = gdn_projection.gdn_projection(x, *weights, self.qkv_width)
        else:
            qkv, z, b, a = self._project_apart(x)
        if self.has_our_core:
            readout = z.new_empty(z.shape, dtype=torch.float32)
        elif self.path is GdnPath.APART:
            # vLLM's recurrence leaves the rows that pad a graph's batch unwritten.
            readout = z.new_zeros(z.shape)
        self._forward_core(qkv, b, a, readout.unflatten(1, (-1, self.head_v_dim)))
        normed = self.norm(*(t.reshape(-1, self.head_v_dim).contiguous() for t in (readout, z)))
        return self.out_proj(normed.view(z.shape).to(z.dtype))[0]

    def forward_cuda(self, hidden_states: torch.Tensor, qkvz_input: Any = None) -> Any:
        return self.run(hidden_states)


@functools.cache
def install() -> None:
    QwenGatedDeltaNetAttention.register_oot(RoutedGatedDeltaNet)
