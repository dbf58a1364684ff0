"""The checks of `doctor` and `serve`, and the launch command that follows from them."""

import dataclasses
from collections.abc import Sequence

from inference_patches.checkpoints import companions, files
from inference_patches.checkpoints.selection import SAFETENSORS_LOADERS, Selection
from inference_patches.errors import CheckpointError, SetupError
from inference_patches.hosts.vllm import NO_SPECULATION, release
from inference_patches.runtime import devices, inventory
from inference_patches.runtime.inventory import Gpu
from inference_patches.serving import arguments, launch
from inference_patches.serving.doctor import hardware, memory, model, software
from inference_patches.serving.doctor.diagnosis import Diagnosis


def _examine_model(diagnosis: Diagnosis, name: str, gpus: Sequence[Gpu], is_imagined: bool) -> None:
    if not files.is_readable(name):
        diagnosis.note("checkpoint", "warning", "Neither a folder nor a hub name, so not checked.")
        return
    given = diagnosis.given
    chosen = Selection(
        weights=given.get("--load-format", "auto") in SAFETENSORS_LOADERS,
        vision=not arguments.is_on(given, "--language-model-only"),
        draft="mtp" in given.get("--speculative-config", ""),
        tokenizer=not given.keys() & {"--tokenizer", "--skip-tokenizer-init"},
    )
    if "--speculative-config" in given and not (gpus or not release.is_first()):
        raise SetupError(NO_SPECULATION)
    checkpoint = files.read(name, given.get("--revision"), chosen)
    if is_imagined and chosen.tokenizer and not companions.has_tokenizer_files(checkpoint.folder):
        chosen = dataclasses.replace(chosen, tokenizer=False)
        message = "There is no tokenizer here. The plan holds, but `serve` needs tokenizer.json."
        diagnosis.note("tokenizer", "warning", message)
    try:
        model.check_host(diagnosis, checkpoint, gpus)
        layout = model.check_layout(diagnosis, checkpoint, chosen, gpus)
        model.check_attention(diagnosis, checkpoint)
        ranks = model.choose_ranks(diagnosis, checkpoint, layout, len(gpus))
        model.choose_qwen_settings(diagnosis, checkpoint)
        if gpus:
            memory.check(diagnosis, checkpoint, layout, gpus[:ranks], ranks)
    except (ArithmeticError, AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"The config.json of {name} lacks a value or has a wrong one ({error!r}). Download it "
            "again."
        ) from error


def examine(
    name: str | None, words: Sequence[str] = (), imagined: Sequence[Gpu] = ()
) -> tuple[Diagnosis, launch.Launch | None]:
    """`words` are the user's vLLM arguments. There is no command without a model, or at a fault."""
    diagnosis, gpus = Diagnosis(arguments.given_options(words)), list(imagined)
    software.check_plugin(diagnosis)
    software.check_flags(diagnosis)
    can_read_models = not diagnosis.faults()
    if not imagined:
        hardware.check_driver(diagnosis)
    with diagnosis.checking("cards"):
        gpus = gpus or inventory.visible()
        hardware.check_cards(diagnosis, gpus)
    capabilities = [gpu.capability for gpu in gpus]
    software.check_volta_code(diagnosis, is_needed=devices.VOLTA in capabilities)
    if name and can_read_models:
        with diagnosis.checking("checkpoint"):
            _examine_model(diagnosis, name, gpus, bool(imagined))

    ranks = arguments.count(diagnosis.options | diagnosis.given, "--tensor-parallel-size")
    cards = devices.gpus()[:ranks] if gpus and not imagined else []
    if len(cards) > 1 and not (diagnosis.faults() or arguments.spans_machines(diagnosis.given)):
        hardware.check_links(diagnosis, cards)
    if not name or diagnosis.faults():
        return diagnosis, None
    return diagnosis, launch.plan(
        name, words, capabilities, diagnosis.options, diagnosis.environment
    )
