"""Loads a rank's share of every expert into two stacks."""

import re
from collections.abc import Iterable, Iterator

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group

from inference_patches.checkpoints.layout import Layout
from inference_patches.errors import CheckpointError
from inference_patches.formats import act_order, packed, stored_linear
from inference_patches.formats.schemes import ACTIVATION_SCALES, UNQUANTIZED, Scheme
from inference_patches.ops import moe

_STACKS = {"gate_proj": "w13", "up_proj": "w13", "down_proj": "w2"}


class ExpertStacks(torch.nn.Module):
    """Every scale is spread over its rows, so each expert and shard keeps its own."""

    def __init__(self, layout: Layout, prefix: str, count: int, hidden: int, width: int) -> None:
        super().__init__()
        self.layout, self.prefix, self.count, self.hidden = layout, prefix, count, hidden
        self.whole_width, self.width = width, width // get_tp_group().world_size
        first = get_tp_group().rank_in_group * self.width
        self.shares = {"w13": range(hidden), "w2": range(first, first + self.width)}  # of inputs
        self.is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        self.loaded: set[tuple[int, str, str]] = set()
        self.places: dict[tuple[int, str], torch.Tensor] = {}
        self.schemes = {"w13": self._shared("gate_proj"), "w2": self._shared("down_proj")}
        self.held = {
            "w13": self.schemes["w13"].cut_at(0),
            "w2": self.schemes["w2"].cut_at(0 if self.width == width else self.width),
        }
        for stack, size in {"w13": (2 * self.width, hidden), "w2": (hidden, self.width)}.items():
            for name, part in self.held[stack].parts.items():
                shape = count, size[0], part.shape(*size)[1]
                self._add(stack, name, torch.zeros(shape, dtype=part.dtype))
            for name in ACTIVATION_SCALES:
                self._add(stack, name, torch.empty(0))

    def _module(self, expert: int, projection: str) -> str:
        return f"{self.prefix}.{expert}.{projection}"

    def _shared(self, projection: str) -> Scheme:
        scheme = self.layout.stack_scheme(self.prefix, projection)
        return scheme if isinstance(scheme, Scheme) else UNQUANTIZED

    def _stored(self, expert: int, projection: str) -> Scheme:
        shared, module = self.schemes[_STACKS[projection]], self._module(expert, projection)
        return self.layout.scheme_within(module, shared) if self.layout.holds(module) else shared

    def _add(self, stack: str, part: str, data: torch.Tensor) -> None:
        self.register_parameter(f"{stack}_{part}", torch.nn.Parameter(data, requires_grad=False))

    def _load(self, expert: int, projection: str, name: str, tensor: torch.Tensor) -> None:
        if name in ACTIVATION_SCALES:
            return
        module, stack = self._module(expert, projection), _STACKS[projection]
        if expert >= self.count:
            raise CheckpointError(f"{module}.{name} has no place among {self.count} experts.")
        size = (self.hidden, self.whole_width) if stack == "w2" else (self.whole_width, self.hidden)
        scheme, device = self._stored(expert, projection), next(self.parameters()).device
        scheme.check_tensor(module, name, tensor, size)
        for part, lines in scheme.read(
            module, name, tensor, size, self.held[stack], device
        ).items():
            if part == act_order.PLACES:
                self.places[expert, projection] = lines
            else:
                self._copy_share(expert, projection, part, lines)
        self.loaded.add((expert, projection, name))

    def _copy_share(self, expert: int, projection: str, name: str, lines: torch.Tensor) -> None:
        stack, first = _STACKS[projection], self.shares["w2"].start
        part, target = self.held[stack].parts[name], getattr(self, f"{stack}_{name}").data[expert]
        if stack == "w13":
            target = target.chunk(2)[projection == "up_proj"]
            lines = lines[first : first + self.width] if part.rows else lines
        elif part.inputs:
            lines = lines.narrow(1, first // part.inputs, target.shape[1])
        target.copy_(lines)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[str]:
        """vLLM hands over the checkpoint's own names. 16-bit experts may come stacked."""
        for name, tensor in weights:
            if single := re.fullmatch(rf"(\d+)\.({'|'.join(_STACKS)})\.(\w+)", name):
                self._load(int(single[1]), single[2], single[3], tensor)
            elif name in ("gate_up_proj", "down_proj"):
                projections = ["down_proj"] if name == "down_proj" else ["gate_proj", "up_proj"]
                for expert, matrix in enumerate(tensor):
                    for projection, rows in zip(
                        projections, matrix.chunk(len(projections)), strict=True
                    ):
                        self._load(expert, projection, "weight", rows)
            else:
                raise CheckpointError(f"{self.prefix}.{name} is not a tensor of an expert.")
        yield from self._parameters  # `pack` names whatever is missing

    def _require_all(self) -> None:
        for expert in range(self.count):
            for projection in _STACKS:
                for name in self._stored(expert, projection).required:
                    if (expert, projection, name) not in self.loaded:
                        raise CheckpointError(
                            f"The checkpoint has no {self._module(expert, projection)}.{name}. "
                            "Download it again."
                        )

    def _expert_places(self, expert: int, stack: str) -> torch.Tensor:
        projections = [projection for projection in _STACKS if _STACKS[projection] == stack]
        by_module = {self._module(expert, p): self.places.get((expert, p)) for p in projections}
        places = act_order.of_rank(by_module, self.shares[stack])
        return torch.arange(len(self.shares[stack])) if places is None else places

    def _pack(self, stack: str) -> packed.PackedWeight:
        scheme = self.held[stack]
        held = {name: getattr(self, f"{stack}_{name}").data.flatten(0, 1) for name in scheme.parts}
        if self.is_dummy:
            scheme.fill_dummy(held)
        stored_linear.check(self.prefix, held)
        if any(_STACKS[projection] == stack for _, projection in self.places):
            places = [self._expert_places(expert, stack) for expert in range(self.count)]
            held[act_order.PLACES] = torch.stack(places)
        return scheme.pack(held)

    def pack(self) -> moe.Experts:
        """Once, when all is loaded. It takes over the parameters' memory."""
        if not self.is_dummy:
            self._require_all()
        experts = moe.Experts(self._pack("w13"), self._pack("w2"))
        self._parameters.clear()
        self.loaded.clear()
        self.places.clear()
        return experts
