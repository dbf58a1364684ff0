"""The scheme of each linear, from the dtypes, shapes and suffixes of its stored tensors."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from inference_patches.checkpoints import names
from inference_patches.checkpoints.declaration import (
    ONLINE_OPTION,
    Declaration,
    Declared,
    no_kernel,
)
from inference_patches.checkpoints.shards import Header
from inference_patches.errors import CheckpointError
from inference_patches.formats import act_order, integer, schemes
from inference_patches.formats.integer import IntegerScheme
from inference_patches.formats.schemes import ACTIVATION_SCALES, Scheme

Parts = Mapping[str, Header]  # by the last word of the tensor's name

_CACHE_SCALES = {
    f"{of}_{kind}" for of in ("q", "k", "v", "prob") for kind in ("scale", "zero_point")
}
_UNUSED_PARTS = {"output_scale", *_CACHE_SCALES, *ACTIVATION_SCALES}
# Neither vLLM nor we can load these from codes.
_ALWAYS_16_BIT = re.compile(r"embed_tokens$|pos_embed$|mlp\.gate$|_expert_gate$|hyper_connection")
_TABLE_SHARD = re.compile(r"(.*ngram_embedding)\.shard_\d+")
_SINGLE_EXPERT = re.compile(r"(.*\.mlp\.experts)\.\d+\.(gate|up|down)_proj")


def scheme_name(scheme: Declared | None) -> str:
    return scheme.name if isinstance(scheme, Scheme) else scheme or "not quantised"


def undeclared_codes(module: str, dtype: object) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint holds {dtype} codes for {module}, which its config.json does not declare "
        "quantised. Check that config.json and the weights are of the same checkpoint."
    )


def _is_16_bit(parts: Parts) -> bool:
    has_scales = any(name.startswith(("weight_", "scales", "qweight")) for name in parts)
    return not has_scales and not any(header.holds_codes for header in parts.values())


def _has_matrices(module: str, parts: Parts) -> bool:
    """One, or a stack of experts."""
    return module.endswith(".experts") or ("weight" in parts and len(parts["weight"].shape) == 2)


def _packed_name(module: str) -> str:
    """The same for the modules that share a packed weight."""
    return re.sub(r"(?<=\.experts\.)\d+\.", "", names.fused(module))


def _signature(parts: Parts) -> tuple[object, ...]:
    return tuple((name, header.dtype, *header.shape) for name, header in parts.items())


def _stated_shape(parts: Parts) -> list[int] | None:
    """What weight_shape holds, if there is one on the disk."""
    header = parts.get(integer.SHAPE)
    contents = header.contents() if header and header.shape == [2] else None
    return None if contents is None else contents.tolist()


def _likeness(scheme: Scheme, parts: Parts) -> tuple[int, int]:
    shared = parts.keys() & scheme.parts
    return sum(scheme.parts[name].takes(parts[name].dtype) for name in shared), len(shared)


class Layout:
    def __init__(
        self, declaration: Declaration, headers: Mapping[str, Header], layers: int = 0
    ) -> None:
        """With no headers, as for dummy weights, the declaration alone decides."""
        self.declaration, self._layers = declaration, layers
        self.modules: dict[str, dict[str, Header]] = defaultdict(dict)
        for name, header in headers.items():
            module, _, part = name.rpartition(".")
            self.modules[module][part] = header
        self._stored_names = {names.bare(module): module for module in self.modules}
        self._fitting: dict[object, list[Scheme]] = {}  # a mixture has tens of thousands alike
        self._found: dict[str, list[Declared | None]] = {}
        self._held: dict[str, Declared | None] = {}

    def rounded_online(self) -> "Layout":
        """Of the same 16-bit tensors under --quantization fp8."""
        headers = {f"{m}.{n}": h for m, parts in self.modules.items() for n, h in parts.items()}
        return Layout(self.declaration.with_option(ONLINE_OPTION), headers)

    def _as_stored(self, module: str) -> str:
        if module in self.modules:
            return module
        module = names.with_draft_from_zero(module, self._layers)
        return self._stored_names.get(names.bare(module), module)

    def holds(self, module: str) -> bool:
        return self._as_stored(module) in self.modules

    def parts(self, module: str) -> Parts:
        return self.modules.get(self._as_stored(module), {})

    def _schemes_that_fit(self, parts: Parts) -> list[Scheme]:
        if (key := _signature(parts)) not in self._fitting:
            self._fitting[key] = [each for each in schemes.ALL if not each.misfit("", parts)]
        return self._fitting[key]

    def _fits(self, scheme: Scheme, parts: Parts) -> bool:
        if (key := (scheme, _signature(parts))) not in self._fitting:
            self._fitting[key] = [] if scheme.misfit("", parts) else [scheme]
        return bool(self._fitting[key])

    def _other_block(self, scheme: Scheme, parts: Parts) -> str | None:
        """The scales' shape cannot tell blocks of 128 from those of a size near it."""
        size, scales = scheme.matrix_shape(parts), parts[list(scheme.parts)[-1]]
        for block in self.declaration.other_blocks:
            if scales.values == math.prod(-(-n // b) for n, b in zip(size, block, strict=False)):
                return f"FP8 in blocks of {block}"
        return None

    def _integer_candidates(self, module: str, parts: Parts) -> list[Declared | None]:
        declared = self.declaration.scheme_of_codes(module)
        if isinstance(declared, str):
            return [declared]
        hints = self.declaration.integer_schemes
        hints = [declared] if isinstance(declared, IntegerScheme) else hints
        key = module.rpartition(".")[2], _signature(parts), *hints  # alike ones are as wide
        if key not in self._fitting:
            self._fitting[key] = integer.candidates(parts, hints, _stated_shape(parts))
        return list(self._fitting[key])

    def _candidates(self, module: str) -> list[Declared | None]:
        """In a small matrix, one scale may be a tensor's, a channel's or a block's alike."""
        if module not in self._found:
            self._found[module] = self._find_candidates(self._as_stored(module))
        return self._found[module]

    def _find_candidates(self, module: str) -> list[Declared | None]:
        if not (parts := self.modules.get(module)):
            return [self.declaration.scheme(module)]
        if _is_16_bit(parts):
            is_rounded = self.declaration.is_online and _has_matrices(module, parts)
            return [self.declaration.scheme(module) if is_rounded else None]
        if self.declaration.foreign:
            return [self.declaration.foreign]
        if integer.packings(parts):
            return self._integer_candidates(module, parts)
        if fitting := self._schemes_that_fit(parts):
            is_block = fitting[0].format == "fp8_block"
            other = is_block and self._other_block(fitting[0], parts)
            return [other] if other else list(fitting)
        # Another kind of quantisation, if the config says so, or else a damaged one of ours.
        declared = self.declaration.scheme(module)
        if isinstance(declared, str):
            return [declared]
        nearest = max(schemes.ALL, key=lambda each: (*_likeness(each, parts), each == declared))
        return [nearest]

    def scheme(self, module: str) -> Declared | None:
        """`module` may be spelt as the checkpoint or as vLLM spells it."""
        return self._candidates(module)[0]

    def shared_scheme(self, modules: Iterable[str]) -> Declared | None:
        """Of modules that run as one layer. Integers that differ are widened to one scheme."""
        (first, shared), *others = ((module, self._candidates(module)) for module in modules)
        for module, candidates in others:
            if candidates == shared:
                continue
            common = [scheme for scheme in shared if scheme in candidates]
            if not common and isinstance(shared[0], Scheme) and isinstance(candidates[0], Scheme):
                common = [joined] if (joined := shared[0].joined(candidates[0])) else []
            if not common:
                raise CheckpointError(
                    f"vLLM runs these as one layer, so they need one format: {first} is "
                    f"{scheme_name(shared[0])}, and {module} is {scheme_name(candidates[0])}."
                )
            shared = common
        return shared[0]

    def scheme_within(self, module: str, shared: Scheme) -> Scheme:
        """How a module is stored, in a layer that has this `shared_scheme`."""
        own = self._candidates(module)
        return own[0] if shared not in own and isinstance(own[0], Scheme) else shared

    @functools.cached_property
    def _packed_together(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for module in self.modules:
            groups[_packed_name(module)].append(module)
        return groups

    def held_scheme(self, module: str) -> Declared | None:
        """Of the packed weight that holds the module: a fused layer, or a stack of experts."""
        if (name := _packed_name(self._as_stored(module))) not in self._held:
            self._held[name] = self.shared_scheme(self._packed_together.get(name, [module]))
        return self._held[name]

    def stack_scheme(self, experts: str, projection: str) -> Declared | None:
        """Of that projection in all of a layer's experts, which may be stored as one stack."""
        return self.held_scheme(experts if self.holds(experts) else f"{experts}.0.{projection}")

    def act_order_sizes(self, module: str, sizes: list[int]) -> list[int]:
        """Those numbers of ranks among which its g_idx lets its inputs be split."""
        scheme, parts = self.scheme(module), self.parts(module)
        if not isinstance(scheme, IntegerScheme) or (name := scheme.names.order) not in parts:
            return sizes
        if (group_index := parts[name].contents()) is None:  # it is not downloaded yet
            return [size for size in sizes if size == 1 or not scheme.has_act_order]
        places = act_order.places(f"{module}.{name}", group_index, scheme.group_size)
        return [size for size in sizes if places is None or act_order.splits(places, size)]

    def stored_modules(self, layer: str, fused: Mapping[str, list[str]] = names.FUSED) -> list[str]:
        """Those that vLLM runs as this one layer. Some models are stored fused."""
        parent, dot, leaf = layer.rpartition(".")
        parts = [leaf] if self.holds(layer) else fused.get(leaf, [leaf])
        return [parent + dot + part for part in parts]

    def layer_scheme(self, layer: str) -> Declared | None:
        """A head that is not stored is the embedding."""
        is_tied = layer == "lm_head" and self.modules and not self.holds(layer)
        return None if is_tied else self.shared_scheme(self.stored_modules(layer))

    def linears(self) -> dict[str, list[str]]:
        """The stored modules of each linear layer, by its fused name."""
        layers = defaultdict(list)
        for module, parts in self.modules.items():
            is_matrix = any("weight" in name and len(h.shape) == 2 for name, h in parts.items())
            is_matrix = is_matrix or bool(integer.packings(parts))
            if is_matrix and "embed" not in module.replace("fc_embedding", ""):
                layers[names.fused(module)].append(module)
        return layers

    def sizes(self) -> dict[str, list[int] | None]:
        """Of each tensor as the model has it, unpacked and whole, by its bare name."""
        sizes: dict[str, list[int] | None] = {}
        for module, parts in self.modules.items():
            prefix = names.bare(f"{module}.") if module else ""
            if table := _TABLE_SHARD.fullmatch(names.bare(module)):
                rows, *columns = parts["weight"].shape
                earlier = sizes.get(f"{table[1]}.weight") or [0]
                sizes[f"{table[1]}.weight"] = [earlier[0] + rows, *columns]
            elif _is_16_bit(parts):
                sizes |= {prefix + n: h.shape for n, h in parts.items() if n not in _UNUSED_PARTS}
            elif not module.endswith("ngram_embedding"):  # its scale
                scheme = self.scheme(module)
                sizes[f"{prefix}weight"] = None
                if isinstance(scheme, Scheme) and self._fits(scheme, parts):
                    sizes[f"{prefix}weight"] = list(scheme.matrix_shape(parts))
                sizes |= {prefix + name: parts[name].shape for name in parts.keys() & {"bias"}}
        return sizes

    def require_volta_kernels(self, has_gdn_layers: bool) -> None:
        """Our experts stand for those of Qwen's GDN models, if each is stored by itself."""
        self.declaration.require_volta_kernels(has_tensors=bool(self.modules))
        if self.declaration.foreign:
            return
        for module, parts in self.modules.items():
            if _is_16_bit(parts) or "ngram_embedding" in module:
                continue
            if isinstance(scheme := self.scheme(module), str):
                raise no_kernel(f"{module} is {scheme}")
            if ".experts" in module and not (has_gdn_layers and _SINGLE_EXPERT.fullmatch(module)):
                raise no_kernel(f"{module} is of a quantised mixture of experts of another kind")
            if _ALWAYS_16_BIT.search(module):
                raise no_kernel(f"{module} is quantised")

    def check(self) -> None:
        """Raise at the first linear whose tensors are damaged."""
        layers: dict[str, list[str]] = defaultdict(list)
        for layer, modules in self.linears().items():
            expert = _SINGLE_EXPERT.fullmatch(modules[0])  # a layer's experts run as one too
            layers[expert[1] if expert else layer] += modules
        for modules in layers.values():
            for module in modules:
                self._check_module(module)
            self.shared_scheme(modules)
        self._check_group_sizes()

    def _check_group_sizes(self) -> None:
        """Scales that are cut short can look like those of larger groups, if nothing else tells.

        A config that is wrong is wrong about many layers, so one alone is damaged.
        """
        sizes = {scheme.group_size for scheme in self.declaration.integer_schemes}
        undeclared = [
            module
            for module in self.modules
            if isinstance(scheme := self.scheme(module), IntegerScheme)
            and scheme.group_size not in sizes
            and scheme.names.zeros not in self.modules[module]
        ]
        if len(undeclared) == 1:
            declared = self.declaration.scheme_of_codes(module := undeclared[0])
            if isinstance(declared, IntegerScheme):
                declared.check(module, self.modules[module])

    def _check_module(self, module: str) -> None:
        parts, scheme = self.modules[module], self.scheme(module)
        if not isinstance(scheme, Scheme):
            return
        is_declared = self.declaration.is_quantized and not self.declaration.is_online
        if not (is_declared or _is_16_bit(parts)):
            raise undeclared_codes(module, scheme.name)
        if not self._fits(scheme, parts):
            scheme.check(module, parts)
        if (stated := _stated_shape(parts)) and stated != (size := [*scheme.matrix_shape(parts)]):
            raise CheckpointError(
                f"{module}.{integer.SHAPE} holds {stated}, and the codes are those of {size} in "
                f"{scheme.name}. Download it again."
            )
        if unused := sorted(parts.keys() - {*scheme.tensor_names, *_UNUSED_PARTS, "bias"}):
            raise CheckpointError(
                f"{module}.{unused[0]} has no place in {scheme.name}, and the layer would be "
                "wrong without it. Use a checkpoint with no such tensor."
            )
