"""vLLM's Qwen3-Next block of experts, built around our stacks and run on our operators."""

import functools
from typing import Any
from unittest import mock

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.models import qwen3_next

from inference_patches.errors import SetupError
from inference_patches.formats.packed import PackedWeight, pack_fp16
from inference_patches.formats.schemes import UNQUANTIZED, Scheme
from inference_patches.hosts.vllm import machine, release
from inference_patches.hosts.vllm.layers import linear
from inference_patches.hosts.vllm.layers.experts.stacks import (
    PROJECTIONS,
    ExpertStacks,
)
from inference_patches.hosts.vllm.patches import peer_guard
from inference_patches.ops import all_reduce, fused_linear, gated_product, library, moe, sum2
from inference_patches.ops.linear import linear as multiply

_Block = qwen3_next.Qwen3NextSparseMoeBlock


def _join(routed: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    """The channel is looked up here, as a cached graph must also serve a start that has none."""
    channel = peer_guard.open_channel()
    if channel is None or len(routed) > all_reduce.MAX_FAST_TOKENS or sum2.refusal(routed, shared):
        total: torch.Tensor = get_tp_group().all_reduce(routed + shared)
        return total
    total = routed.new_empty(routed.shape)
    sum2.sum2_into(total, routed, shared, channel)
    return total


_join_op = library.define(
    "vllm_join_experts(Tensor routed, Tensor shared) -> Tensor", _join, library.allocate_like_first
)


def _scheme(vllm_config: Any, prefix: str) -> Scheme | str:
    """Of the routed experts, or the name of one that is not ours."""
    layout = getattr(vllm_config.quant_config, "layout", None)
    if layout is None:
        return "not FP8 or NVFP4" if vllm_config.quant_config else UNQUANTIZED
    stacked = f"{prefix}.experts"
    first = [f"{stacked}.0.{projection}" for projection in PROJECTIONS.values()]
    return layout.shared_scheme([stacked] if layout.holds(stacked) else first) or UNQUANTIZED


def _refusal(vllm_config: Any, scheme: Scheme | str) -> str | None:
    text, parallel = vllm_config.model_config.hf_text_config, vllm_config.parallel_config
    ranks = get_tp_group().world_size
    if isinstance(scheme, str):
        return f"they are {scheme}"
    if scheme is UNQUANTIZED and release.keeps_its_kernels():
        return "not quantised"
    shared = text.shared_expert_intermediate_size
    variants = {
        "the model is not float16": vllm_config.model_config.dtype != torch.float16,
        "LoRA is on": vllm_config.lora_config is not None,
        "expert or data parallelism is on": (
            parallel.enable_expert_parallel or parallel.data_parallel_size > 1
        ),
        "their activation is not SiLU": text.hidden_act != "silu",
        f"a rank's shared expert is not a multiple of {gated_product.UNIT} wide": (
            shared <= 0 or shared % (ranks * gated_product.UNIT)
        ),
        f"{ranks} ranks would cut a group of {scheme.input_granule} {scheme.name} values": (
            ranks > 1 and text.moe_intermediate_size % (ranks * scheme.input_granule)
        ),
    }
    sizes = text.num_experts, text.num_experts_per_tok, text.hidden_size
    reason = next((reason for reason, applies in variants.items() if applies), None)
    return reason or moe.size_refusal(*sizes, text.moe_intermediate_size // ranks)


def _hold(weight: PackedWeight) -> torch.nn.Module:
    holder = torch.nn.Module()
    linear.PackedMethod().install(holder, weight)
    return holder


def _finish(block: Any) -> None:
    stacks, shared = block.experts, block.shared_expert
    stacks.gate_up, stacks.down = map(_hold, stacks.pack())
    # One product gives the router's logits and the shared expert's gate.
    stacks.router = _hold(
        pack_fp16(torch.cat((block.gate.weight, block.shared_expert_gate.weight)))
    )
    block.gate = block.shared_expert_gate = shared.expert_gate = None
    for layer in (shared.gate_up_proj, shared.down_proj):
        if linear.is_unquantized(layer):
            linear.adopt(layer)
        elif not linear.is_packed(layer):
            raise SetupError(f"{layer.prefix} is not 16-bit, FP8 or NVFP4, as our experts need.")
    device = stacks.router.weight.device
    for operator in (moe, fused_linear, sum2):
        operator.prepare(device)
    block.routes_taken = {"experts": stacks.scheme.format}
    if block.tp_size > 1:
        channel = (
            peer_guard.tensor_parallel_channel()
            if machine.has_gpu()
            else "a CPU has no peer memory"
        )
        block.routes_taken["experts' sum"] = (
            f"host ({channel})" if isinstance(channel, str) else "peer memory"
        )


def finish_all(model: torch.nn.Module) -> bool:
    """Once the weights are loaded. Returns whether any block is ours."""
    blocks = [m for m in model.modules() if isinstance(getattr(m, "experts", None), ExpertStacks)]
    for block in blocks:
        _finish(block)
    return bool(blocks)


def _run(block: Any, x: torch.Tensor) -> torch.Tensor:
    stacks, shared = block.experts, block.shared_expert
    logits = multiply(x, linear.packed_weight(stacks.router))
    experts = moe.Experts(linear.packed_weight(stacks.gate_up), linear.packed_weight(stacks.down))
    routed, openings = moe.moe(x, logits, block.choices, block.renormalizes, experts)
    inner, _ = fused_linear.fused_linear(x, None, linear.packed_weight(shared.gate_up_proj), True)
    gated = multiply(inner, linear.packed_weight(shared.down_proj)) * openings
    total: torch.Tensor = routed + gated if block.tp_size == 1 else _join_op(routed, gated)
    return total


@functools.cache
def install() -> None:
    """The block is in no registry, and Flash-Next subclasses it."""
    build, forward = _Block.__init__, _Block.forward

    def build_ours(block: Any, vllm_config: Any, prefix: str = "", **options: Any) -> None:
        scheme = _scheme(vllm_config, prefix)
        if reason := _refusal(vllm_config, scheme):
            is_packed = isinstance(scheme, Scheme) and scheme is not UNQUANTIZED
            if not release.keeps_its_kernels() or (is_packed and machine.lacks_newer_kernels()):
                raise SetupError(
                    f"On a V100 only our kernels run these experts, and here {reason}."
                )
            build(block, vllm_config, prefix, **options)
            block.routes_taken = {"experts": f"host ({reason})"}
            return
        assert isinstance(scheme, Scheme)
        text = vllm_config.model_config.hf_text_config
        sizes = text.num_experts, text.hidden_size, text.moe_intermediate_size
        stacks = ExpertStacks(scheme, f"{prefix}.experts", *sizes)
        with mock.patch(release.place("experts").replace(":", "."), return_value=stacks):
            build(block, vllm_config, prefix, **options)
        block.choices = text.num_experts_per_tok
        block.renormalizes = getattr(text, "norm_topk_prob", True)

    def run_ours(block: Any, hidden_states: torch.Tensor, **options: Any) -> Any:
        if isinstance(block.experts, ExpertStacks):
            return _run(block, hidden_states)
        return forward(block, hidden_states, **options)

    _Block.__init__, _Block.forward = build_ours, run_ours
