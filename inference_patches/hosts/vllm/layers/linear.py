"""vLLM linear methods that load a checkpoint's tensors, pack them and run our linear."""

import copy
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.parameter import ChannelQuantScaleParameter, ModelWeightParameter

from inference_patches.checkpoints.declaration import Declared
from inference_patches.checkpoints.layout import undeclared_codes
from inference_patches.checkpoints.shards import Header
from inference_patches.errors import CheckpointError, SetupError
from inference_patches.formats import packed, quantize, stored_linear
from inference_patches.formats.packed import ROW_GROUP, PackedWeight, pack_fp16
from inference_patches.formats.schemes import ACTIVATION_SCALES, Scheme
from inference_patches.ops import linear
from inference_patches.plan import Plan

DUMMY_DIVISOR = 2.0**17  # keeps random codes small, where vLLM's own dummy value would overflow
_VALUES_AT_ONCE = 1 << 24  # that are rounded, which takes about 40 bytes each
ShardId = int | str | tuple[int, ...] | None


def packed_weight(layer: Any) -> PackedWeight:
    held = layer._parameters  # a module's attributes are slow to find
    return PackedWeight(
        format=layer.packed_format,
        columns=layer.packed_columns,
        codes=held["weight"],
        group_scales=held["group_scales"],
        row_scales=held["row_scales"],
        group_size=layer.packed_group_size,
        zeros=held["zeros"],
        order=held["order"],
    )


def refuse_codes(layer: Any, prefix: str) -> None:
    """For a layer that is declared unquantised: vLLM would load codes as weights, unscaled."""

    def refusing(vllm_loader: Callable[..., None]) -> Callable[..., None]:
        def load(parameter: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            if tensor.itemsize == 1:
                raise undeclared_codes(prefix, tensor.dtype)
            vllm_loader(parameter, tensor, *args, **kwargs)

        return load

    for name in ("weight_loader", "weight_loader_v2"):
        if hasattr(layer, name):
            setattr(layer, name, refusing(getattr(layer, name)))


class PackedMethod(LinearMethodBase):
    """Runs a layer from its packed weight."""

    def install(self, layer: Any, weight: PackedWeight) -> None:
        if reason := linear.weight_refusal(weight):
            raise SetupError(f"{getattr(layer, 'prefix', 'lm_head')} cannot be packed: {reason}.")
        linear.prepare(weight.codes.device)
        layer.packed_format, layer.packed_columns = weight.format, weight.columns
        layer.packed_group_size = weight.group_size
        for name in packed.TENSOR_FIELDS:
            tensor = getattr(weight, name)
            parameter = None if tensor is None else torch.nn.Parameter(tensor, requires_grad=False)
            # vLLM's LoRA wrappers find the device through `weight`.
            layer.register_parameter("weight" if name == "codes" else name, parameter)

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("This method adopts a layer whose weights already exist.")

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out = linear.linear(x, packed_weight(layer))
        return out if bias is None else out + bias


class Fp16Method(PackedMethod):
    """Adopts an unquantised layer, so that its bits are ours and not cuBLAS's."""

    def process_weights_after_loading(self, layer: Any) -> None:
        stored = {"weight": layer.weight.data}
        stored_linear.check(layer.prefix, stored)
        self.install(layer, pack_fp16(stored["weight"]))


def is_packed(layer: Any) -> bool:
    return isinstance(layer.quant_method, PackedMethod)


def is_unquantized(layer: Any) -> bool:
    return type(layer.quant_method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)


def _scheme(layer: Any) -> Declared | None:
    if is_packed(layer) or is_unquantized(layer):
        return getattr(layer.quant_method, "scheme", None)
    return getattr(layer, "packing_refusal", "its own format")


def is_linear(module: Any) -> bool:
    # vLLM builds a GDN layer's convolution as a linear, but never runs it as one.
    return isinstance(module, LinearBase) and not module.prefix.endswith(".conv1d")


def row_ranges(layer: Any) -> Iterator[torch.Tensor]:
    """A layer's matrix in FP32, some rows at a time."""
    if not is_packed(layer):
        matrix = layer.weight.data
        step = ROW_GROUP * max(1, _VALUES_AT_ONCE // (ROW_GROUP * matrix.shape[1]))
        return (rows.float() for rows in matrix.split(step))
    weight = packed_weight(layer)
    step = ROW_GROUP * max(1, _VALUES_AT_ONCE // (ROW_GROUP * weight.columns))
    ranges = (weight.row_range(start, start + step) for start in range(0, weight.rows, step))
    return (packed.unpack(rows)[:, : weight.columns] for rows in ranges)


def install_rounded(layer: Any, matrix: Iterable[torch.Tensor], format: str) -> None:
    """Only for a draft, whose every token the model checks."""
    weight = quantize.rounded(matrix, format)
    layer.quant_method = PackedMethod()
    layer.quant_method.install(layer, weight)


def with_own_parameters(layer: Any) -> Any:
    """A copy that shares the layer's tensors until it is given others."""
    layer = copy.copy(layer)
    layer._parameters = dict(layer._parameters)
    return layer


def route(model: torch.nn.Module, plan: Plan) -> None:
    """Once it is loaded. A 16-bit layer that the plan gives us is packed in its own memory."""
    for owner in list(model.modules()):
        children: dict[str, Any] = dict(owner._modules)
        for name, layer in children.items():
            is_head = name == "lm_head" and isinstance(layer, VocabParallelEmbedding)
            if not (is_head or is_linear(layer)):
                continue
            taken = plan.linear(name if is_head else layer.prefix, _scheme(layer))
            if taken.is_ours and is_unquantized(layer):
                if is_head:  # a tied head is the embedding itself
                    owner.lm_head = layer = with_own_parameters(layer)
                if taken.name == "fp16":
                    layer.quant_method = PackedMethod()
                    layer.quant_method.install(layer, pack_fp16(layer.weight.data, in_place=True))
                else:
                    install_rounded(layer, row_ranges(layer), taken.name)
            layer.routes_taken = {"linear": taken}


@register_weight_loader_v2_supported_method
class QuantizedMethod(PackedMethod):
    """Spreads every scale over its rows, so that vLLM's loaders split it as they do the codes."""

    def __init__(self, scheme: Scheme, stored_names: list[str]) -> None:
        self.scheme, self.stored_names = scheme, stored_names
        self.loaded: dict[str, dict[str, Header]] = defaultdict(dict)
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
        self.shard_rows = output_partition_sizes
        # The first stored matrix may span several shards, as in_proj_qkv does.
        spanned = len(self.shard_rows) - len(self.stored_names)
        self.shard_names = self.stored_names[:1] * spanned + self.stored_names
        self._require_whole_scales(input_size_per_partition, input_size, output_size)
        self.inputs, self.held = input_size, self.scheme
        if input_size_per_partition != input_size:
            self.held = self.scheme.cut_at(input_size_per_partition)

        for name, part in self.held.parts.items():
            _, columns = part.shape(1, input_size_per_partition)
            data = torch.zeros(sum(self.shard_rows), columns, dtype=part.dtype)
            load = self._loader(name, attributes["weight_loader"], layer)
            parameter = (
                ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=load)
                if part.inputs
                else ChannelQuantScaleParameter(data=data, output_dim=0, weight_loader=load)
            )
            layer.register_parameter(name, parameter)
        for name in ACTIVATION_SCALES:
            unused: Any = torch.nn.Parameter(torch.empty(0, dtype=torch.float32), False)
            unused.weight_loader = lambda *args, **kwargs: None
            layer.register_parameter(name, unused)

    def _require_whole_scales(self, rank_inputs: int, inputs: int, outputs: int) -> None:
        granule, rank_outputs = self.scheme.input_granule, sum(self.shard_rows)
        if rank_inputs != inputs and rank_inputs % granule:
            sizes = [size for size in range(2, 17) if inputs % (size * granule) == 0]
            raise CheckpointError(
                f"{self.stored_names[0]}: a rank's {rank_inputs} of {inputs} inputs would end "
                f"inside a group of {granule} {self.scheme.name} values. Tensor-parallel sizes "
                f"that work for this layer: {', '.join(map(str, [1, *sizes]))}."
            )
        is_whole = len(self.shard_rows) == 1 and rank_outputs == outputs
        is_cut = any(rows % ROW_GROUP for rows in self.shard_rows)
        if self.scheme.format == "fp8_block" and is_cut and not is_whole:
            raise CheckpointError(
                f"{self.stored_names[0]}: a rank's rows, {self.shard_rows}, are not multiples of "
                f"{ROW_GROUP}, as block FP8 needs. Use a smaller tensor-parallel size."
            )

    def _shards(self, shard_id: ShardId) -> tuple[int, ...]:
        if shard_id is None:
            return tuple(range(len(self.shard_rows)))
        if isinstance(shard_id, str):
            return ("qkv".index(shard_id),)
        return (shard_id,) if isinstance(shard_id, int) else shard_id

    def _loader(
        self, name: str, vllm_loader: Callable[..., None], layer: Any
    ) -> Callable[..., None]:
        part = self.scheme.parts[name]
        # Some of vLLM's loaders take no spare rows.
        rows = getattr(layer, "org_vocab_size", None) or layer.output_size
        # vLLM keeps every loader for reloading. Holding the layer would keep a draft's own head on
        # the card, after the target's has taken its place.
        is_bound = inspect.ismethod(vllm_loader)
        weak: Any = weakref.WeakMethod(vllm_loader) if is_bound else lambda held=vllm_loader: held

        def load(parameter: Any, tensor: torch.Tensor, shard_id: ShardId = None) -> None:
            shards = self._shards(shard_id)
            if not part.takes(tensor.dtype):
                raise CheckpointError(
                    f"{self.shard_names[shards[0]]}.{name} is {tensor.dtype}, and "
                    f"{self.scheme.name} needs {part.dtype}. Download it again."
                )
            for shard in shards:
                self.loaded[self.shard_names[shard]][name] = Header(tensor.dtype, [*tensor.shape])
            if not part.rows:
                for shard in shards:
                    parameter.data.split(self.shard_rows)[shard].fill_(tensor.flatten()[0])
                return
            lines = self.held.spread(name, tensor, rows, self.inputs)
            weak()(parameter, lines, *([] if shard_id is None else [shard_id]))

        return load

    def process_weights_after_loading(self, layer: Any) -> None:
        stored = {name: getattr(layer, name).data for name in self.scheme.parts}
        if not self.dummy:
            for module in self.stored_names:
                self.scheme.check(module, self.loaded[module])
        elif self.scheme.divides:
            stored["weight_global_scale"].fill_(DUMMY_DIVISOR)
        for name, tensor in stored.items():
            for module, rows in zip(self.shard_names, tensor.split(self.shard_rows), strict=True):
                stored_linear.check(module, {name: rows})
        weight = self.scheme.pack(stored)
        for name in (*stored, *ACTIVATION_SCALES):
            delattr(layer, name)
        self.install(layer, weight)
