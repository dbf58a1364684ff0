"""The vLLM linear method that loads a rank's share of a quantised layer, and packs it."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import ChannelQuantScaleParameter, ModelWeightParameter

from inference_patches.checkpoints.shards import Header
from inference_patches.errors import CheckpointError
from inference_patches.formats import act_order, stored_linear
from inference_patches.formats.packed import ROW_GROUP
from inference_patches.formats.schemes import ACTIVATION_SCALES, Scheme
from inference_patches.hosts.vllm.layers.linear import PackedMethod

ShardId = int | str | tuple[int, ...] | None


def _weakly(loader: Callable[..., None]) -> Callable[[], Any]:
    """vLLM keeps every loader for reloading.

    Holding the layer would keep a draft's own head on the card, after the target's has taken its
    place.
    """
    return weakref.WeakMethod(loader) if inspect.ismethod(loader) else lambda: loader


@register_weight_loader_v2_supported_method
class QuantizedMethod(PackedMethod):
    """Spreads every scale over its rows, so that vLLM's loaders split it as they do the codes."""

    def __init__(self, scheme: Scheme, stored: dict[str, Scheme]) -> None:
        """`stored` has the checkpoint's modules in the layer, each with its own scheme."""
        self.scheme, self.stored = scheme, stored
        self.loaded: dict[str, dict[str, Header]] = defaultdict(dict)
        self.places: dict[str, torch.Tensor | None] = dict.fromkeys(stored)
        self.dummy = get_current_vllm_config().load_config.load_format == "dummy"

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.shard_rows, modules = output_partition_sizes, list(self.stored)
        # The first stored matrix may span several shards, as in_proj_qkv does.
        self.shard_names = modules[:1] * (len(self.shard_rows) - len(modules)) + modules
        self._require_whole_scales(input_size_per_partition, input_size, output_size)
        is_split = input_size_per_partition != input_size
        first = layer.tp_rank * input_size_per_partition if is_split else 0
        self.share = range(first, first + input_size_per_partition)
        self.held = self.scheme.cut_at(input_size_per_partition if is_split else 0)
        # No stored matrix has more rows, and some of vLLM's loaders take no spare ones.
        self.size = getattr(layer, "org_vocab_size", None) or layer.output_size, input_size

        self.layer, self.vllm_loader = weakref.ref(layer), _weakly(attributes["weight_loader"])
        for name in self._parameter_names():
            layer.register_parameter(name, self._parameter(name))

    def _parameter_names(self) -> list[str]:
        return list(dict.fromkeys((*self.held.parts, *self.held.tensor_names, *ACTIVATION_SCALES)))

    def _parameter(self, name: str) -> torch.nn.Parameter:
        def load(_: Any, tensor: torch.Tensor, shard_id: ShardId = None) -> None:
            if name not in ACTIVATION_SCALES:
                self._load(name, tensor, shard_id)

        if not (part := self.held.parts.get(name)):  # it only takes the tensor from vLLM's loader
            empty: Any = torch.nn.Parameter(torch.empty(0, dtype=torch.float32), False)
            empty.weight_loader = load
            return empty
        _, columns = part.shape(1, len(self.share))
        data = torch.zeros(sum(self.shard_rows), columns, dtype=part.dtype)
        parameter: torch.nn.Parameter = (
            ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=load)
            if part.inputs
            else ChannelQuantScaleParameter(data=data, output_dim=0, weight_loader=load)
        )
        return parameter

    def _require_whole_scales(self, rank_inputs: int, inputs: int, outputs: int) -> None:
        granule, rank_outputs = self.scheme.input_granule, sum(self.shard_rows)
        if rank_inputs != inputs and rank_inputs % granule:
            sizes = [size for size in range(2, 17) if inputs % (size * granule) == 0]
            raise CheckpointError(
                f"{self.shard_names[0]}: a rank's {rank_inputs} of {inputs} inputs would end "
                f"inside a group of {granule} {self.scheme.name} values. Tensor-parallel sizes "
                f"that work for this layer: {', '.join(map(str, [1, *sizes]))}."
            )
        is_whole = len(self.shard_rows) == 1 and rank_outputs == outputs
        is_cut = any(rows % ROW_GROUP for rows in self.shard_rows)
        if self.scheme.format == "fp8_block" and is_cut and not is_whole:
            raise CheckpointError(
                f"{self.shard_names[0]}: a rank's rows, {self.shard_rows}, are not multiples of "
                f"{ROW_GROUP}, as block FP8 needs. Use a smaller tensor-parallel size."
            )

    def _shards(self, shard_id: ShardId) -> tuple[int, ...]:
        if shard_id is None:
            return tuple(range(len(self.shard_rows)))
        if isinstance(shard_id, str):
            return ("qkv".index(shard_id),)
        return (shard_id,) if isinstance(shard_id, int) else shard_id

    def _load(self, name: str, tensor: torch.Tensor, shard_id: ShardId) -> None:
        shards, layer = self._shards(shard_id), self.layer()
        modules = [self.shard_names[shard] for shard in shards]
        scheme, device = self.stored[modules[0]], getattr(layer, name).device
        scheme.check_tensor(modules[0], name, tensor, size=None)
        read = scheme.read(modules[0], name, tensor, self.size, self.held, device)
        for module in modules:
            self.loaded[module][name] = Header(tensor.dtype, [*tensor.shape])
        for part, lines in read.items():
            if part == act_order.PLACES:
                self.places |= dict.fromkeys(modules, lines)
            elif self.held.parts[part].rows:
                which = [] if shard_id is None else [shard_id]
                self.vllm_loader()(getattr(layer, part), lines, *which)
            else:
                for shard in shards:
                    getattr(layer, part).data.split(self.shard_rows)[shard].fill_(lines[0, 0])

    def process_weights_after_loading(self, layer: Any) -> None:
        held = {name: getattr(layer, name).data for name in self.held.parts}
        if self.dummy:
            self.held.fill_dummy(held)
        else:
            for module, scheme in self.stored.items():
                scheme.check(module, self.loaded[module])
        for name, tensor in held.items():
            for module, rows in zip(self.shard_names, tensor.split(self.shard_rows), strict=True):
                stored_linear.check(module, {name: rows})
        if (places := act_order.of_rank(self.places, self.share)) is not None:
            held[act_order.PLACES] = places
        weight = self.held.pack(held)
        for name in self._parameter_names():
            delattr(layer, name)
        self.install(layer, weight)
