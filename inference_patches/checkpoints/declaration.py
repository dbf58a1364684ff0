"""What a checkpoint's quantization_config says. It counts only where the tensors cannot tell."""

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
VLLM_METHODS = ("gptq", "auto-round", "bitsandbytes", "gguf")
_UNQUANTIZED = "16-bit"
_EVERYTHING = Patterns(["*"])
# The values of --quantization that only say what a checkpoint is, by its method or by a format.
_OPTIONS = {
    "modelopt": ("modelopt_fp4", "modelopt_mixed"),
    "compressed-tensors": ("compressed_tensors",),
    "auto-round": ("auto_round", "inc"),
    **dict.fromkeys(("fp8", "fp8_block"), ("fp8",)),
    **dict.fromkeys(
        ("int4", "int8", "awq", "gptq"),
        ("awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin", "moe_wna16"),
    ),
}


def no_kernel(finding: str) -> CheckpointError:
    return CheckpointError(
        f"{finding}, which has no kernel for a V100. These work: 16-bit weights; GPTQ; and in "
        "dense models and Qwen3.5-style mixtures FP8 (tensor, channel or 128 x 128 scales) and "
        "NVFP4, as compressed-tensors, ModelOpt or `fp8` checkpoints."
    )


@dataclass
class Declaration:
    method: str
    targets: list[tuple[Patterns, Declared]] = field(default_factory=list)  # the first match wins
    ignored: Patterns = field(default_factory=lambda: Patterns([]))
    has_kv_scheme: bool = False
    foreign: str | None = None  # makes every quantised layer not ours, whatever its tensors
    other_blocks: list[list[int]] = field(default_factory=list)  # of FP8, than 128 x 128

    @property
    def is_quantized(self) -> bool:
        return self.method != _UNQUANTIZED

    @property
    def is_packed(self) -> bool:
        """Whether its quantised layers are ours to run."""
        return self.is_quantized and not self.foreign

    def scheme(self, module: str) -> Declared | None:
        if self.ignored.match(module):
            return None
        found = next((scheme for targets, scheme in self.targets if targets.match(module)), None)
        return found and (self.foreign or found)

    def is_named_by(self, option: str) -> bool:
        formats = (scheme.format for _, scheme in self.targets if isinstance(scheme, Scheme))
        options = (each for key in (self.method, *formats) for each in _OPTIONS.get(key, ()))
        return self.is_quantized and option.lower() in (self.method, *options)

    def with_option(self, option: str | None) -> "Declaration":
        """Under --quantization, which recipes for other servers often repeat for no reason."""
        if option and self.is_packed and not self.is_named_by(option):
            raise CheckpointError(
                f"--quantization is {option}, and the checkpoint is already quantised, as "
                f"{self.method}. Drop the option."
            )
        return self

    def require_volta_kernels(self, has_tensors: bool) -> None:
        declared = [] if has_tensors else [s for _, s in self.targets if isinstance(s, str)]
        if self.method not in VLLM_METHODS and (self.foreign or declared):
            raise no_kernel(f"The checkpoint is {self.foreign or declared[0]}")


def _block(weights: Json) -> list[int] | None:
    block = weights.get("block_structure") or weights.get("weight_block_size")
    sizes = block.split("x") if isinstance(block, str) else block  # as older releases wrote it
    return [int(size) for size in sizes] if sizes else None


def _other_blocks(blocks: list[list[int] | None]) -> list[list[int]]:
    return [block for block in blocks if block and min(block) > 0 and block != [BLOCK, BLOCK]]


def _compressed_scheme(weights: Json) -> Declared:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    group, block = weights.get("group_size"), _block(weights)
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group, "group")
    if kind == "float" and weights.get("symmetric", True):
        if (bits, strategy, group) == (4, "tensor_group", GROUP):
            return schemes.NVFP4
        if (bits, strategy, block) == (8, "block", [BLOCK, BLOCK]):
            return schemes.FP8_BLOCK
        if bits == 8 and strategy in ("channel", "tensor"):
            return schemes.FP8_CHANNEL if strategy == "channel" else schemes.FP8_TENSOR
    return f"compressed-tensors {kind}{bits} scaled by {strategy} {group or block or ''}".strip()


def _compressed_tensors(config: Json) -> Declaration:
    groups = [g for g in (config.get("config_groups") or {}).values() if g.get("weights")]
    named = [
        (Patterns(g["targets"], parents=False), _compressed_scheme(g["weights"])) for g in groups
    ]
    by_class = [
        (_EVERYTHING, _compressed_scheme(g["weights"])) for g in groups if "Linear" in g["targets"]
    ]
    foreign = None
    if config.get("transform_config"):
        foreign = "compressed-tensors with transforms"
    elif (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        foreign = "sparse compressed-tensors"
    return Declaration(
        "compressed-tensors",
        named + by_class,
        Patterns(config.get("ignore") or [], parents=False),
        bool(config.get("kv_cache_scheme")),
        foreign,
        _other_blocks([_block(group["weights"]) for group in groups]),
    )


def _modelopt_scheme(algorithm: str, group: int | None) -> Declared:
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        is_ours = int(group or GROUP) == GROUP
        return schemes.MODELOPT_NVFP4 if is_ours else f"ModelOpt NVFP4 in groups of {group}"
    return {
        "FP8": schemes.FP8_TENSOR,
        "FP8_PER_CHANNEL_PER_TOKEN": schemes.FP8_CHANNEL,
        "FP8_PB_WO": schemes.FP8_BLOCK,
        "FP8_BLOCK_SCALES": schemes.OFFICIAL_FP8_BLOCK,
    }.get(algorithm, f"ModelOpt {algorithm}")


def _modelopt(config: Json) -> Declaration:
    settings = config.get("quantization") or config  # hf_quant_config.json nests them

    def kind(entry: Json) -> tuple[str, int | None]:
        return entry["quant_algo"].upper(), entry.get("group_size")

    modules, foreign = defaultdict(list), None
    if kind(settings)[0] == "MIXED_PRECISION":
        for module, entry in settings["quantized_layers"].items():
            modules[kind(entry)].append(module)
    else:
        modules[kind(settings)].append("*")
        # vLLM chooses its class by the algorithm, so no layer of another one would reach us.
        scheme = _modelopt_scheme(kind(settings)[0], GROUP)
        foreign = scheme if isinstance(scheme, str) else None
    return Declaration(
        "modelopt",
        [(Patterns(names), _modelopt_scheme(*each)) for each, names in modules.items()],
        Patterns(settings.get("exclude_modules") or settings.get("ignore") or []),
        bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")),
        foreign,
    )


def _official_fp8(config: Json) -> Declaration:
    scheme: Declared = schemes.FP8_TENSOR
    if block := _block(config):
        scheme = (
            schemes.OFFICIAL_FP8_BLOCK if block == [BLOCK, BLOCK] else f"FP8 in blocks of {block}"
        )
    ignored = Patterns(config.get("ignored_layers") or config.get("modules_to_not_convert") or [])
    return Declaration("fp8", [(_EVERYTHING, scheme)], ignored, other_blocks=_other_blocks([block]))


def foreign(method: str) -> Declaration:
    """Of a checkpoint whose quantised layers are all vLLM's."""
    described = method or "quantised with no quant_method"
    return Declaration(method, [(_EVERYTHING, described)], foreign=described)


def read(config: Json | None) -> Declaration:
    """From a quantization_config, or the whole of hf_quant_config.json."""
    if not config:
        return Declaration(_UNQUANTIZED)
    try:
        method = config.get("quant_method", "").lower().replace("_tensors", "-tensors")
        if method.startswith("modelopt") or (not method and "quantization" in config):
            return _modelopt(config)
        if method in ("compressed-tensors", "fp8"):
            return _official_fp8(config) if method == "fp8" else _compressed_tensors(config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The quantization_config in config.json or hf_quant_config.json is malformed "
            f"({error!r}). Download the file again."
        ) from error
    return foreign(method)
