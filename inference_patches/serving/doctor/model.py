"""The checkpoint: its files, how it splits, and the settings that its family needs."""

import functools
import json
import math

from inference_patches import vllm_version
from inference_patches.checkpoints import architecture, audit, tokenizer_files
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.selection import Selection
from inference_patches.checkpoints.tensor_parallel import (
    ACT_ORDER,
    is_limited_by_act_order,
    splits_vision,
    working_sizes,
)
from inference_patches.errors import CheckpointError, SetupError
from inference_patches.serving import arguments, planning
from inference_patches.serving.doctor import sizing
from inference_patches.serving.doctor.diagnosis import Diagnosis


def _require_known(diagnosis: Diagnosis, checkpoint: Checkpoint) -> None:
    """vLLM takes seconds to ask, so it is asked only about what transformers lacks."""
    from transformers.models.auto import configuration_auto, modeling_auto

    config = checkpoint.config
    named, kind = list(map(str, config.get("architectures") or ())), str(config.get("model_type"))
    has_class, has_config = architecture.class_of(config), kind in configuration_auto.CONFIG_MAPPING
    is_trusted = config.get("auto_map") and diagnosis.given.get("trust_remote_code")
    if (has_class and has_config) or is_trusted:
        return
    known = arguments.knows_model(named, kind)
    if not (has_class or known["architecture"]):
        key, value = "architectures", named
        usual = (
            modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
            if "vision_config" in config
            else modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        )
        meant: object = [usual[kind]] if kind in usual else None
    elif not (has_config or known["model_type"]):
        key, value = "model_type", [kind]
        meant = has_class and has_class.config_class.model_type
    else:
        return
    cure = "Take a checkpoint that vLLM supports."
    if config.get("auto_map"):
        cure = "It brings code of its own: if you trust that, give --trust-remote-code."
    elif meant:
        cure = f"Its other values are those of {json.dumps({key: meant})}: if so, write that there."
    raise CheckpointError(
        f"{vllm_version.NAME} does not know `{key}` of {checkpoint.folder / 'config.json'}: "
        f"{', '.join(value) or 'none is named'}. {cure}"
    )


def check_files(diagnosis: Diagnosis, checkpoint: Checkpoint, chosen: Selection) -> Layout:
    """Returns the layout of what is loaded."""
    _require_known(diagnosis, checkpoint)
    warn = functools.partial(diagnosis.note, "checkpoint", "warning")
    loaded = audit.check(checkpoint, chosen, warn)
    diagnosis.model["layout"] = method = checkpoint.declaration.method
    named = (checkpoint.config.get("architectures") or ["unnamed architecture"])[0]
    diagnosis.note("checkpoint", "ok", f"{named}, {method}")
    return loaded


def _note_idle_cards(diagnosis: Diagnosis, cards: int, ranks: int) -> None:
    stages = cards // math.gcd(cards, ranks)
    diagnosis.note(
        "idle cards",
        "warning",
        f"{cards - ranks} of {cards} would stay idle, and could serve another model. With "
        f"`-pp {stages}` all run this one, as {stages} pipeline stages: that holds more context, "
        "but a token is slower and there is no speculation.",
    )


def choose_ranks(diagnosis: Diagnosis, checkpoint: Checkpoint, layout: Layout, cards: int) -> None:
    given, sizes = diagnosis.given, working_sizes(checkpoint.text, layout)
    ranks, listed = planning.ranks(checkpoint, layout, given, cards), ", ".join(map(str, sizes))
    diagnosis.options["tensor_parallel_size"] = ranks
    diagnosis.model |= {"tensor_parallel_sizes": sizes, "tensor_parallel_size": ranks}
    needed = ranks * planning.groups(given)
    if 0 < cards < needed and not arguments.spans_machines(given):
        message = (
            f"These ranks need {needed} cards, and {cards} are visible. Ask for fewer, or check "
            "CUDA_VISIBLE_DEVICES."
        )
        if "distributed_executor_backend" not in given:  # one may place ranks in its own way
            raise SetupError(message)
        diagnosis.note("cards", "warning", message)
    cause = f". {ACT_ORDER}" if is_limited_by_act_order(checkpoint.text, layout) else ""
    if ranks not in sizes:
        raise SetupError(f"The model does not split {ranks} ways{cause}. These do: {listed}.")
    diagnosis.note("ranks", "ok", f"TP{ranks}; the sizes that work are {listed}{cause}")
    is_our_choice = not given.keys() & {"tensor_parallel_size", "pipeline_parallel_size", "nnodes"}
    if is_our_choice and cards > needed == ranks:
        _note_idle_cards(diagnosis, cards, ranks)
    if not splits_vision(checkpoint.config, layout, ranks):
        diagnosis.options["mm_encoder_tp_mode"] = "data"


def choose_qwen_settings(diagnosis: Diagnosis, checkpoint: Checkpoint) -> None:
    """The parsers go by the chat template, since Qwen's models differ in how they call tools."""
    if not str(checkpoint.config.get("model_type")).startswith("qwen"):
        return
    given, options = diagnosis.given, diagnosis.options
    template = tokenizer_files.chat_template(checkpoint.folder)
    # Templates of models that do not think mention <think> too, but have no switch for it.
    if "<think>" in template and ("enable_thinking" in template or "<think>\\n' }}" in template):
        options["reasoning_parser"] = "qwen3"
    if "<tool_call>" in template:
        options["enable_auto_tool_choice"] = True
        options["tool_call_parser"] = "qwen3_coder" if "<function=" in template else "hermes"

    # A GDN model's state is cached at the ends of whole blocks, so a chunk must hold one.
    chunk = given.get("max_num_batched_tokens") or sizing.CHUNKS[-1]
    is_chunked = given.get("enable_chunked_prefill", True) and chunk >= sizing.CHUNKS[-1]
    options["enable_prefix_caching"] = bool(is_chunked)
