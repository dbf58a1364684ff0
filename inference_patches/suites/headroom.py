"""`verify range`: how near a checkpoint's activations come to the end of FP16's range."""

import contextlib
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from inference_patches.errors import SetupError
from inference_patches.plan import speculation
from inference_patches.serving.arguments import CommandLine
from inference_patches.suites.support import owner

LIMIT = torch.finfo(torch.float16).max
_RECORDER = "inference_patches.hosts.vllm.range_recorder.RangeRecorder"
_NEW_TOKENS = 16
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
        peak = Peak(layer, max(float(rank.get(name, 0)) for rank in ranks), place)
        peaks[layer] = max(peaks.get(layer, peak), peak, key=lambda each: each.value)
    return list(peaks.values())


def measure(line: CommandLine) -> list[Peak]:
    """With the fusions off, which changes no bit and leaves more values in sight."""
    recording = [*line.words, "--enforce-eager", f"--worker-extension-cls={_RECORDER}"]
    recording += speculation.words_to_turn_off(line.options)
    environment = {"VLLM_SERVER_DEV_MODE": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch,
        owner.serving_with_fusions(recording, "off", Path(scratch), environment) as server,
    ):
        server.post("/collective_rpc", method="record_ranges")
        for text in _PROMPTS:
            prompt = server.post("/tokenize", prompt=text)["tokens"]
            with contextlib.suppress(SetupError):  # a base model has no chat template
                messages = [{"role": "user", "content": text}]
                prompt = server.post("/tokenize", messages=messages)["tokens"]
            try:
                server.post("/v1/completions", prompt=prompt, max_tokens=_NEW_TOKENS, temperature=0)
            except SetupError as error:
                if "overflowed FP16" not in str(error):
                    raise
        return by_layer(server.post("/collective_rpc", method="recorded_ranges")["results"])
