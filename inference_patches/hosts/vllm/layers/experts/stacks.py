"""Loads a rank's share of every expert into two stacks, through either release's loader."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group

from inference_patches.errors import CheckpointError
from inference_patches.formats import packed, stored_linear
from inference_patches.formats.schemes import ACTIVATION_SCALES, Scheme
from inference_patches.hosts.vllm.layers.linear import DUMMY_DIVISOR
from inference_patches.ops import moe

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # by vLLM 0.19's names
_STACKS = {"gate_proj": "w13", "up_proj": "w13", "down_proj": "w2"}


class ExpertStacks(torch.nn.Module):
    """Every scale is spread over its rows, so each expert and shard keeps its own."""

    def __init__(self, scheme: Scheme, prefix: str, count: int, hidden: int, width: int) -> None:
        super().__init__()
        self.scheme, self.prefix, self.count, self.hidden = scheme, prefix, count, hidden
        self.whole_width, self.width = width, width // get_tp_group().world_size
        self.first = get_tp_group().rank_in_group * self.width
        self.is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        self.loaded: set[tuple[int, str, str]] = set()
        self.held = {
            "w13": scheme,
            "w2": scheme if self.width == width else scheme.cut_at(self.width),
        }
        for stack, size in {"w13": (2 * self.width, hidden), "w2": (hidden, self.width)}.items():
            for name, part in self.held[stack].parts.items():
                shape = count, size[0], part.shape(*size)[1]
                self._add(stack, name, torch.zeros(shape, dtype=part.dtype))
            for name in ACTIVATION_SCALES:
                self._add(stack, name, torch.empty(0))

    def _add(self, stack: str, part: str, data: torch.Tensor) -> None:
        def load(
            _: Any, tensor: torch.Tensor, name: str, shard_id: str, expert_id: int, **__: Any
        ) -> bool:
            self._load(expert_id, _PROJECTIONS[shard_id], part, tensor)
            return True

        parameter: Any = torch.nn.Parameter(data, requires_grad=False)
        parameter.weight_loader = load
        self.register_parameter(f"{stack}_{part}", parameter)

    def _load(self, expert: int, projection: str, name: str, tensor: torch.Tensor) -> None:
        if name in ACTIVATION_SCALES:
            return
        module, is_down = f"{self.prefix}.{expert}.{projection}", projection == "down_proj"
        size = (self.hidden, self.whole_width)[:: 1 if is_down else -1]
        part = self.scheme.parts.get(name)
        if (
            not part
            or not part.takes(tensor.dtype)
            or not part.fits(tensor.shape, *size)
            or expert >= self.count
        ):
            raise CheckpointError(
                f"{module}.{name}, {tensor.dtype} of shape {list(tensor.shape)}, has no place "
                f"among {self.count} {self.scheme.name} experts. A layer's experts need one format."
            )
        held = self.held[_STACKS[projection]]
        part, lines = held.parts[name], held.spread(name, tensor, *size)
        target = getattr(self, f"{_STACKS[projection]}_{name}").data[expert]
        if not is_down:
            target = target.chunk(2)[projection == "up_proj"]
            lines = lines[self.first : self.first + self.width] if part.rows else lines
        elif part.inputs:
            lines = lines.narrow(1, self.first // part.inputs, target.shape[1])
        target.copy_(lines)
        self.loaded.add((expert, projection, name))

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[str]:
        """vLLM 0.35 hands over the checkpoint's own names. 16-bit experts may come stacked."""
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
                for name in self.scheme.parts:
                    if (expert, projection, name) not in self.loaded:
                        raise CheckpointError(
                            f"The checkpoint has no {self.prefix}.{expert}.{projection}.{name}. "
                            "Download it again."
                        )

    def _pack(self, stack: str) -> packed.PackedWeight:
        stored = {n: getattr(self, f"{stack}_{n}").data.flatten(0, 1) for n in self.scheme.parts}
        if self.is_dummy and self.scheme.divides:
            stored["weight_global_scale"].fill_(DUMMY_DIVISOR)
        stored_linear.check(self.prefix, stored)
        return self.scheme.pack(stored)

    def pack(self) -> moe.Experts:
        """Once, when all is loaded. It takes over the parameters' memory."""
        if not self.is_dummy:
            self._require_all()
        experts = moe.Experts(self._pack("w13"), self._pack("w2"))
        self._parameters.clear()
        self.loaded.clear()
        return experts
