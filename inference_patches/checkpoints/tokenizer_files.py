"""The files that a start needs beside the weights: the tokenizer's, and the image processor's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from inference_patches.checkpoints import documents
from inference_patches.errors import CheckpointError

# Any one of these gives a vocabulary. With none, transformers makes an empty one without a word.
_VOCABULARIES = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    *((name,) for name in ("tokenizer.model", "spiece.model", "vocab.txt", "tekken.json")),
)
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.json")
# Each may stand in processor_config.json instead, under this key.
_PROCESSORS = {
    "preprocessor_config.json": "image_processor",
    "video_preprocessor_config.json": "video_processor",
}
_TEMPLATE = "chat_template.jinja"
_TOKENIZER_FILES = (*(name for files in _VOCABULARIES for name in files), *_SETTINGS)
FILES = (
    *_TOKENIZER_FILES,
    _TEMPLATE,
    "generation_config.json",
    "processor_config.json",
    *_PROCESSORS,
)


def chat_template(folder: Path) -> str:
    if (folder / _TEMPLATE).exists():
        return documents.read_text(folder / _TEMPLATE)
    found = (documents.read_object(folder / name).get("chat_template") for name in _SETTINGS)
    return str(next(filter(None, found), ""))


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


def _check_template(file: Path) -> None:
    import jinja2  # both come with vLLM
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=documents.read_text(file))
    except jinja2.TemplateSyntaxError as error:
        raise documents.unreadable(file, error) from error


def check_tokenizer(folder: Path, warn: Callable[[str], object]) -> None:
    from tokenizers import Tokenizer  # comes with vLLM

    settings, *_ = (documents.read_object(folder / name) for name in _SETTINGS)
    if (folder / _TEMPLATE).exists():
        _check_template(folder / _TEMPLATE)
    files = next((f for f in _VOCABULARIES if all((folder / name).exists() for name in f)), None)
    if files is None and settings.get("auto_map"):
        warn("Its tokenizer was not checked, since only its own code knows its files.")
        return
    for name in files or _VOCABULARIES[0]:
        documents.require_content(folder / name)
    if files == _VOCABULARIES[0]:
        try:
            Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # it has no class of its own
            raise documents.unreadable(folder / "tokenizer.json", error) from error


def _processors(folder: Path) -> list[dict[str, Any]]:
    """The settings for images, and those for videos."""
    joint = documents.read_object(folder / "processor_config.json")
    return [
        documents.read_object(folder / name) or joint.get(key) or {}
        for name, key in _PROCESSORS.items()
    ]


def pixels_of(settings: dict[str, Any]) -> Any:
    return settings.get("max_pixels") or (settings.get("size") or {}).get("longest_edge")


def most_pixels(folder: Path) -> int | None:
    """Of the largest image or video that the vision tower gets, if the files say."""
    image, video = map(pixels_of, _processors(folder))
    return max(image, (video or 0) // 2) if image else None  # two frames share a token


def check_processors(folder: Path) -> None:
    """Of a model that takes images and videos."""
    image, _ = _processors(folder)
    if not image:  # videos fall back on it
        raise CheckpointError(
            f"{folder / 'preprocessor_config.json'} is missing. Download it again, or serve "
            "without images: --language-model-only."
        )
