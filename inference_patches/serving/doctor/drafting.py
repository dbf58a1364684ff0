"""Chooses the speculation, and checks and counts what drafts for it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from inference_patches.checkpoints import audit, drafter, files, footprint, selection
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout
from inference_patches.errors import SetupError
from inference_patches.formats import screen
from inference_patches.plan import Model, Plan, contracts, refusals, speculation, table
from inference_patches.serving import launch, planning
from inference_patches.serving.arguments import Options
from inference_patches.serving.doctor import sizing
from inference_patches.serving.doctor.diagnosis import Diagnosis

# A start with one of these may work only without speculation.
_AT_ODDS = (
    *("logits_processors", "watermark_config", "max_num_scheduled_tokens"),
    *("kv_sharing_fast_prefill", "enable_prompt_embeds", "use_replayssm"),
)
_FEWEST_TOKENS = 64


class Drafter(NamedTuple):
    """What a start drafts with."""

    checkpoint: Checkpoint | None = (
        None  # the model's own, or a DFlash2; None: suffixes, or nothing
    )
    is_optional: bool = False  # nobody asked for it


def _objection(checkpoint: Checkpoint, given: Options) -> str | None:
    reasons = {
        "the checkpoint has no draft layer": not audit.has_draft_layer(checkpoint),
        "the model runs in pipeline stages": given.get("pipeline_parallel_size", 1) > 1,
        "the ranks are on several machines": given.get("nnodes", 1) > 1,
        "a step has too few tokens": 0
        < (given.get("max_num_batched_tokens") or 0)
        < _FEWEST_TOKENS,
        **{f"--{name.replace('_', '-')} is given": given.get(name) for name in _AT_ODDS},
    }
    return contracts.first(reasons)


def _try_the_draft_layer(
    name: str, options: Options, gpus: Sequence[launch.Capability]
) -> Checkpoint:
    """Raises whatever would stop a start with it."""
    chosen = dataclasses.replace(selection.of_options(name, options), tokenizer=False, vision=False)
    checkpoint = files.read(name, options.get("revision"), chosen)
    audit.check(checkpoint, chosen, warn=bool)  # the target's check has warned
    table.of_draft(planning.plan_of(checkpoint, options, gpus))
    return checkpoint


def _by_default(
    diagnosis: Diagnosis,
    name: str,
    checkpoint: Checkpoint,
    gpus: Sequence[launch.Capability],
) -> Drafter:
    if not (reason := _objection(checkpoint, diagnosis.given)):
        config = speculation.tuned(speculation.read(speculation.DEFAULT))
        try:
            options = {**diagnosis.effective, "speculative_config": config}
            whole = _try_the_draft_layer(name, options, gpus)
        except SetupError as error:
            diagnosis.note("speculation", "warning", f"Off, as its draft layer cannot run. {error}")
            return Drafter()
        diagnosis.options["speculative_config"] = config
        return Drafter(whole, is_optional=True)
    if checkpoint.text.has_gdn_layers:
        diagnosis.note("speculation", "ok", f"off, since {reason}")
    return Drafter()


def choose(
    diagnosis: Diagnosis,
    name: str,
    checkpoint: Checkpoint,
    gpus: Sequence[launch.Capability],
) -> Drafter:
    """Once the ranks are chosen. Our choice goes into the diagnosis's options."""
    if speculation.is_left_to_us(diagnosis.given) and diagnosis.speculation is None:
        return _by_default(diagnosis, name, checkpoint, gpus)
    chosen = selection.of_options(name, diagnosis.effective)
    config = selection.speculation_of(diagnosis.effective)
    if dflash2 := drafter.read(config, chosen):
        drafter.check(config["model"], dflash2, checkpoint)
        if diagnosis.options.get("speculative_config"):  # ours, which drafts a whole block
            if block := dflash2.config["dflash_config"].get("block_size"):
                config = speculation.adaptive(config, block - 1)
            diagnosis.options["speculative_config"] = speculation.tuned(config)
        return Drafter(dflash2)
    if config.get("method") == "dflash" and "speculative_config" in diagnosis.options:
        raise SetupError(f"{config['model']} is no DFlash2: its config.json has no selector.")
    return Drafter(checkpoint if chosen.draft else None)


def cost(
    source: Drafter, plan: Plan, checkpoint: Checkpoint, options: Options
) -> sizing.Drafts | None:
    """None if it cannot be counted."""
    config, ranks = selection.speculation_of(options), plan.engine.ranks
    if not config:
        return sizing.Drafts()
    count, format = config.get("num_speculative_tokens"), speculation.smaller_head(config)
    if not isinstance(count, int):
        return None
    if source.checkpoint is None:
        held = footprint.DraftFootprint() if config.get("method") == "suffix" else None
    elif source.checkpoint.text.is_dflash2:
        held = footprint.of_drafter(source.checkpoint, ranks)
    else:
        layout = Layout(source.checkpoint.declaration, source.checkpoint.headers)
        held = footprint.of_draft_layer(source.checkpoint, layout, ranks, plan.decoder.is_ours)
    text, head = checkpoint.text, 0
    if format == speculation.SCREEN:
        head = screen.size_bytes(text.vocab_size // ranks, text.hidden_size)
    elif format:
        head = footprint.of_draft_head(checkpoint, plan.model.layout, ranks, format)
    schedule = tuple(map(tuple, config.get("num_speculative_tokens_per_batch_size") or ()))
    if held is None:
        return None
    states = 0 if plan.recurrence.is_ours else count
    return sizing.Drafts(count, held, head, schedule, states, speculation.adaptive_drafter(config))


def report(diagnosis: Diagnosis, source: Drafter, plan: Plan) -> None:
    """Once the memory plan has had its say."""
    config = selection.speculation_of(diagnosis.effective)
    diagnosis.model["speculation"] = speculation.describe(config)
    if config or diagnosis.speculation is not None:
        diagnosis.note("speculation", "ok", speculation.describe(config))
    if not (config and source.checkpoint):
        return
    if source.checkpoint.text.is_dflash2:
        refusals.check_target_of_dflash2(plan)
        own = Plan(Model(source.checkpoint.text, plan.model.layout), plan.engine)
        diagnosis.model["draft_routes"] = table.of_drafter(own)
    else:
        diagnosis.model["draft_routes"] = table.of_draft(plan)
    diagnosis.note("draft routes", "ok", table.describe(diagnosis.model["draft_routes"]))
