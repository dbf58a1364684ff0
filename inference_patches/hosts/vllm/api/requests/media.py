"""Loads a conversation's images, videos and sounds, and leaves a note for each that fails."""

import asyncio
import contextvars
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.multimodal.media.connector import MEDIA_CONNECTOR_REGISTRY, MediaConnector
from vllm.renderers.chat_utils.chat_message import parse_chat_message_content_mm_part
from vllm.renderers.chat_utils.item_tracker import AsyncMultiModalItemTracker

from inference_patches.hosts.vllm.api.requests import fetching, notes
from inference_patches.hosts.vllm.api.requests.conversation import INSTRUCTING, Message
from inference_patches.hosts.vllm.log import logger

_MODALITIES = {
    **dict.fromkeys(("image_url", "input_image"), "image"),
    **dict.fromkeys(("audio_url", "input_audio"), "audio"),
    "video_url": "video",
}
_SUBJECTS = {"image": "An image", "video": "A video", "audio": "A sound"}
_WIDEST = 200  # an image's longer side over its shorter, beyond which Qwen's processor raises
_PLACEHOLDERS = re.compile(r"<\|(?=(?:image_pad|video_pad|vision_start|vision_end)\|>)")
_loaded = contextvars.ContextVar[dict[tuple[type, str], Any] | None]("loaded", default=None)


class Connector(MediaConnector):
    """Fetches from public addresses, and once for each conversation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.connection = fetching.connection(tuple(self.allowed_media_domains))

    async def load_from_url_async(self, url: str, media_io: Any, **kwargs: Any) -> Any:
        loaded, key = _loaded.get(), (type(media_io), url)
        if loaded is None:
            return await super().load_from_url_async(url, media_io, **kwargs)
        if key not in loaded:
            loaded[key] = await super().load_from_url_async(url, media_io, **kwargs)
        return loaded[key]


class _Item(NamedTuple):
    parts: list[Any]  # of its message
    at: int
    modality: str
    source: Any
    role: str
    is_new: bool  # a user has just sent it

    def leave_out(self, cause: str) -> None:
        note = notes.left_out(_SUBJECTS[self.modality], cause)
        self.parts[self.at] = {"type": "text", "text": note}


def _items(messages: Sequence[Message]) -> list[_Item]:
    items = []
    # vLLM puts the images of Anthropic's tool results in a user's message behind them.
    roles = [message.get("role") for message in messages[-2:]]
    newest = messages[-1] if roles[-1:] == ["user"] and "tool" not in roles else None
    for message in messages:
        parts = message["content"] if isinstance(message.get("content"), list) else []
        for at, part in enumerate(parts):
            if isinstance(part, dict) and part.get("type") != "text":
                kind, source = parse_chat_message_content_mm_part(part)
                if modality := _MODALITIES.get(kind):
                    is_new = message is newest
                    items.append(_Item(parts, at, modality, source, message["role"], is_new))
    return items


def _within_limits(items: list[_Item], renderer: Any) -> list[_Item]:
    """The newest stay, and come first."""
    limits = renderer.mm_processor.info.allowed_mm_limits if renderer.mm_processor else {}
    counts, kept = {modality: itertools.count() for modality in _SUBJECTS}, []
    for item in reversed(items):
        if not (limit := limits.get(item.modality, 0)):
            item.leave_out("you cannot see or hear it, since this server has that turned off")
        elif item.role in INSTRUCTING:
            item.leave_out("instructions can hold only text")
        elif next(counts[item.modality]) >= limit:
            item.leave_out(f"you can take only the latest {limit}")
        else:
            kept.append(item)
    return kept


async def _load(item: _Item, tracker: Any, connector: Any) -> None:
    if not isinstance(item.source, str):  # vLLM has it by its uuid, or it is no URL
        return
    try:
        if item.modality == "image":
            sides = (await connector.fetch_image_async(item.source)).size
            if isinstance(sides, tuple) and max(sides) > _WIDEST * min(sides):
                item.leave_out(f"it is over {_WIDEST} times as long as it is wide")
        elif item.modality == "video":
            frames, _ = await connector.fetch_video_async(
                item.source,
                video_processor=tracker.video_processor_name,
                video_io_defaults=tracker.video_io_defaults,
            )
            if len(frames) < 2:  # which share a token
                item.leave_out("it has only one frame")
        else:
            await connector.fetch_audio_async(item.source)
    except fetching.PrivateAddress:
        if item.is_new:  # the sender learns why, and later turns go on
            raise
        item.leave_out("its address is private")
    except Exception as error:  # each decoder and each step of a fetch raises its own
        logger.warning("%s was left out: %.300r", _SUBJECTS[item.modality], error)
        item.leave_out("it could not be fetched or decoded")


def _without_placeholders(value: Any) -> Any:
    """In a file that an agent has read, such a token would take the place of an image."""
    if isinstance(value, str):
        return _PLACEHOLDERS.sub("<\N{ZERO WIDTH SPACE}|", value) if "<|" in value else value
    if isinstance(value, dict):
        return {name: _without_placeholders(each) for name, each in value.items()}
    return list(map(_without_placeholders, value)) if isinstance(value, list) else value


async def load(messages: Sequence[Message], renderer: Any, params: Any) -> Sequence[Message]:
    """Changes the lists of parts in place. vLLM then finds each item loaded."""
    if not (items := _items(messages)) or not (items := _within_limits(items, renderer)):
        return messages
    _loaded.set({})
    tracker = AsyncMultiModalItemTracker(renderer.model_config, params.media_io_kwargs)
    connector = tracker.create_parser()._connector
    await asyncio.gather(*(_load(item, tracker, connector) for item in items))
    return list(map(_without_placeholders, messages))


def install() -> None:
    """Until vLLM's own connector refuses private addresses."""
    MEDIA_CONNECTOR_REGISTRY.register("http")(Connector)
