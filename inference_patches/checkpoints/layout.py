"""The scheme of each linear: what the config declares, held against the tensors that are there."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from inference_patches.checkpoints import names
from inference_patches.checkpoints.declaration import WHAT_WORKS, Declaration, Declared
from inference_patches.checkpoints.files import Header
from inference_patches.errors import CheckpointError
from inference_patches.formats.schemes import ACTIVATION_SCALES, Scheme

_HARMLESS_PARTS = {"bias", "output_scale", "k_scale", "v_scale", *ACTIVATION_SCALES}


def scheme_name(scheme: Declared | None) -> str:
    return scheme.name if isinstance(scheme, Scheme) else scheme or "not quantised"


def undeclared_codes(module: str, dtype: object) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint holds {dtype} codes for {module}, which its quantization_config does "
        "not declare quantised. Correct its ignore list."
    )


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
        self._declared: dict[str, Declared | None] = {}  # a mixture has tens of thousands

    def _as_stored(self, module: str) -> str:
        module = names.with_draft_from_zero(module, self._layers)
        return self._stored_names.get(names.bare(module), module)

    def holds(self, module: str) -> bool:
        return self._as_stored(module) in self.modules

    def scheme(self, module: str) -> Declared | None:
        """`module` may be spelt as the checkpoint or as vLLM spells it."""
        module = self._as_stored(module)
        if parts := self.modules.get(module):
            # Configs leave many 16-bit layers unlisted, such as a draft's or a vision tower's.
            has_scales = any(name.startswith(("weight_", "scales")) for name in parts)
            if not has_scales and not any(header.holds_codes for header in parts.values()):
                return None
        if module not in self._declared:
            self._declared[module] = self.declaration.scheme(module)
        return self._declared[module]

    def shared_scheme(self, modules: Iterable[str]) -> Declared | None:
        """Of modules that run as one layer."""
        first, *others = (found := {module: self.scheme(module) for module in modules}).values()
        if any(scheme != first for scheme in others):
            listed = ", ".join(f"{name} is {scheme_name(scheme)}" for name, scheme in found.items())
            raise CheckpointError(
                f"vLLM runs these as one layer, so they need one format: {listed}."
            )
        return first

    def refuse_foreign_experts(self, has_gdn_layers: bool) -> None:
        """Ours stand for the experts of Qwen's GDN models, if each is stored by itself."""
        for module in self.modules:
            if ".experts" in module and (scheme := self.scheme(module)):
                is_single = re.search(r"\.mlp\.experts\.\d+\.(gate|up|down)_proj$", module)
                if not (has_gdn_layers and is_single and isinstance(scheme, Scheme)):
                    raise CheckpointError(
                        "The checkpoint is a quantised mixture of experts of a kind that has no "
                        f"kernel for a V100 ({module}). {WHAT_WORKS}"
                    )

    def linears(self) -> dict[str, list[str]]:
        """The stored modules of each linear layer, by its fused name."""
        layers = defaultdict(list)
        for module, parts in self.modules.items():
            is_matrix = any("weight" in name and len(h.shape) == 2 for name, h in parts.items())
            if is_matrix and "embed" not in module:
                layers[names.fused(module)].append(module)
        return layers

    def check(self) -> None:
        """Raise at the first linear whose tensors are not what the config declares."""
        for modules in self.linears().values():
            scheme = self.shared_scheme(modules)
            for module in modules:
                self._check_module(module, scheme)

    def _check_module(self, module: str, scheme: Declared | None) -> None:
        parts = self.modules[module]
        if scheme is None:
            if codes := next((header for header in parts.values() if header.holds_codes), None):
                raise undeclared_codes(module, codes.dtype)
        elif isinstance(scheme, Scheme):
            for name in parts.keys() & scheme.parts:
                scheme.check_dtype(module, name, parts[name].dtype)
            scheme.check(module, {name: header.shape for name, header in parts.items()})
            if unused := sorted(parts.keys() - scheme.parts.keys() - _HARMLESS_PARTS):
                raise CheckpointError(
                    f"{module}.{unused[0]} has no place in {scheme.name}, and the layer would be "
                    "wrong without it. Use a plain FP8 or NVFP4 checkpoint."
                )
