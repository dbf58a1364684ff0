"""What a card's memory is spent on, in order of worth. See docs/design/memory.md."""

from dataclasses import replace
from typing import NamedTuple

from inference_patches.checkpoints.declaration import ONLINE_OPTION
from inference_patches.checkpoints.footprint import Footprint
from inference_patches.serving.doctor import sizing
from inference_patches.serving.doctor.sizing import Budget, Drafts

LEAST_CONTEXT = 32768  # for which a tight card gives up anything else
AGENTS_CONTEXT = 100 * 1024
SMALL_IMAGE_PIXELS = 1 << 21  # a screenshot of 1920 x 1080 keeps its size


class Freedom(NamedTuple):
    """What the user has left to us."""

    image_sizes: list[int]  # the smallest first; none if images are decided
    speculation: bool
    head_bytes: int  # of a draft's head that can be left out
    embedding: bool
    sequences: bool
    chunk: bool


def _without_drafts(budget: Budget, free: Freedom) -> tuple[Budget, Freedom]:
    return replace(budget, drafts=Drafts()), free._replace(speculation=False, head_bytes=0)


def _affords(budget: Budget, richer: Budget, tokens: int) -> bool:
    """Beside a cache of a given size, whatever fits the card costs no context."""
    return richer.holds(tokens) or richer.cache_bytes == budget.cache_bytes > 0


def _with_more_sequences(budget: Budget, wanted: int) -> Budget:
    for count in (count for count in sizing.SEQUENCES if count <= budget.chunk):
        busier = replace(budget, sequences=count)
        if busier.has_room_for_its_sequences and busier.holds(wanted):
            return busier
    return budget


def alternatives(
    roomiest: Budget, free: Freedom, asked_context: int, rounded: Footprint | None
) -> dict[str, Budget]:
    """By the options that give it. Each costs precision, images or speed, so it is the user's.

    `rounded` is a 16-bit checkpoint in FP8.
    """
    blind, also = free._replace(image_sizes=[]), ""
    if free.image_sizes and not best(roomiest, free, asked_context).image_pixels:
        free, also = blind, " --language-model-only"  # or images would take the room that is won
    changed = {
        "--kv-cache-dtype fp8_e4m3": (replace(roomiest, kv_itemsize=1), free),
        "--language-model-only": (replace(roomiest, image_pixels=0), blind),
        "--speculation off": _without_drafts(roomiest, free),
    }
    if rounded:
        changed[f"--quantization {ONLINE_OPTION}"] = replace(roomiest, footprint=rounded), free
    return {option + also: best(*start, asked_context) for option, start in changed.items()}


def best(roomiest: Budget, free: Freedom, asked_context: int) -> Budget:
    """`roomiest` has the drafts, and otherwise the largest cache that the user's choices allow."""
    whole = asked_context or roomiest.text.max_position_embeddings
    least, ample = asked_context or LEAST_CONTEXT, asked_context or AGENTS_CONTEXT
    budget = roomiest
    if free.image_sizes and not budget.image_pixels:
        seeing = replace(budget, image_pixels=free.image_sizes[0])
        budget = seeing if _affords(budget, seeing, ample) else budget
    if free.speculation and not budget.holds(least):
        return best(*_without_drafts(roomiest, free), asked_context)

    wanted = next((tokens for tokens in (whole, ample) if budget.holds(tokens)), least)
    quicker = replace(budget, drafts=replace(budget.drafts, head_bytes=free.head_bytes))
    if free.head_bytes and _affords(budget, quicker, max(wanted, ample)):
        budget = quicker
    if free.sequences:
        budget = _with_more_sequences(budget, wanted)
    # These are worth no context at all.
    comforts = {
        "image_pixels": free.image_sizes[-1] if free.image_sizes and budget.image_pixels else None,
        "host_embedding": False if free.embedding else None,
        "chunk": sizing.CHUNKS[0] if free.chunk else None,
    }
    for name, value in comforts.items():
        richer = replace(budget, **{name: value})  # type: ignore[arg-type]
        if value is not None and _affords(budget, richer, whole):
            budget = richer
    if free.chunk and budget.prefix_caching and budget.block_tokens > budget.chunk:
        budget = replace(budget, chunk=sizing.CHUNKS[0])
    return budget
