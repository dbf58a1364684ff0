"""Which release of vLLM runs a command: 0.35.0, unless the command needs 0.19.1."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from inference_patches import envs, releases
from inference_patches.checkpoints import audit, drafter, files, selection
from inference_patches.errors import SetupError
from inference_patches.plan import Plan, contracts, refusals, speculation, table
from inference_patches.releases import V0_19, V0_35, Release
from inference_patches.serving import arguments, environment, launch, planning
from inference_patches.serving.arguments import ArgumentError, CommandLine, Options

# Of a decoder that is more than attention and an MLP, and so may call vLLM's compiled kernels.
_OTHER_PARTS = ("expert", "kv_lora_rank", "mamba", "conv", "vision", "audio", "auto_map", "encoder")


class Choice(NamedTuple):
    release: Release
    reason: str | None = None  # why it is not the newer, unless the user chose

    def __str__(self) -> str:
        return f"{self.release}, since {self.reason}" if self.reason else str(self.release)


def _fixed(asked: Release | None) -> Release | None:
    return asked or (V0_35 if releases.installed() is V0_35 else None)


def _machine_reason(cards: int) -> str | None:
    return environment.python_refusal(V0_35) if cards else "there is no GPU"


def _is_our_speculation(given: Options, model: str) -> bool:
    config = selection.speculation_of(given)
    if selection.of_options(model, given).draft or config.get("method") == "suffix":
        return True
    try:
        return not config or drafter.read(config, selection.Selection(weights=False)) is not None
    except (SetupError, *files.CONFIG_ERRORS):  # the doctor explains it
        return config.get("method") == "dflash"


def _option_reason(given: Options, model: str) -> str | None:
    chosen, flags = selection.of_options(model, given), launch.feature_flags()
    own_kernels = (
        *("enable_sleep_mode", "enable_expert_parallel", "kv_transfer_config"),
        *("cpu_offload_gb", "offload_group_size", "kv_offloading_size"),
    )
    reasons = {
        "LoRA is on": given.get("enable_lora"),
        **{f"--{n.replace('_', '-')} needs vLLM's own kernels": given.get(n) for n in own_kernels},
        "data parallelism is on": given.get("data_parallel_size", 1) > 1,
        "Ray's workers have that release": given.get("distributed_executor_backend") == "ray",
        "torch.compile is asked for": given.get("compilation_config", {}).get("mode"),
        "the speculation is not MTP, DFlash2 or suffix": not _is_our_speculation(given, model),
        "the weights are not safetensors": not chosen.weights and given["load_format"] != "dummy",
        "the model is not run by vLLM's own code for generation": any(
            given.get(name, "auto") not in ("auto", "generate", "none", "vllm")
            for name in ("runner", "convert", "model_impl")
        ),
        f"{envs.QUANT_LINEAR.name} or {envs.ATTENTION.name} is off": not flags.decoder,
    }
    return contracts.first(reasons)


def _is_plain_decoder(checkpoint: files.Checkpoint) -> bool:
    config = checkpoint.config
    return (
        str(config.get("architectures", [""])[0]).endswith("ForCausalLM")
        and config.get("hidden_act") == "silu"
        and not any(part in key for key in config for part in _OTHER_PARTS)
    )


def _plan_reason(plan: Plan) -> str | None:
    refusals.check(plan)
    table.of_model(plan, has_vision=False)
    reason = plan.attention_refusal
    return reason and f"attention stays vLLM's ({reason})"


def _model_reason(model: str, given: Options, gpus: Sequence[launch.Capability]) -> str | None:
    chosen = selection.of_options(model, given)
    checkpoint = files.read(model, given.get("revision"), chosen)
    if foreign := checkpoint.declaration.foreign:
        return f"the checkpoint is {foreign}"
    is_qwens = str(checkpoint.config.get("model_type")).startswith("qwen")  # others' GDN differs
    if not (is_qwens if checkpoint.has_gdn_layers else _is_plain_decoder(checkpoint)):
        return f"our routes do not cover this architecture on {V0_35}"
    if chosen.weights and not checkpoint.headers:
        return "the weights are not safetensors"
    layout = audit.loaded_layout(checkpoint, chosen)
    ranks = {"tensor_parallel_size": planning.ranks(checkpoint, layout, given, len(gpus))}
    try:
        layout.require_volta_kernels(checkpoint.has_gdn_layers)
        return _plan_reason(planning.plan_of(V0_35, checkpoint, {**given, **ranks}, gpus))
    except SetupError as error:
        return f"{V0_35} would refuse it ({str(error).partition('. ')[0].rstrip('.')})"


def _needs_the_newer(model: str, given: Options) -> bool:
    with contextlib.suppress(SetupError, *files.CONFIG_ERRORS):  # the doctor explains it
        small_files = selection.Selection(weights=False)
        if files.is_readable(model):
            text = files.read(model, given.get("revision"), small_files).text_config
            return "hc_count" in text
    return False


def read(words: Sequence[str], asked: Release | None, cards: int) -> CommandLine:
    """By the likelier release, or else by the other, before the model tells which will run."""
    if release := _fixed(asked):
        return arguments.read(release, words)
    is_barred, is_ready = _machine_reason(cards), environment.is_ready(V0_35)
    likelier, other = (V0_35, V0_19) if is_ready and not is_barred else (V0_19, V0_35)
    try:
        return arguments.read(likelier, words)
    except ArgumentError:
        if is_ready or not is_barred:
            with contextlib.suppress(SetupError):
                return arguments.read(other, words)
        raise


def _newer_unless(reason: str | None, words: Sequence[str] = ()) -> Choice:
    if not reason:
        try:
            environment.python(V0_35)
            arguments.read(V0_35, words)
        except SetupError as error:
            reason = str(error).rstrip(".")
    return Choice(V0_19, reason) if reason else Choice(V0_35)


def for_server(
    line: CommandLine,
    asked: Release | None,
    gpus: Sequence[launch.Capability],
    typed_speculation: str | None = None,
) -> Choice:
    if (token := line.options.get("hf_token")) and isinstance(token, str):
        os.environ["HF_TOKEN"] = token  # the checks read a gated model too
    if release := _fixed(asked):
        return Choice(release)
    model, given = line.model, line.options
    if typed_speculation is not None and speculation.is_left_to_us(given):
        given = {**given, "speculative_config": speculation.read(typed_speculation)}
    if (envs.HC_FUSED.is_on() and gpus) or (model and _needs_the_newer(model, given)):
        return Choice(V0_35)
    reason = _machine_reason(len(gpus)) or _option_reason(given, model or "")
    if model and not reason:
        try:
            is_readable = files.is_readable(model)
            reason = (
                _model_reason(model, given, gpus) if is_readable else "only vLLM can open the model"
            )
        except (SetupError, *files.CONFIG_ERRORS):  # the doctor explains it
            reason = "the checkpoint cannot be planned"
    return _newer_unless(reason, line.words)


def for_suite(asked: Release | None, cards: int, reason: str | None) -> Choice:
    """`reason` is the suite's own for the older release."""
    if release := _fixed(asked):
        return Choice(release)
    return _newer_unless(_machine_reason(cards) or reason)
