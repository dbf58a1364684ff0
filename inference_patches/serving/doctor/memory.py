"""Makes the memory plan, turns it into vLLM's options, and says what it found."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence

from inference_patches import envs
from inference_patches.checkpoints import footprint, tokenizer_files
from inference_patches.checkpoints.declaration import ONLINE_OPTION
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.tensor_parallel import (
    ACT_ORDER,
    is_limited_by_act_order,
    working_sizes,
)
from inference_patches.formats.schemes import Scheme
from inference_patches.plan import Plan, speculation
from inference_patches.runtime.inventory import Gpu
from inference_patches.runtime.workspace import WORKSPACE_BYTES
from inference_patches.serving.doctor import drafting, host_cache, memory_budget, sizing
from inference_patches.serving.doctor.diagnosis import Diagnosis
from inference_patches.vllm_version import UTILIZATION

_OUTSIDE_BYTES = 1 << 30  # CUDA's context and NCCL's buffers, which vLLM's share leaves out
_RANK_HOST_BYTES = 3 << 30  # a worker's Python, torch and CUDA
_SERVER_HOST_BYTES = 4 << 30  # the API server's and the engine's
# With one of these, the count below would be wrong, and vLLM's own measurement decides.
_UNCOUNTED_OPTIONS = ("cpu_offload_gb", "enable_lora", "offload_group_size")
_UNCOUNTED_SEQUENCES = 16  # each needs a block for its GDN state, and vLLM's 256 seldom have one


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _asked_context(diagnosis: Diagnosis) -> int:
    """0 for none, and for `auto`, which vLLM reads as -1."""
    return max(0, int(diagnosis.given.get("max_model_len") or 0))


def _utilization(diagnosis: Diagnosis, gpus: Sequence[Gpu]) -> float:
    if typed := diagnosis.given.get("gpu_memory_utilization"):
        return float(typed)
    free = min((gpu.free_bytes - _OUTSIDE_BYTES) / gpu.total_bytes for gpu in gpus)
    if free >= UTILIZATION:
        return UTILIZATION
    share = max(0, math.floor(100 * free)) / 100
    diagnosis.options["gpu_memory_utilization"] = share
    diagnosis.note(
        "memory",
        "warning",
        f"Only {_gib(min(gpu.free_bytes for gpu in gpus))} of a card is free, so the server takes "
        f"{share:.0%} of each. `nvidia-smi` shows what else runs there.",
    )
    return share


def _granted_bytes(diagnosis: Diagnosis, gpus: Sequence[Gpu]) -> int:
    share = _utilization(diagnosis, gpus)
    if diagnosis.given.get("kv_cache_memory_bytes"):  # then vLLM holds itself to no share
        return min(gpu.free_bytes for gpu in gpus) - _OUTSIDE_BYTES
    return int(share * min(gpu.total_bytes for gpu in gpus))


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _pinned(size: int, ranks: int) -> int:
    return ranks << (size - 1).bit_length() if size else 0  # torch rounds up to a power of two


def _can_move_the_embedding(held: footprint.Footprint, plan: Plan, is_imagined: bool) -> bool:
    engine = plan.engine
    pinned = sum(_pinned(size, engine.ranks) for size in (held.embedding_bytes, held.table_bytes))
    needed = pinned + engine.ranks * _RANK_HOST_BYTES + _SERVER_HOST_BYTES
    is_possible = held.embedding_bytes and engine.flags.in_fp16
    has_room = is_imagined or needed <= _host_bytes()
    return bool(is_possible and has_room and not envs.HOST_EMBEDDING.is_set())


def _image_sizes(checkpoint: Checkpoint, diagnosis: Diagnosis) -> list[int]:
    """The limits that we may choose from, the last being the checkpoint's own."""
    if not checkpoint.text.has_gdn_layers:
        return [sizing.QWENS_IMAGE_PIXELS]
    own = tokenizer_files.most_pixels(checkpoint.folder) or sizing.QWENS_IMAGE_PIXELS
    if "mm_processor_kwargs" in diagnosis.given:
        asked = tokenizer_files.pixels_of(diagnosis.given["mm_processor_kwargs"] or {})
        return [asked if isinstance(asked, int) else own]
    return sorted({min(own, memory_budget.SMALL_IMAGE_PIXELS), own})


def _follow_drafts(budget: sizing.Budget, diagnosis: Diagnosis, head_bytes: int) -> None:
    if not (config := diagnosis.options.get("speculative_config")):
        return
    if not budget.drafts.count:
        del diagnosis.options["speculative_config"]
        message = "Off, since it would leave too little for the context. --speculation mtp insists."
        diagnosis.note("speculation", "warning", message)
    elif head_bytes and not budget.drafts.head_bytes:
        diagnosis.options["speculative_config"] = speculation.with_the_targets_head(config)


def _follow_images(budget: sizing.Budget, diagnosis: Diagnosis, sizes: list[int]) -> None:
    if not budget.image_pixels:
        diagnosis.options["language_model_only"] = True
        wanted = _asked_context(diagnosis) or memory_budget.AGENTS_CONTEXT
        wanted = min(wanted, budget.text.max_position_embeddings)
        if "language_model_only" not in diagnosis.given:
            diagnosis.note(
                "images",
                "warning",
                f"Images are off, since they would leave less than {wanted:,} tokens of context. "
                "--no-language-model-only turns them on.",
            )
    elif budget.image_pixels < sizes[-1]:
        diagnosis.options["mm_processor_kwargs"] = {"max_pixels": budget.image_pixels}
        message = f"scaled down to {budget.image_pixels / 1e6:.1f} million pixels, for more context"
        diagnosis.note("images", "ok", message)


def _follow(budget: sizing.Budget, diagnosis: Diagnosis) -> None:
    options = diagnosis.options
    options["max_num_seqs"] = budget.sequences
    if diagnosis.given.get("enable_chunked_prefill", True):
        options["max_num_batched_tokens"] = budget.chunk
    elif not budget.holds_whole_context:  # `auto` would try a step of the model's whole context
        options["max_model_len"] = budget.context
    if budget.host_embedding:
        diagnosis.environment[envs.HOST_EMBEDDING.name] = "1"


def _cure(roomiest: sizing.Budget, checkpoint: Checkpoint, layout: Layout) -> str:
    """For a model that does not fit."""
    sizes = working_sizes(checkpoint.text, layout)

    def fewest_ranks(layout: Layout, least: int, budget: sizing.Budget) -> int | None:
        for ranks in (size for size in sizes if size >= least):
            held = footprint.of_rank(checkpoint, layout, ranks)
            if dataclasses.replace(budget, footprint=held, ranks=ranks).context:
                return ranks
        return None

    needed = fewest_ranks(layout, roomiest.ranks + 1, roomiest)
    if not layout.declaration.is_quantized:
        undrafted = dataclasses.replace(roomiest, drafts=sizing.Drafts())
        rounded = fewest_ranks(layout.rounded_online(), roomiest.ranks, undrafted)
        if rounded and rounded != needed:
            cards = "these" if rounded == roomiest.ranks else f"{rounded} such"
            return (
                f"With --quantization {ONLINE_OPTION}, which rounds its linears as they load, it "
                f"fits {cards} cards." + (f" As it is, it needs {needed}." if needed else "")
            )
    if needed:
        return f"It fits {needed} such cards. On fewer, take a more quantised checkpoint."
    if is_limited_by_act_order(checkpoint.text, layout):
        return f"{ACT_ORDER}, so it splits {sizes[-1]} ways at most. Take a checkpoint with none."
    return (
        f"It splits {sizes[-1]} ways at most, and fits no number of such cards. Take a smaller or "
        "more quantised checkpoint."
    )


def _report_gains(
    budget: sizing.Budget, diagnosis: Diagnosis, changes: dict[str, sizing.Budget]
) -> None:
    gains = {option: other.context - budget.context for option, other in changes.items()}
    if gains := {option: gain for option, gain in gains.items() if gain > 0}:
        diagnosis.model["context_gains"] = gains
        listed = "; ".join(f"{changes[name].context:,} tokens in all with {name}" for name in gains)
        diagnosis.note("more context", "ok", listed)


def _report(budget: sizing.Budget, diagnosis: Diagnosis, cure: Callable[[], str]) -> None:
    diagnosis.model |= {
        "weight_bytes_per_card": budget.weight_bytes,
        "cache_bytes_per_card": budget.cache_bytes,
        "context": budget.context,
    }
    shares = (
        f"per card, {_gib(budget.weight_bytes)} of weights, about {_gib(budget.working_bytes)} to "
        f"work in and {_gib(budget.cache_bytes)} of cache, of {_gib(budget.granted_bytes)}"
    )
    asked = _asked_context(diagnosis)
    if not budget.context and (budget.given_blocks or budget.given_cache_bytes):
        left = dataclasses.replace(budget, given_blocks=None, given_cache_bytes=None)
        if left.context:
            size = "too small for 1,024 tokens" if budget.cache_bytes else "too large"
            message = (
                f"The cache that you ask for is {size}: a card has room for {left.cache_bytes:,} "
                "bytes of it. Ask for another size, or drop the option."
            )
            diagnosis.note("memory", "warning" if asked else "fault", message)
            return
    if not budget.context:
        diagnosis.note(
            "memory",
            "warning" if asked else "fault",
            f"The model does not fit at TP{budget.ranks}: {shares}. {cure()}",
        )
        return
    diagnosis.note("memory", "ok", shares)
    if asked and asked > budget.context and not budget.holds_whole_context:
        message = (
            f"About {budget.context:,} tokens fit, so vLLM may refuse {asked:,}. Ask for fewer."
        )
        diagnosis.note("context", "warning", message)
    else:
        message = f"{budget.context:,} tokens fit, and {budget.sequences} sequences can run at once"
        diagnosis.note("context", "ok", message)


def _check_host_memory(diagnosis: Diagnosis, budget: sizing.Budget) -> None:
    held, ranks = budget.footprint, budget.ranks
    tables = {
        "n-gram": 0 if "engram_config" in diagnosis.given else held.table_bytes,
        "embedding": held.embedding_bytes if budget.host_embedding else 0,
    }
    pinned = sum(_pinned(size, ranks) for size in tables.values())
    needed = pinned + ranks * _RANK_HOST_BYTES
    host_cache.check(diagnosis, budget, needed + _SERVER_HOST_BYTES)
    if not pinned:
        return
    diagnosis.model["host_bytes"] = needed
    kept = (f"the {name} table of {_gib(ranks * size)}" for name, size in tables.items() if size)
    message = (
        f"about {_gib(needed)}, of which {_gib(pinned)} are pinned for {' and '.join(kept)}. "
        f"This machine has {_gib(_host_bytes())}"
    )
    if needed <= _host_bytes():
        diagnosis.note("host memory", "ok", message)
        return
    on_disk = """`--engram-config '{"disk_offload": true}'` reads the n-gram table from disk."""
    on_card = f"{envs.HOST_EMBEDDING.name}=0 keeps it on the cards."
    diagnosis.note(
        "host memory", "warning", f"{message}. {on_disk if tables['n-gram'] else on_card}"
    )


def _roomiest(
    diagnosis: Diagnosis, checkpoint: Checkpoint, layout: Layout, plan: Plan, gpus: Sequence[Gpu]
) -> sizing.Budget:
    """With no images and no drafts."""
    given, engine = diagnosis.given, plan.engine
    is_packed = any(isinstance(layout.scheme(module), Scheme) for module in layout.modules)
    return sizing.Budget(
        checkpoint.text,
        footprint.of_rank(checkpoint, layout, engine.ranks, engine.state_type),
        engine.ranks,
        granted_bytes=_granted_bytes(diagnosis, gpus),
        workspace_bytes=WORKSPACE_BYTES if is_packed or engine.flags.attention else 0,
        kv_itemsize=1 if given.get("kv_cache_dtype", "").startswith("fp8") else 2,
        prefix_caching=bool(diagnosis.effective.get("enable_prefix_caching")),
        image_pixels=0,
        chunk=given.get("max_num_batched_tokens") or sizing.CHUNKS[-1],
        sequences=given.get("max_num_seqs") or sizing.FEWEST_SEQUENCES,
        drafts=sizing.Drafts(),
        host_embedding=engine.flags.host_embedding,
        given_cache_bytes=given.get("kv_cache_memory_bytes"),
        given_blocks=given.get("num_gpu_blocks_override"),
        block_multiple=given.get("block_size") or 16,
    )


def _leave_it_to_vllm(diagnosis: Diagnosis, plan: Plan, estimate: sizing.Budget | None) -> None:
    """`estimate` has the drafts, if they are ours to drop."""
    diagnosis.note("memory", "ok", "not counted here: vLLM measures how much context fits")
    if plan.model.text.has_gdn_layers:
        diagnosis.options["max_num_seqs"] = _UNCOUNTED_SEQUENCES
    if estimate and not estimate.holds(_asked_context(diagnosis) or memory_budget.LEAST_CONTEXT):
        _follow_drafts(dataclasses.replace(estimate, drafts=sizing.Drafts()), diagnosis, 0)


def check(
    diagnosis: Diagnosis,
    checkpoint: Checkpoint,
    layout: Layout,
    plan: Plan,
    drafter: drafting.Drafter,
    gpus: Sequence[Gpu],
    is_imagined: bool,
) -> sizing.Budget | None:
    """Returns the plan, unless it is left to vLLM."""
    given = diagnosis.given
    # Each machine would count for itself, and their settings must agree.
    is_known = footprint.is_known(checkpoint) and plan.engine.stages == given.get("nnodes", 1) == 1
    drafts = drafting.cost(drafter, plan, checkpoint, diagnosis.effective) if is_known else None
    if drafts is None:
        _utilization(diagnosis, gpus)
        _leave_it_to_vllm(diagnosis, plan, None)
        return None
    budget = dataclasses.replace(
        _roomiest(diagnosis, checkpoint, layout, plan, gpus), drafts=drafts
    )
    has_images = budget.footprint.vision_bytes and not given.get("language_model_only")
    sizes = _image_sizes(checkpoint, diagnosis) if has_images else []
    if any(map(given.get, _UNCOUNTED_OPTIONS)):
        estimate = dataclasses.replace(budget, image_pixels=max(sizes, default=0))
        _leave_it_to_vllm(diagnosis, plan, estimate if drafter.is_optional else None)
        return None

    free = memory_budget.Freedom(
        sizes,
        speculation=drafter.is_optional,
        head_bytes=drafts.head_bytes if "speculative_config" in diagnosis.options else 0,
        embedding=_can_move_the_embedding(budget.footprint, plan, is_imagined),
        sequences="max_num_seqs" not in given,
        chunk="max_num_batched_tokens" not in given,
    )
    insists_on_images = given.keys() & {"language_model_only", "limit_mm_per_prompt"}
    roomiest = dataclasses.replace(
        budget,
        image_pixels=sizes[0] if sizes and insists_on_images else 0,
        drafts=dataclasses.replace(drafts, head_bytes=drafts.head_bytes - free.head_bytes),
        host_embedding=budget.host_embedding or free.embedding,
    )
    budget = memory_budget.best(roomiest, free, _asked_context(diagnosis))
    _follow(budget, diagnosis)
    _follow_drafts(budget, diagnosis, free.head_bytes)
    if budget.footprint.vision_bytes:
        _follow_images(budget, diagnosis, sizes)
    _check_host_memory(diagnosis, budget)
    _report(budget, diagnosis, lambda: _cure(roomiest, checkpoint, layout))
    rounded = None
    if not layout.declaration.is_quantized:
        online = layout.rounded_online()
        rounded = footprint.of_rank(checkpoint, online, budget.ranks, plan.engine.state_type)
    changes = memory_budget.alternatives(roomiest, free, _asked_context(diagnosis), rounded)
    _report_gains(budget, diagnosis, changes)
    return budget
