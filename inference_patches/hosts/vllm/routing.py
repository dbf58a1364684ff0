"""In a worker: prepares vLLM for a plan, and gives the layers of the loaded model their routes."""

from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker

from inference_patches.errors import SetupError
from inference_patches.hosts.vllm.cache import block_copies
from inference_patches.hosts.vllm.engine import overflow, prompt_logprobs
from inference_patches.hosts.vllm.layers import attention, embedding, gdn, linear, sampling
from inference_patches.hosts.vllm.layers.decoder import contract
from inference_patches.hosts.vllm.layers.decoder import route as decoder
from inference_patches.hosts.vllm.layers.experts import block as experts
from inference_patches.hosts.vllm.layers.experts import others
from inference_patches.hosts.vllm.models import dflash2, flash_next, qwen3_5
from inference_patches.hosts.vllm.platform import collectives, kernel_pins, peer_guard
from inference_patches.hosts.vllm.speculation import drafters, drafts, replay, verification
from inference_patches.ops import all_reduce
from inference_patches.plan import Plan, refusals


def before_load(plan: Plan, vllm_config: Any, device: torch.device) -> None:
    peer_guard.guard(Worker)
    if plan.engine.flags.in_fp16:
        qwen3_5.before_load(device)
        flash_next.before_load()
        kernel_pins.pin_gdn_prefill()
        others.refuse()
        overflow.watch_logits()
        prompt_logprobs.install()
        block_copies.install()
        embedding.install()
    if plan.engine.flags.in_fp16 and plan.engine.speculation:
        drafts.install()
        drafters.install()
        replay.install()
        verification.install(vllm_config, device)
    if plan.engine.flags.linear:
        experts.install()


def _findings(model: torch.nn.Module) -> dict[str, str | None]:
    """Where its modules are not built as the config led the plan to expect."""
    found = {"decoder": contract.refusal(model)}
    for module in model.modules():
        if isinstance(module, gdn.RoutedGatedDeltaNet):
            found |= {kind: reason for kind, reason in module.findings().items() if reason}
    return found


def _route_in_fp16(model: Any, plan: Plan, device: torch.device) -> None:
    if plan.engine.flags.decoder:
        sampling.install(device)
    decoder.route(model, plan)
    for module in list(model.modules()):
        if isinstance(module, gdn.RoutedGatedDeltaNet):
            module.take(plan.gdn(module.prefix))
        elif isinstance(module, attention.Attention):
            attention.route(module, plan)
    if "dflash_config" in plan.model.text.settings:
        raise SetupError("On a V100 the first DFlash has no kernels. Take a DFlash2, or MTP.")
    if plan.engine.speculation == "dflash":
        refusals.check_target_of_dflash2(plan)
        dflash2.route_target(model)
    collectives.after_load(model, plan)
    flash_next.after_load(model, plan)


def after_load(model: torch.nn.Module, plan: Plan, device: torch.device) -> Plan:
    """Returns the plan with what only a loaded model and the real links can tell."""
    flags = plan.engine.flags
    if flags.in_fp16 and plan.model.text.is_dflash2:
        dflash2.route(model, plan)
        return plan
    if flags.in_fp16:
        plan = plan.knowing(_findings(model))
    if plan.uses_peer_memory:
        if flags.in_fp16:
            all_reduce.prepare(device)
        plan = plan.knowing({"peer memory": peer_guard.connect(plan.model.text.hidden_size)})
    if flags.linear:
        experts.route(model, plan)
    linear.route(model, plan)
    if flags.in_fp16:
        _route_in_fp16(model, plan, device)
    if plan.has_hyper_connections:
        flash_next.route_hyper_connections(model, plan)
    return plan
