"""Chooses the context length, the number of sequences and the prefill chunk."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence

from inference_patches.checkpoints import footprint
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.tensor_parallel import working_sizes
from inference_patches.formats.schemes import Scheme
from inference_patches.releases import UTILIZATION
from inference_patches.runtime.inventory import Gpu
from inference_patches.runtime.workspace import WORKSPACE_BYTES
from inference_patches.serving import launch
from inference_patches.serving.doctor import sizing
from inference_patches.serving.doctor.diagnosis import Diagnosis

_OUTSIDE_BYTES = 1 << 30  # CUDA's context, NCCL and the graphs, which that share leaves out
_RANK_HOST_BYTES = 3 << 30  # a worker's Python, torch and CUDA
_USEFUL_CONTEXT = 32768  # for which a tight card gives up images
# With one of these, the count below would be wrong, and vLLM's own measurement decides.
_UNCOUNTED_OPTIONS = (
    "cpu_offload_gb",
    "enable_lora",
    "hf_overrides",
    "kv_cache_memory_bytes",
    "limit_mm_per_prompt",
    "mamba_ssm_cache_dtype",
    "num_gpu_blocks_override",
    "offload_group_size",
    "pipeline_parallel_size",
    "quantization",
    "speculative_config",
)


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


def _best(roomiest: sizing.Budget, diagnosis: Diagnosis) -> sizing.Budget:
    """Starts from the largest cache, and spends memory where the user left a choice."""
    given, budget = diagnosis.given, roomiest
    asked = _asked_context(diagnosis)
    wanted = min(asked or _USEFUL_CONTEXT, budget.text["max_position_embeddings"])
    if budget.footprint.vision_bytes and "language_model_only" not in given:
        seeing = dataclasses.replace(budget, vision=True)
        budget = seeing if seeing.tokens_each(1) >= wanted else budget
    if "max_num_seqs" not in given:
        for count in (count for count in sizing.SEQUENCES if count <= budget.chunk):
            busier = dataclasses.replace(budget, sequences=count)
            if busier.has_room_for_its_sequences and busier.tokens_each(1) >= wanted:
                budget = busier
                break
    if "max_num_batched_tokens" not in given:
        larger = dataclasses.replace(budget, chunk=sizing.CHUNKS[0])
        is_too_small = budget.prefix_caching and budget.block_tokens > budget.chunk
        budget = larger if larger.holds_whole_context or is_too_small else budget
    return budget


def _follow(budget: sizing.Budget, diagnosis: Diagnosis) -> None:
    options = diagnosis.options
    options["max_model_len"] = "auto" if budget.holds_whole_context else budget.context
    options["max_num_seqs"] = budget.sequences
    if diagnosis.given.get("enable_chunked_prefill", True):
        options["max_num_batched_tokens"] = budget.chunk
    if budget.footprint.vision_bytes and not budget.vision:
        options["language_model_only"] = True
        if "language_model_only" not in diagnosis.given:
            diagnosis.note(
                "memory",
                "warning",
                "Images are off, since the vision tower would leave too little for the context. "
                "--no-language-model-only turns them on.",
            )


def _cure(roomiest: sizing.Budget, checkpoint: Checkpoint, layout: Layout) -> str:
    """For a model that does not fit."""
    sizes = working_sizes(checkpoint.config, layout)
    for ranks in (size for size in sizes if size > roomiest.ranks):
        held = footprint.of_rank(checkpoint, layout, ranks)
        if dataclasses.replace(roomiest, footprint=held, ranks=ranks).context:
            return f"It fits {ranks} such cards. On fewer, take a more quantised checkpoint."
    return (
        f"It splits {sizes[-1]} ways at most, and fits no number of such cards. Take a smaller or "
        "more quantised checkpoint."
    )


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


def _check_host_memory(diagnosis: Diagnosis, table_bytes: int, ranks: int) -> None:
    pinned = ranks << (table_bytes - 1).bit_length()  # torch rounds up to a power of two
    diagnosis.model["host_bytes"] = needed = pinned + ranks * _RANK_HOST_BYTES
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    message = (
        f"about {_gib(needed)}, of which {_gib(pinned)} are pinned for the n-gram table of "
        f"{_gib(ranks * table_bytes)}. This machine has {_gib(total)}"
    )
    cure = """. `--engram-config '{"disk_offload": true}'` reads the table from disk instead."""
    if needed <= total:
        diagnosis.note("host memory", "ok", message)
    else:
        diagnosis.note("host memory", "warning", message + cure)


def check(
    diagnosis: Diagnosis, checkpoint: Checkpoint, layout: Layout, gpus: Sequence[Gpu], ranks: int
) -> None:
    given = diagnosis.given
    utilization = _utilization(diagnosis, gpus)
    if any(map(given.get, _UNCOUNTED_OPTIONS)) or not footprint.is_known(checkpoint):
        diagnosis.note("memory", "ok", "not counted here: vLLM measures how much context fits")
        return
    held = footprint.of_rank(checkpoint, layout, ranks)
    if held.table_bytes and "engram_config" not in given:
        _check_host_memory(diagnosis, held.table_bytes, ranks)
    is_packed = any(isinstance(layout.scheme(module), Scheme) for module in layout.modules)
    insists_on_images = given.get("language_model_only") is False
    roomiest = sizing.Budget(
        checkpoint.text_config,
        held,
        ranks,
        granted_bytes=int(utilization * min(gpu.total_bytes for gpu in gpus)),
        workspace_bytes=WORKSPACE_BYTES if is_packed or launch.routes().attention else 0,
        kv_itemsize=1 if given.get("kv_cache_dtype", "").startswith("fp8") else 2,
        prefix_caching=bool(diagnosis.effective.get("enable_prefix_caching")),
        vision=bool(held.vision_bytes) and insists_on_images,
        chunk=given.get("max_num_batched_tokens") or sizing.CHUNKS[-1],
        sequences=given.get("max_num_seqs") or sizing.FEWEST_SEQUENCES,
    )
    budget = _best(roomiest, diagnosis)
    _follow(budget, diagnosis)
    _report(budget, diagnosis, lambda: _cure(roomiest, checkpoint, layout))
