"""vLLM's Qwen3-Next block of experts, built around our stacks and run on our operators."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.models import qwen3_next

from inference_patches.errors import SetupError
from inference_patches.formats.packed import PackedWeight, pack_fp16
from inference_patches.formats.schemes import Scheme
from inference_patches.hosts.vllm import patches
from inference_patches.hosts.vllm.layers import linear
from inference_patches.hosts.vllm.layers.experts.stacks import ExpertStacks
from inference_patches.hosts.vllm.patches import peer_guard
from inference_patches.hosts.vllm.planning import plan_of
from inference_patches.hosts.vllm.releases import adapter
from inference_patches.ops import fused_linear, library, moe, sum2
from inference_patches.ops.linear import linear as multiply
from inference_patches.plan import Plan, table

_Block = qwen3_next.Qwen3NextSparseMoeBlock


def _join(routed: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    """The channel is looked up here, as a cached graph must also serve a start that has none."""
    channel = peer_guard.open_channel()
    if channel is None or len(routed) > channel.fast_tokens or sum2.refusal(routed, shared):
        total: torch.Tensor = get_tp_group().all_reduce(routed + shared)
        return total
    total = routed.new_empty(routed.shape)
    sum2.sum2_into(total, routed, shared, channel)
    return total


_join_op = library.define(
    "vllm_join_experts(Tensor routed, Tensor shared) -> Tensor", _join, library.allocate_like_first
)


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
        if not (linear.is_unquantized(layer) or linear.is_packed(layer)):
            raise SetupError(f"{layer.prefix} is not 16-bit, FP8 or NVFP4, as our experts need.")
    for operator in (moe, fused_linear, sum2):
        operator.prepare(stacks.router.weight.device)


def route(model: torch.nn.Module, plan: Plan) -> None:
    """Once the weights are loaded."""
    for block in [module for module in model.modules() if isinstance(module, _Block)]:
        if isinstance(block.experts, ExpertStacks):
            _finish(block)
        block.routes_taken = table.of_experts(plan, block.block_name)


def _run(block: Any, x: torch.Tensor) -> torch.Tensor:
    stacks, shared = block.experts, block.shared_expert
    logits = multiply(x, linear.packed_weight(stacks.router))
    experts = moe.Experts(linear.packed_weight(stacks.gate_up), linear.packed_weight(stacks.down))
    routed, openings = moe.moe(x, logits, block.choices, block.renormalizes, experts)
    inner, _ = fused_linear.fused_linear(x, None, linear.packed_weight(shared.gate_up_proj), True)
    gated = multiply(inner, linear.packed_weight(shared.down_proj)) * openings
    total: torch.Tensor = routed + gated if block.tp_size == 1 else _join_op(routed, gated)
    return total


def _build(build: Any, block: Any, vllm_config: Any, prefix: str = "", **options: Any) -> None:
    plan = plan_of(vllm_config)
    text, scheme = plan.model.text, plan.experts_scheme(prefix)
    if plan.experts(prefix).is_ours and isinstance(scheme, Scheme):
        sizes = text["num_experts"], text["hidden_size"], text["moe_intermediate_size"]
        stacks, factory = (
            ExpertStacks(scheme, f"{prefix}.experts", *sizes),
            adapter().experts_factory,
        )
        with patches.replaced(qwen3_next, factory, lambda *_, **__: stacks, __name__):
            build(block, vllm_config, prefix, **options)
    else:
        build(block, vllm_config, prefix, **options)
    block.block_name, block.choices = prefix, text["num_experts_per_tok"]
    block.renormalizes = text.get("norm_topk_prob", True)


def _forward(forward: Any, block: Any, hidden_states: torch.Tensor, **options: Any) -> Any:
    if isinstance(block.experts, ExpertStacks):
        return _run(block, hidden_states)
    return forward(block, hidden_states, **options)


def install() -> None:
    """The block is in no registry, and Flash-Next subclasses it."""
    patches.wrap(_Block, "__init__")(_build)
    patches.wrap(_Block, "forward")(_forward)
