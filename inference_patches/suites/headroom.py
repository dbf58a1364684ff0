"""`verify range`: how near a checkpoint's activations come to the end of FP16's range."""

import base64
import contextlib
import io
import random
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from inference_patches.checkpoints import names
from inference_patches.errors import SetupError
from inference_patches.plan import speculation
from inference_patches.serving.arguments import CommandLine
from inference_patches.suites.support import owner

LIMIT = torch.finfo(torch.float16).max
_RECORDER = "inference_patches.hosts.vllm.range_recorder.RangeRecorder"
VISION = "vision"  # stands for the whole tower, as a layer's number does for that layer
_NEW_TOKENS = 16
_IMAGE_SIDE = 448
# Large activations gather at first tokens, at delimiters, and in text that repeats.
_PROMPTS = (
    "Explain why the sky is blue at noon and red at dusk.",
    "Find the bug:\n\n```python\ndef mean(xs):\n    return sum(xs) / len(xs) - 1\n```\n",
    '{"rows": [{"id": 1, "price": 12.5e3, "tags": ["a", "b"]}, {"id": 2, "price": null}]}',
    "请用三句话介绍长城。 Переведи это на русский. Was ist 17 mal 23?",
    "." * 80 + "\n" * 20 + "the " * 40,
)


class Peak(NamedTuple):
    layer: str
    value: float  # infinite if it overflowed
    place: str


def by_layer(ranks: Sequence[Mapping[str, str]]) -> list[Peak]:
    """Of equal values the first stands, which at an overflow is where it began."""
    peaks: dict[str, Peak] = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        found = re.fullmatch(r".*?\blayers\.(\d+)\.(.*)", name)
        layer, place = found.groups() if found else ("head", name.rpartition(".")[2])
        if names.is_vision(name):
            layer, place = VISION, names.bare(name).partition(".")[2]
        peak = Peak(layer, max(float(rank.get(name, 0)) for rank in ranks), place)
        peaks[layer] = max(peaks.get(layer, peak), peak, key=lambda each: each.value)
    return list(peaks.values())


def _images() -> Iterator[str]:
    """As URLs: noise, and text on white, whose empty patches are where a tower's peaks gather."""
    from PIL import Image, ImageDraw  # comes with vLLM

    size = _IMAGE_SIDE, _IMAGE_SIDE
    page = Image.new("RGB", size, "white")
    ImageDraw.Draw(page).text((8, 8), "\n".join(_PROMPTS[:2]), fill="black")
    for image in (page, Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] ** 2))):
        image.save(png := io.BytesIO(), "PNG")
        yield "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _ask(server: Any, path: str, **request: Any) -> None:
    try:
        server.post(path, max_tokens=_NEW_TOKENS, temperature=0, **request)
    except SetupError as error:
        if "overflowed FP16" not in str(error):
            raise


def measure(line: CommandLine) -> list[Peak]:
    """With the fusions off, which changes no bit and leaves more values in sight."""
    recording = [*line.words, "--enforce-eager", f"--worker-extension-cls={_RECORDER}"]
    recording += speculation.words_to_turn_off(line.options)
    environment = {"VLLM_SERVER_DEV_MODE": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch,
        owner.serving_with_fusions(recording, "off", Path(scratch), environment) as server,
    ):
        answers = server.post("/collective_rpc", method="record_ranges")["results"]
        takes_images = "True" in answers  # vLLM passes them on as text
        for text in _PROMPTS:
            prompt = server.post("/tokenize", prompt=text)["tokens"]
            with contextlib.suppress(SetupError):  # a base model has no chat template
                messages = [{"role": "user", "content": text}]
                prompt = server.post("/tokenize", messages=messages)["tokens"]
            _ask(server, "/v1/completions", prompt=prompt)
        for url in _images() if takes_images else ():
            image = {"type": "image_url", "image_url": {"url": url}}
            content = [image, {"type": "text", "text": "What is this?"}]
            _ask(server, "/v1/chat/completions", messages=[{"role": "user", "content": content}])
        peaks = by_layer(server.post("/collective_rpc", method="recorded_ranges")["results"])
    # The tower runs before the layers, and of equal peaks the first is named.
    return sorted(peaks, key=lambda peak: peak.layer != VISION)
