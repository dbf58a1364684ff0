"""What a checkpoint's quantization_config says about each linear."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from inference_patches.checkpoints.names import Patterns
from inference_patches.errors import CheckpointError
from inference_patches.formats import schemes
from inference_patches.formats.packed import BLOCK, GROUP
from inference_patches.formats.schemes import Scheme

Json = Mapping[str, Any]
Declared = Scheme | str  # a string describes a scheme that is not ours

# vLLM 0.19.1 has V100 kernels of its own for these.
HOST_METHODS = ("gptq", "auto-round", "bitsandbytes", "gguf")
WHAT_WORKS = (
    "These work: 16-bit weights; GPTQ; and in dense models and Qwen3.5-style mixtures FP8 "
    "(tensor, channel or 128 x 128 scales) and NVFP4, as compressed-tensors, ModelOpt or `fp8` "
    "checkpoints."
)
_EVERYTHING = Patterns(["*"])


@dataclass
class Declaration:
    method: str
    targets: list[tuple[Patterns, Declared]] = field(default_factory=list)  # the first match wins
    ignored: Patterns = field(default_factory=lambda: Patterns([]))
    has_kv_scheme: bool = False

    def scheme(self, module: str) -> Declared | None:
        if self.ignored.match(module):
            return None
        return next((scheme for targets, scheme in self.targets if targets.match(module)), None)

    def foreign_schemes(self) -> list[str]:
        return sorted({scheme for _, scheme in self.targets if isinstance(scheme, str)})

    def require_volta_kernels(self) -> None:
        if self.method not in HOST_METHODS and (foreign := self.foreign_schemes()):
            raise CheckpointError(
                f"The checkpoint is {' and '.join(foreign)}, which has no kernel for a V100. "
                + WHAT_WORKS
            )


def _compressed_scheme(weights: Json, config: Json) -> Declared:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    group, block = weights.get("group_size"), weights.get("block_structure")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group, "group")
    if isinstance(block, str):  # as older releases wrote it
        block = [int(size) for size in block.split("x")]
    if config.get("transform_config"):
        return "compressed-tensors with transforms"
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse compressed-tensors"
    if kind == "float" and weights.get("symmetric", True):
        if (bits, strategy, group) == (4, "tensor_group", GROUP):
            return schemes.NVFP4
        if (bits, strategy, block) == (8, "block", [BLOCK, BLOCK]):
            return schemes.FP8_BLOCK
        if bits == 8 and strategy in ("channel", "tensor"):
            return schemes.FP8_CHANNEL if strategy == "channel" else schemes.FP8_TENSOR
    return f"compressed-tensors {kind}{bits} scaled by {strategy} {group or block or ''}".strip()


def _compressed_tensors(config: Json) -> Declaration:
    named, by_class = [], []
    for group in (config.get("config_groups") or {}).values():
        if group.get("weights"):
            scheme = _compressed_scheme(group["weights"], config)
            named.append((Patterns(group["targets"]), scheme))
            by_class += [(_EVERYTHING, scheme)] * ("Linear" in group["targets"])
    ignored, kv_scheme = Patterns(config.get("ignore") or []), config.get("kv_cache_scheme")
    return Declaration("compressed-tensors", named + by_class, ignored, bool(kv_scheme))


def _modelopt_scheme(algorithm: str, group: int | None) -> Declared:
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        is_ours = int(group or GROUP) == GROUP
        return schemes.MODELOPT_NVFP4 if is_ours else f"ModelOpt NVFP4 in groups of {group}"
    return {
        "FP8": schemes.FP8_TENSOR,
        "FP8_PER_CHANNEL_PER_TOKEN": schemes.FP8_CHANNEL,
        "FP8_PB_WO": schemes.FP8_BLOCK,
    }.get(algorithm, f"ModelOpt {algorithm}")


def _modelopt(config: Json) -> Declaration:
    settings = config.get("quantization") or config  # hf_quant_config.json nests them

    def kind(entry: Json) -> tuple[str, int | None]:
        return entry["quant_algo"].upper(), entry.get("group_size")

    modules = defaultdict(list)
    if kind(settings)[0] != "MIXED_PRECISION":
        modules[kind(settings)].append("*")
    else:
        for module, entry in settings["quantized_layers"].items():
            modules[kind(entry)].append(module)
    return Declaration(
        "modelopt",
        [(Patterns(names), _modelopt_scheme(*each)) for each, names in modules.items()],
        Patterns(settings.get("exclude_modules") or settings.get("ignore") or []),
        bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")),
    )


def _official_fp8(config: Json) -> Declaration:
    scheme: Declared = schemes.FP8_TENSOR
    if block := config.get("weight_block_size"):
        is_ours = list(block) == [BLOCK, BLOCK]
        scheme = schemes.OFFICIAL_FP8_BLOCK if is_ours else f"fp8 in blocks of {block}"
    ignored = config.get("ignored_layers") or config.get("modules_to_not_convert") or []
    return Declaration("fp8", [(_EVERYTHING, scheme)], Patterns(ignored))


def read(config: Json | None) -> Declaration:
    """From a quantization_config, or the whole of hf_quant_config.json."""
    if not config:
        return Declaration("16-bit")
    try:
        method = config.get("quant_method", "").lower().replace("_tensors", "-tensors")
        if method.startswith("modelopt") or (not method and "quantization" in config):
            return _modelopt(config)
        if method in ("compressed-tensors", "fp8"):
            return _official_fp8(config) if method == "fp8" else _compressed_tensors(config)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(
            f"The quantization_config in config.json or hf_quant_config.json is malformed "
            f"({error!r}). Download the file again."
        ) from error
    return Declaration(method, [(_EVERYTHING, method or "quantised with no quant_method")])
