"""The hooks into vLLM 0.35. With the hyper-connections alone, it keeps its own platform."""

import functools
import logging
import sys
from typing import Any, cast

import torch

from inference_patches.envs import FeatureFlags
from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers import hyper_connection
from inference_patches.plan import Plan, refusals
from inference_patches.releases import V0_19, V0_35

_CAST_TO_FP16 = "torch.bfloat16 into parameter with dtype torch.float16"


def _name_the_way_out(serve: Any, *args: Any) -> None:
    try:
        serve(*args)
    except Exception as error:
        note = (
            f"This was {V0_35}. `inference-patches serve --vllm {V0_19.version} MODEL` serves on "
            "the older release, which keeps vLLM's own kernels for a V100."
        )
        cast(Any, error).add_note(note)  # this release needs Python 3.11, which has it
        raise


def _let_dflash2_have_a_smaller_head() -> None:
    from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig as Config

    options = Config.supported_options | {"draft_lm_head_quantization"}
    patching.replace(Config, "supported_options", options, __name__)


def register(flags: FeatureFlags) -> None:
    if flags.in_fp16:
        _let_dflash2_have_a_smaller_head()
    command = sys.modules.get("vllm.entrypoints.cli.serve")
    if command and not flags.hyper_connection:  # whose models the older release lacks
        patching.wrap(command.ServeSubcommand, "cmd")(_name_the_way_out)
    # It would warn of every tensor of a BF16 checkpoint.
    logging.getLogger("vllm.model_executor.models.utils").addFilter(
        lambda record: not record.getMessage().endswith(_CAST_TO_FP16)
    )


@functools.cache
def _refuse_other_experts() -> None:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    @RoutedExperts.register_oot
    class RefusedExperts(RoutedExperts):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise SetupError(refusals.NO_EXPERTS)


def _watch_logits() -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    from inference_patches.hosts.vllm.engine import overflow

    def watching(sample: Any, sampler: Any, logits: torch.Tensor, batch: Any, *rest: Any) -> Any:
        overflow.watch(logits, batch.req_ids, batch.cu_num_logits_np.tolist())
        return sample(sampler, logits, batch, *rest)

    for sampler_class in (Sampler, RejectionSampler):
        patching.wrap(sampler_class, "__call__")(watching)
    overflow.mark_outputs(GPUModelRunner)


def _keep_the_residual_in_fp32() -> None:
    """Where the layers stay vLLM's, it would round the stream to FP16 before each norm."""
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5RMSNorm
    from vllm.platforms import current_platform

    from inference_patches.ops import fused_add_rms_norm

    fused_add_rms_norm.prepare(torch.empty(0, device=current_platform.device_type).device)

    @patching.wrap(Qwen3_5RMSNorm, "forward")
    def in_fp32(forward: Any, norm: Any, x: torch.Tensor, residual: Any = None) -> Any:
        if residual is None or fused_add_rms_norm.weight_refusal(norm.weight):
            return forward(norm, x, residual)
        return fused_add_rms_norm.run(x, residual.float(), norm.weight.data, norm.variance_epsilon)


def before_load(plan: Plan, vllm_config: Any) -> None:
    from vllm.v1.worker.gpu_worker import Worker

    from inference_patches.hosts.vllm.loading import shard_reading
    from inference_patches.hosts.vllm.platform import kernel_pins, peer_guard

    peer_guard.guard(Worker)
    if plan.engine.flags.in_fp16:
        from inference_patches.hosts.vllm.models import flash_next, qwen3_5
        from inference_patches.hosts.vllm.speculation import drafts

        qwen3_5.register(plan.engine.flags)
        kernel_pins.pin_gdn_prefill()
        _refuse_other_experts()
        _watch_logits()
        _keep_the_residual_in_fp32()
        shard_reading.install_for_drafts()
        flash_next.before_load()
        drafts.install()


def _route_hyper_connections(model: torch.nn.Module, plan: Plan) -> None:
    """`GatedResidual` is in no registry: its instances are rerouted once they are loaded."""
    from vllm.distributed import get_tp_group
    from vllm.models.qwen4_exp.nvidia.hyperconnection import GatedResidual
    from vllm.models.qwen4_exp.nvidia.model import Qwen4ExpDecoderLayer

    from inference_patches.hosts.vllm.platform import peer_guard

    summing = plan.all_reduce_in_hyper_connections
    sum_ranks = get_tp_group().all_reduce if summing else None
    for module in model.modules():
        if type(module) is GatedResidual:
            channel = peer_guard.open_channel()
            hyper_connection.route(module, plan.hyper_connections, channel, sum_ranks)
        elif summing and isinstance(module, Qwen4ExpDecoderLayer):
            is_gdn = module.layer_type == "linear_attention"
            projection = module.linear_attn.out_proj if is_gdn else module.self_attn.o_proj
            projection.reduce_results = module.mlp.reduce_results = False
            module.routes_taken = {"all-reduce": summing}


def _route_for_dflash2(model: torch.nn.Module, plan: Plan) -> None:
    from inference_patches.hosts.vllm.models import dflash2

    if plan.model.is_dflash2:
        dflash2.route(model, plan)
    elif "dflash_config" in plan.model.text:
        raise SetupError("On a V100 the first DFlash has no kernels. Take a DFlash2, or MTP.")
    else:
        refusals.check_target_of_dflash2(plan)
        dflash2.route_target(model)


def after_load(model: torch.nn.Module, plan: Plan) -> None:
    if plan.engine.flags.in_fp16 and plan.engine.speculation == "dflash":
        _route_for_dflash2(model, plan)
    if plan.engine.flags.in_fp16 and not plan.model.is_dflash2:
        from inference_patches.hosts.vllm.models import flash_next
        from inference_patches.hosts.vllm.platform import collectives

        collectives.after_load(model, plan)
        flash_next.after_load(model, plan)
    if plan.has_hyper_connections:
        _route_hyper_connections(model, plan)
