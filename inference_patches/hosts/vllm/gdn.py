"""vLLM's GDN layer with our projections, prefill and norm around its own decode step."""

import functools
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.gdn_linear_attn import GatedDeltaNetAttention

from inference_patches.envs import Routes
from inference_patches.hosts.vllm.gated_norm import RoutedNorm, replacement_refusal
from inference_patches.hosts.vllm.gdn_prefill import RecurrentPrefill
from inference_patches.hosts.vllm.linear import Fp16Method, PackedMethod, packed_weight
from inference_patches.ops import gated_norm, gdn_prefill, gdn_projection

_FLAG_OFF = "its flag is off"
_SPECULATION = "speculation keeps several states per request"


def _is_packed(layer: Any) -> bool:
    return isinstance(layer.quant_method, PackedMethod)


class RoutedGatedDeltaNet(GatedDeltaNetAttention):
    norm: torch.nn.Module

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.has_lora = get_current_vllm_config().lora_config is not None
        self.qkv_width = self.conv_dim // self.tp_size
        self.fused_projection = False
        ba = self.in_proj_ba
        qkv = getattr(self, "in_proj_qkvz", None) or self.in_proj_qkv  # LoRA keeps z apart
        if _is_packed(qkv) and type(ba.quant_method) is UnquantizedLinearMethod:
            ba.quant_method = Fp16Method()

    def choose_routes(self, routes: Routes) -> None:
        """Once the weights are loaded. `routes_taken` is what the route report prints."""
        self.routes_taken = {
            "gated norm": self._choose_norm(routes),
            "GDN projection": self._choose_projection(routes),
            "GDN prefill": self._choose_prefill(routes),
        }

    def _choose_prefill(self, routes: Routes) -> str:
        reason = gdn_prefill.refusal(self.model_config.dtype, self.head_k_dim, self.head_v_dim)
        if reason := reason if routes.attention else _FLAG_OFF:
            return f"host ({reason})"
        gdn_prefill.prepare(self.A_log.device)
        self.chunk_gated_delta_rule = RecurrentPrefill()
        return "Volta"

    def _projection_refusal(self) -> str | None:
        if self.num_spec:
            return _SPECULATION
        if self.has_lora:
            return "LoRA is on"
        if self.gqa_interleaved_layout or not hasattr(self, "in_proj_qkvz"):
            return "the rows are not ordered q, k, v, z"
        layers = (self.in_proj_qkvz, self.in_proj_ba)
        if any(layer.bias is not None for layer in layers):
            return "a projection has a bias"
        if not all(map(_is_packed, layers)):
            return "the projections are not packed"
        qkvz, ba = map(packed_weight, layers)
        return gdn_projection.weight_refusal(qkvz, ba, self.qkv_width)

    def _choose_projection(self, routes: Routes) -> str:
        reason = self._projection_refusal() if routes.fused_projection else _FLAG_OFF
        self.fused_projection = reason is None
        if reason:
            return f"unfused ({reason})"
        gdn_projection.prepare(self.in_proj_qkvz.weight.device)
        return "fused"

    def _choose_norm(self, routes: Routes) -> str:
        norm: Any = self.norm
        if reason := replacement_refusal(norm):
            return f"host ({reason})"
        if not routes.one_pass_norm:
            reason = _FLAG_OFF
        elif self.num_spec:
            reason = _SPECULATION
        else:
            reason = gated_norm.weight_refusal(norm.weight, norm.activation)
        self.norm = RoutedNorm(norm, one_pass=reason is None)
        return f"unfused ({reason})" if reason else "one-pass"

    def forward(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        if not self.fused_projection:
            super().forward(hidden_states, output)
            return
        qkv, z, b, a, zeros = gdn_projection.gdn_projection(
            hidden_states,
            packed_weight(self.in_proj_qkvz),
            packed_weight(self.in_proj_ba),
            self.qkv_width,
        )
        # Zeros, because the recurrence leaves the rows that pad a graph's batch unwritten.
        heads = zeros.unflatten(1, (-1, self.head_v_dim))
        torch.ops.vllm.gdn_attention_core(qkv, b, a, heads, self.prefix)
        normed = self.norm(heads.flatten(0, 1), z.view(-1, self.head_v_dim))
        output[: z.shape[0]] = self.out_proj(normed.view_as(z))[0]


@functools.cache
def register() -> None:
    GatedDeltaNetAttention.register_oot(RoutedGatedDeltaNet)
