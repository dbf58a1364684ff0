"""vLLM's Qwen3-Next block of experts, built around our stacks and run on our operators."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.models import qwen3_next

from inference_patches.errors import SetupError
from inference_patches.formats.packed import PackedWeight, pack_fp16
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers import linear
from inference_patches.hosts.vllm.layers.experts.stacks import ExpertStacks
from inference_patches.hosts.vllm.planning import plan_of
from inference_patches.ops import moe, moe_block
from inference_patches.plan import Plan, table

_Block = qwen3_next.Qwen3NextSparseMoeBlock


def is_ours(module: Any) -> bool:
    return isinstance(getattr(module, "experts", None), ExpertStacks)


def _hold(weight: PackedWeight) -> torch.nn.Module:
    holder = torch.nn.Module()
    linear.PackedMethod().install(holder, weight)
    return holder


def _finish(block: Any, plan: Plan) -> None:
    stacks, shared = block.experts, block.shared_expert
    stacks.gate_up, stacks.down = map(_hold, stacks.pack())
    # One product gives the router's logits and the shared expert's gate.
    stacks.router = _hold(
        pack_fp16(torch.cat((block.gate.weight, block.shared_expert_gate.weight)))
    )
    block.gate = block.shared_expert_gate = shared.expert_gate = None
    for layer in (shared.gate_up_proj, shared.down_proj):
        if not (linear.is_unquantized(layer) or linear.is_packed(layer)):
            raise SetupError(f"{layer.prefix} is in no format that our experts take.")
    moe_block.prepare(stacks.router.weight.device)
    block.fused = plan.engine.flags.fused_decode
    block.reduce_results = block.tp_size > 1  # until what follows the block takes that over


def route(model: torch.nn.Module, plan: Plan) -> None:
    """Once the weights are loaded."""
    for block in [module for module in model.modules() if isinstance(module, _Block)]:
        _finish(block, plan)
        block.routes_taken = table.of_experts(plan, block.block_name)


def _run(block: Any, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
    stacks, shared = block.experts, block.shared_expert
    weights = moe_block.Block(
        linear.packed_weight(stacks.router),
        moe.Experts(linear.packed_weight(stacks.gate_up), linear.packed_weight(stacks.down)),
        linear.packed_weight(shared.gate_up_proj),
        linear.packed_weight(shared.down_proj),
        block.choices,
        block.renormalizes,
    )
    share = moe_block.run(hidden_states, weights, block.fused)
    total: torch.Tensor = get_tp_group().all_reduce(share) if block.reduce_results else share
    return total


def _build(build: Any, block: Any, vllm_config: Any, prefix: str = "", **options: Any) -> None:
    plan = plan_of(vllm_config)
    text = plan.model.text
    plan.experts(prefix)  # which raises if they are outside the contract
    sizes = text.num_experts, text.hidden_size, text.moe_intermediate_size
    stacks = ExpertStacks(plan.model.layout, f"{prefix}.experts", *sizes)
    with patching.replaced(qwen3_next, "FusedMoEFactory", lambda *_, **__: stacks, __name__):
        build(block, vllm_config, prefix, **options)
    block.block_name, block.choices = prefix, text.num_experts_per_tok
    block.renormalizes = text.settings.get("norm_topk_prob", True)


def install() -> None:
    """Until the block is in a registry that also reaches Flash-Next's subclass."""
    patching.wrap(_Block, "__init__")(_build)
    patching.replace(_Block, "forward", _run, __name__)
