"""The checks of `doctor` and `serve`, and the launch command that follows from them."""

import dataclasses
from collections.abc import Sequence

from inference_patches import envs
from inference_patches.checkpoints import files, selection, tokenizer_files
from inference_patches.errors import CheckpointError, SetupError
from inference_patches.plan import Cards, Plan, speculation
from inference_patches.runtime import devices, inventory
from inference_patches.runtime.inventory import Gpu
from inference_patches.runtime.ranks.topology import Wiring
from inference_patches.serving import launch, planning
from inference_patches.serving.doctor import (
    drafting,
    hardware,
    links,
    memory,
    model,
    routes,
    software,
    speed,
    storage,
)
from inference_patches.serving.doctor.diagnosis import Diagnosis
from inference_patches.serving.doctor.sizing import Budget


def _estimate_speed(
    diagnosis: Diagnosis, plan: Plan, budget: Budget, wiring: Wiring | str | None
) -> None:
    layers = plan.hyper_connections if plan.has_hyper_connections else plan.decoder
    if plan.engine.cards is Cards.VOLTA and layers.is_ours and not diagnosis.faults():
        known = wiring if isinstance(wiring, Wiring) else None
        speed.estimate(diagnosis, plan.model.layout, budget, known, plan.peer_memory.is_ours)


def _examine_model(diagnosis: Diagnosis, name: str, gpus: Sequence[Gpu], is_imagined: bool) -> bool:
    """Returns whether it has hyper-connections."""
    given, capabilities = diagnosis.given, [gpu.capability for gpu in gpus]
    chosen = selection.of_options(name, diagnosis.effective)
    checkpoint = files.read(name, given.get("revision"), chosen)
    if checkpoint.is_saved_without_vision:
        chosen = dataclasses.replace(chosen, vision=False)
        diagnosis.options["language_model_only"] = True
        diagnosis.note("images", "ok", "off, since the checkpoint was saved without them")
    if is_imagined and chosen.tokenizer and not tokenizer_files.has_vocabulary(checkpoint.folder):
        chosen = dataclasses.replace(chosen, tokenizer=False)
        message = "There is no tokenizer here. The plan holds, but `serve` needs tokenizer.json."
        diagnosis.note("tokenizer", "warning", message)

    layout = model.check_files(diagnosis, checkpoint, chosen)
    with diagnosis.checking("ranks"):
        model.choose_ranks(diagnosis, checkpoint, layout, len(gpus))
        if not is_imagined:
            storage.check_shared_memory(diagnosis)
    if diagnosis.findings[-1].status == "fault":
        return False
    ranks = diagnosis.options["tensor_parallel_size"]
    drafter = drafting.choose(diagnosis, name, checkpoint, capabilities)
    model.choose_qwen_settings(diagnosis, checkpoint)
    plan = planning.plan_of(checkpoint, diagnosis.effective, capabilities)
    budget = None
    if gpus:
        budget = memory.check(
            diagnosis, checkpoint, layout, plan, drafter, gpus[:ranks], is_imagined
        )
    if envs.HOST_EMBEDDING.name in diagnosis.environment:
        flags = dataclasses.replace(plan.engine.flags, host_embedding=True)
        plan = Plan(plan.model, dataclasses.replace(plan.engine, flags=flags))
    wiring = links.check(diagnosis, gpus if is_imagined else ())
    if isinstance(wiring, str):
        plan = plan.knowing({"peer memory": wiring})
    with diagnosis.checking("routes"):
        routes.check(diagnosis, plan, checkpoint, selection.of_options(name, diagnosis.effective))
        drafting.report(diagnosis, drafter, plan)
    if budget:
        _estimate_speed(diagnosis, plan, budget, wiring)
    return plan.model.text.has_hyper_connections


def _note_unreadable(diagnosis: Diagnosis, name: str) -> None:
    if files.is_on_modelscope(name):
        raise SetupError(
            "With VLLM_USE_MODELSCOPE set, the model cannot be planned. Fetch it with `modelscope "
            f"download {name} --local_dir FOLDER`, and name that folder."
        )
    diagnosis.note("checkpoint", "warning", "Neither a folder nor a hub name, so not checked.")


def _take_speculation(diagnosis: Diagnosis) -> None:
    if diagnosis.speculation is None:
        diagnosis.speculation = diagnosis.given.get("speculation")  # from a --config file
    if diagnosis.speculation is None:
        return
    if not speculation.is_left_to_us(diagnosis.given):
        message = "--speculation has no effect, since vLLM's own --speculative-config is given."
        diagnosis.note("speculation", "warning", message)
    elif config := speculation.read(diagnosis.speculation):
        diagnosis.options["speculative_config"] = speculation.tuned(config)
    elif "speculation" in diagnosis.given:  # so that the server knows that line to be read
        diagnosis.options["speculative_config"] = None


def examine(
    name: str | None,
    words: Sequence[str] = (),
    imagined: Sequence[Gpu] = (),
    typed_speculation: str | None = None,
) -> tuple[Diagnosis, launch.Launch | None]:
    """`words` are the user's vLLM arguments. There is no command without a model, or at a fault."""
    diagnosis, gpus = Diagnosis(speculation=typed_speculation), list(imagined)
    software.check_plugin(diagnosis)
    software.check_flags(diagnosis)
    can_go_on = not diagnosis.faults()
    if not imagined:
        hardware.check_driver(diagnosis)
        with diagnosis.checking("cards"):
            diagnosis.environment |= inventory.choose_cards()
            gpus = inventory.visible()
    capabilities, line = [gpu.capability for gpu in gpus], None
    if can_go_on:
        with diagnosis.checking("host"):
            read = software.check_arguments(diagnosis, name, words, capabilities)
            _take_speculation(diagnosis)
            line = read
    hardware.check_cards(diagnosis, gpus)
    software.check_volta_code(diagnosis, is_needed=devices.VOLTA in capabilities)

    has_hyper_connections = False
    with diagnosis.checking("checkpoint"):
        if name and line and files.is_readable(name):
            try:
                has_hyper_connections = _examine_model(diagnosis, name, gpus, bool(imagined))
            except files.CONFIG_ERRORS as error:
                raise CheckpointError(
                    f"The config.json of {name} lacks a value or has a wrong one ({error!r}). "
                    "Download it again."
                ) from error
        else:
            if name and line:
                _note_unreadable(diagnosis, name)
            links.check(diagnosis, imagined)
    if not imagined:
        storage.check_caches(diagnosis, bool(gpus))
    if not (name and line) or diagnosis.faults():
        return diagnosis, None
    settings = launch.variables(capabilities, has_hyper_connections, diagnosis.given)
    with diagnosis.checking("arguments"):
        settings |= diagnosis.environment
        return diagnosis, launch.compose(line, capabilities, diagnosis.options, settings)
    return diagnosis, None
