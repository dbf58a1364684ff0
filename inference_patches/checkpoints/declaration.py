"""What a checkpoint's quantization_config says. It counts only where the tensors cannot tell."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from inference_patches.checkpoints.names import Patterns
from inference_patches.errors import CheckpointError
from inference_patches.formats import integer, online, schemes
from inference_patches.formats.integer import IntegerScheme, Packing
from inference_patches.formats.packed import BLOCK, GROUP
from inference_patches.formats.schemes import Scheme

Json = Mapping[str, Any]
Declared = Scheme | str  # a string describes a scheme that is not ours

INTEGER_METHODS = ("awq", "gptq", "auto-round")
ONLINE_OPTION = "fp8"  # the --quantization that rounds a 16-bit checkpoint
_UNQUANTIZED = "16-bit"
_EVERYTHING = Patterns(["*"])
# What it leaves as it is: as in published FP8 checkpoints, all that is small or sensitive.
_KEPT_IN_16_BITS = (
    r"re:(?!.*\b(layers|h)\.\d+\.)",
    r"re:.*(visual|vision_|audio_|embed|conv1d|hyper_connection|\.ple\.|\.indexer\.)",
    r"re:.*\.(in_proj_[ab]|in_proj_ba|gate|router|shared_expert_gate)$",
)
# The values of --quantization that only say what a checkpoint is, by its method or by a format.
_OPTIONS = {
    "modelopt": ("modelopt_fp4", "modelopt_mixed"),
    "compressed-tensors": ("compressed_tensors",),
    "auto-round": ("auto_round", "inc"),
    **dict.fromkeys(("fp8", "fp8_block"), ("fp8",)),
    **dict.fromkeys(
        ("int4", "int8"),
        ("awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin", "moe_wna16"),
    ),
}


def no_kernel(finding: str) -> CheckpointError:
    return CheckpointError(
        f"{finding}, which has no kernel for a V100. These work: 16-bit weights; and in dense "
        "models and Qwen3.5-style mixtures FP8 (tensor, channel or 128 x 128 scales), NVFP4, INT4 "
        "and INT8, as compressed-tensors, ModelOpt, `fp8`, AWQ, GPTQ or AutoRound checkpoints."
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

    @property
    def is_online(self) -> bool:
        """Whether a 16-bit checkpoint is rounded as it loads."""
        return any(scheme == online.FP8 for _, scheme in self.targets)

    @property
    def integer_schemes(self) -> list[IntegerScheme]:
        return [scheme for _, scheme in self.targets if isinstance(scheme, IntegerScheme)]

    def scheme(self, module: str) -> Declared | None:
        if self.ignored.match(module):
            return None
        found = next((scheme for targets, scheme in self.targets if targets.match(module)), None)
        return found and (self.foreign or found)

    def scheme_of_codes(self, module: str) -> Declared | None:
        """Of a module that is quantised, whatever the ignore list says."""
        if len({scheme for _, scheme in self.targets}) == 1:  # spares a mixture the matching
            return self.targets[0][1]
        return next((scheme for targets, scheme in self.targets if targets.match(module)), None)

    def is_named_by(self, option: str) -> bool:
        formats = (scheme.format for _, scheme in self.targets if isinstance(scheme, Scheme))
        options = (each for key in (self.method, *formats) for each in _OPTIONS.get(key, ()))
        return self.is_quantized and option.lower() in (self.method, *options)

    def with_option(self, option: str | None) -> "Declaration":
        """Under --quantization, with which many recipes only name the checkpoint's format."""
        if option and self.is_packed and not self.is_named_by(option):
            raise CheckpointError(
                f"--quantization is {option}, and the checkpoint is already quantised, as "
                f"{self.method}. Drop the option."
            )
        if not option or self.is_quantized:
            return self
        if option.lower() != ONLINE_OPTION:
            raise CheckpointError(
                f"--quantization is {option}, and the checkpoint is 16-bit. Only --quantization "
                f"{ONLINE_OPTION} rounds it as it loads: take that, or drop the option."
            )
        return Declaration(online.FP8.name, [(_EVERYTHING, online.FP8)], Patterns(_KEPT_IN_16_BITS))

    def require_volta_kernels(self, has_tensors: bool) -> None:
        declared = [] if has_tensors else [s for _, s in self.targets if isinstance(s, str)]
        if self.foreign or declared:
            raise no_kernel(f"The checkpoint is {self.foreign or declared[0]}")


def _block(weights: Json) -> list[int] | None:
    block = weights.get("block_structure") or weights.get("weight_block_size")
    sizes = block.split("x") if isinstance(block, str) else block  # as older releases wrote it
    return [int(size) for size in sizes] if sizes else None


def _other_blocks(blocks: list[list[int] | None]) -> list[list[int]]:
    return [block for block in blocks if block and min(block) > 0 and block != [BLOCK, BLOCK]]


def _integer_scheme(
    packing: Packing, bits: Any, group: Any, is_symmetric: Any, has_act_order: Any = False
) -> Declared:
    size = 0 if group in (None, -1) else int(group)
    if not integer.is_readable(packing, bits, size):
        return f"{packing.value} INT{bits} in groups of {group}"
    return integer.scheme(packing, int(bits), size, bool(is_symmetric), bool(has_act_order))


def _compressed_scheme(weights: Json, format: str) -> Declared:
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
    if kind == "int" and strategy in ("group", "channel") and "marlin" not in format:
        packing = Packing.PACK_QUANTIZED
        if format in ("int-quantized", "naive-quantized"):
            packing, bits = Packing.INT_QUANTIZED, 8  # fewer take a byte too
        is_ordered = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
        size = group if strategy == "group" else None
        return _integer_scheme(packing, bits, size, weights.get("symmetric", True), is_ordered)
    return f"compressed-tensors {kind}{bits} scaled by {strategy} {group or block or ''}".strip()


def _compressed_tensors(config: Json) -> Declaration:
    groups = [g for g in (config.get("config_groups") or {}).values() if g.get("weights")]
    declared = [
        (
            g["targets"],
            _compressed_scheme(g["weights"], g.get("format") or config.get("format", "")),
        )
        for g in groups
    ]
    named = [(Patterns(targets, parents=False), scheme) for targets, scheme in declared]
    by_class = [(_EVERYTHING, scheme) for targets, scheme in declared if "Linear" in targets]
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


def _overridden(
    method: str,
    config: Json,
    overrides: Mapping[str, Json],
    describe: Callable[[Json], Declared],
    ignored: Iterable[str] = (),
) -> Declaration:
    """For the tools that give one scheme, and then the layers that depart from it."""
    patterns: dict[Declared | None, list[str]] = defaultdict(list, {None: list(ignored)})
    for pattern, override in overrides.items():
        is_quantized = override.get("bits", 0) < 16
        patterns[describe({**config, **override}) if is_quantized else None].append(pattern)
    skipped = Patterns([*patterns.pop(None), "*visual*"])
    targets = [(Patterns(each), scheme) for scheme, each in patterns.items() if scheme]
    return Declaration(method, [*targets, (_EVERYTHING, describe(config))], skipped)


def _gptq_or_awq(method: str, config: Json) -> Declaration:
    usual = {"gptq": "gptq", "awq": "gemm"}[method]
    format = config.get("checkpoint_format") or config.get("format")
    if method == "awq":  # GPTQ's `version` is a tool's
        format = config.get("version") or format
    format = "marlin" if config.get("is_marlin_format") else str(format or usual).lower()
    packings = {"gptq": Packing.GPTQ, "gptq_v2": Packing.GPTQ_V2, "gemm": Packing.AWQ}
    if (packing := packings.get(format)) is None:
        return foreign(f"{method} in the {format} layout")

    def describe(settings: Json) -> Declared:
        if packing is Packing.AWQ:
            is_symmetric = not settings.get("zero_point", True)
        else:
            is_symmetric = settings.get("sym", True)
        is_static = settings.get("static_groups") or (config.get("meta") or {}).get("static_groups")
        bits = settings.get("bits") or settings["w_bit"]
        group = settings.get("group_size") or settings.get("q_group_size")
        is_ordered = settings.get("desc_act") and not is_static and packing is not Packing.AWQ
        return _integer_scheme(packing, bits, group, is_symmetric, is_ordered)

    dynamic = config.get("dynamic") or {}
    overrides = {f"re:{key.removeprefix('+:')}": dynamic[key] for key in dynamic if key[:2] != "-:"}
    ignored = [f"re:{key[2:]}" for key in dynamic if key[:2] == "-:"]
    ignored += [f"*{part}*" for part in config.get("modules_to_not_convert") or ()]
    ignored += [] if config.get("lm_head") else ["lm_head"]
    return _overridden(method, config, overrides, describe, ignored)


def _auto_round(config: Json) -> Declaration:
    format = config.get("packing_format") or config.get("backend") or "auto_gptq"
    if config.get("rotation_config"):
        return foreign("auto-round with transforms")
    packing = Packing.GPTQ if re.search("gptq(?!model)", format) else Packing.GPTQ_V2
    packing = Packing.AWQ if "awq" in format else packing

    def describe(settings: Json) -> Declared:
        kind, bits, group = (
            settings.get("data_type", "int"),
            settings["bits"],
            settings["group_size"],
        )
        if "int" not in kind:
            return f"AutoRound {kind} of {bits} bits"
        return _integer_scheme(packing, bits, group, settings.get("sym", True))

    extra = config.get("extra_config") or {}
    overrides = {f"re:{key}" if re.search(r"[*\\[(|$]", key) else key: extra[key] for key in extra}
    head = [] if any("lm_head" in key for key in extra) else ["lm_head"]
    return _overridden("auto-round", config, overrides, describe, head)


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
        if method in ("gptq", "awq"):
            return _gptq_or_awq(method, config)
        if method.removeprefix("intel/").replace("_", "-") == "auto-round":
            return _auto_round(config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The quantization_config in config.json or hf_quant_config.json is malformed "
            f"({error!r}). Download the file again."
        ) from error
    return foreign(method)
