"""Gives the layers of a loaded model the routes of its plan, in both releases."""

from typing import Any

import torch

from inference_patches.hosts.vllm.platform import peer_guard
from inference_patches.ops import all_reduce
from inference_patches.plan import Cards, Plan


def before_load(plan: Plan) -> None:
    if plan.engine.flags.linear:
        from inference_patches.hosts.vllm.layers.experts import block

        block.install()


def _findings(model: torch.nn.Module) -> dict[str, str | None]:
    """Where its modules are not built as the config led the plan to expect."""
    from inference_patches.hosts.vllm.layers import gdn
    from inference_patches.hosts.vllm.layers.decoder import contract

    found = {"decoder": contract.refusal(model)}
    for module in model.modules():
        if isinstance(module, gdn.RoutedGatedDeltaNet):
            found |= {kind: reason for kind, reason in module.findings().items() if reason}
    return found


def _route_in_fp16(model: Any, plan: Plan, device: torch.device) -> None:
    from inference_patches.hosts.vllm.layers import attention, gdn, sampling
    from inference_patches.hosts.vllm.layers.decoder import route as decoder

    if plan.engine.flags.decoder and plan.engine.cards is not Cards.NONE:
        sampling.install(device)
    decoder.route(model, plan)
    for module in list(model.modules()):
        if isinstance(module, gdn.RoutedGatedDeltaNet):
            module.take(plan.gdn(module.prefix))
        elif isinstance(module, attention.Attention):
            attention.route(module, plan)


def after_load(model: torch.nn.Module, plan: Plan, device: torch.device) -> Plan:
    """Returns the plan with what only a loaded model and the real links can tell."""
    from inference_patches.hosts.vllm.layers import linear

    flags = plan.engine.flags
    if flags.in_fp16 and plan.model.is_dflash2:  # all of it is its release's to route
        return plan
    if flags.in_fp16:
        plan = plan.knowing(_findings(model))
    if plan.uses_peer_memory:
        if flags.in_fp16:
            all_reduce.prepare(device)
        plan = plan.knowing({"peer memory": peer_guard.connect(plan.model.text["hidden_size"])})
    if flags.linear:
        from inference_patches.hosts.vllm.layers.experts import block

        block.route(model, plan)
    linear.route(model, plan)
    if flags.in_fp16:
        _route_in_fp16(model, plan, device)
    return plan
