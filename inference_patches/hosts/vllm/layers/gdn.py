"""vLLM's GDN layer, with whichever of its projections, recurrence and norm the flags make ours."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import machine, release
from inference_patches.hosts.vllm.layers.decoder import mixers
from inference_patches.hosts.vllm.layers.gated_norm import RoutedNorm, replacement_refusal
from inference_patches.hosts.vllm.layers.gdn_backend import VoltaGdnBackend
from inference_patches.hosts.vllm.layers.linear import (
    Fp16Method,
    is_packed,
    is_unquantized,
    packed_weight,
)
from inference_patches.ops import gated_norm, gdn_core, gdn_projection

_FLAG_OFF = "its flag is off"
_HostLayer: Any = release.find("GDN layer")


class RoutedGatedDeltaNet(_HostLayer):
    """Each release's subclass adds its way of being called, and `run_core`."""

    norm: Any
    backend: Any = VoltaGdnBackend

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.has_lora = get_current_vllm_config().lora_config is not None
        self.qkv_width = self.conv_dim // self.tp_size
        self.fused_projection = self.has_our_core = self.fused_step = False
        qkv = getattr(self, "in_proj_qkvz", None) or self.in_proj_qkv  # LoRA keeps z apart
        if is_packed(qkv) and is_unquantized(self.in_proj_ba):
            self.in_proj_ba.quant_method = Fp16Method()

    def choose_routes(self, routes: Routes, keeps_order: bool) -> None:
        """Once the weights are loaded. With `keeps_order`, the norm's bits are ours in any batch.

        `routes_taken` is what the route report prints.
        """
        has_our_step = not (self.core_refusal() or self.norm_refusal())  # asks the host's norm
        self.routes_taken = {
            "gated norm": self._choose_norm(routes, keeps_order),
            "GDN projection": self._choose_projection(routes),
            "GDN recurrence": self._choose_core(routes),
        }
        is_wanted = routes.fused_decode and keeps_order
        self.fused_step = is_wanted and self.fused_projection and has_our_step

    def _core_weights(self) -> gdn_core.Layer:
        return gdn_core.Layer(self.conv1d.weight.data[:, 0], self.A_log.data, self.dt_bias.data)

    def core_refusal(self) -> str | None:
        if self.activation not in ("silu", "swish"):
            return f"the convolution's activation is {self.activation}, not SiLU"
        sizes = self.head_k_dim, self.head_v_dim
        return gdn_core.refusal(self._core_weights(), self.get_state_dtype(), *sizes)

    def _choose_core(self, routes: Routes) -> str:
        reason = self.core_refusal() if routes.attention else _FLAG_OFF
        # The reference platform has no other, flag or not.
        self.has_our_core = reason is None or not machine.has_gpu()
        if reason:
            return f"host ({reason})"
        gdn_core.prepare(self.A_log.device)
        return "Volta"

    def layout_refusal(self) -> str | None:
        if self.has_lora:
            return "LoRA is on"
        if self.gqa_interleaved_layout or not hasattr(self, "in_proj_qkvz"):
            return "the rows are not ordered q, k, v, z"
        if any(layer.bias is not None for layer in (self.in_proj_qkvz, self.in_proj_ba)):
            return "a projection has a bias"
        return None

    def _projection_refusal(self) -> str | None:
        if reason := self.layout_refusal():
            return reason
        layers = (self.in_proj_qkvz, self.in_proj_ba)
        if not all(map(is_packed, layers)):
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

    def norm_refusal(self) -> str | None:
        norm = self.norm
        return replacement_refusal(norm) or gated_norm.weight_refusal(norm.weight, norm.activation)

    def _choose_norm(self, routes: Routes, keeps_order: bool) -> str:
        if reason := replacement_refusal(self.norm):
            return f"host ({reason})"
        reason = self.norm_refusal() if routes.one_pass_norm else _FLAG_OFF
        self.norm = RoutedNorm(self.norm, one_pass=reason is None, keeps_order=keeps_order)
        return f"unfused ({reason})" if reason else "one-pass"

    def get_attn_backend(self) -> Any:
        return self.backend if self.has_our_core else super().get_attn_backend()

    def core_arguments(self) -> tuple[gdn_core.Batch, gdn_core.Cache, gdn_core.Layer] | None:
        """None while vLLM only measures memory, or captures the pieces between such calls."""
        if (steps := get_forward_context().attn_metadata) is None:
            return None
        return steps[self.prefix].batch, gdn_core.Cache(*self.kv_cache), self._core_weights()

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
        """qkv, z, b and a, from the host's own linears."""
        ba, _ = self.in_proj_ba(x)
        if not hasattr(self, "in_proj_qkvz"):  # LoRA keeps z apart
            return self.in_proj_qkv(x)[0], self.in_proj_z(x)[0], *self.split_ba(ba)
        qkvz, _ = self.in_proj_qkvz(x)
        if not self.gqa_interleaved_layout:
            return qkvz[:, : self.qkv_width], qkvz[:, self.qkv_width :], *self.split_ba(ba)
        *qkv, z, b, a = self.fix_query_key_value_ordering(qkvz, ba)
        return torch.cat([part.flatten(1) for part in qkv], dim=1), z.flatten(1), b, a

    def run(self, x: torch.Tensor) -> Any:
        """In the place of the host's pass, which would narrow the readout before its norm."""
        if self.fused_step:
            return mixers.fused_gdn(self, x, None)[0]
        if self.fused_projection:
            weights = packed_weight(self.in_proj_qkvz), packed_weight(self.in_proj_ba)
            qkv, z, b, a, readout = gdn_projection.gdn_projection(x, *weights, self.qkv_width)
        else:
            qkv, z, b, a = self._project_apart(x)
        if self.has_our_core:
            readout = z.new_empty(z.shape, dtype=torch.float32)
        elif not self.fused_projection:
            # The host's recurrence leaves the rows that pad a graph's batch unwritten.
            readout = z.new_zeros(z.shape)
        self.run_core(qkv, b, a, readout.unflatten(1, (-1, self.head_v_dim)))
        normed = self.norm(*(t.reshape(-1, self.head_v_dim).contiguous() for t in (readout, z)))
        return self.out_proj(normed.view(z.shape).to(z.dtype))[0]


class WritingGatedDeltaNet(RoutedGatedDeltaNet):
    """As vLLM 0.19 calls it."""

    def forward(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        output[: hidden_states.shape[0]] = self.run(hidden_states)

    def split_ba(self, ba: torch.Tensor) -> list[torch.Tensor]:
        return [part.contiguous() for part in ba.chunk(2, dim=1)]

    def run_core(self, *tensors: torch.Tensor) -> None:
        torch.ops.vllm.gdn_attention_core(*tensors, self.prefix)


@functools.cache
def register(layer_class: type[RoutedGatedDeltaNet]) -> None:
    _HostLayer.register_oot(layer_class)
