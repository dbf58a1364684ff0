"""vLLM linear methods that load a checkpoint's tensors, pack them and run our linear."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ChannelQuantScaleParameter, ModelWeightParameter

from inference_patches.errors import CheckpointError, SetupError
from inference_patches.formats import compressed_tensors, modelopt
from inference_patches.formats.packed import GROUP, PackedWeight
from inference_patches.ops import linear

ShardId = int | str | tuple[int, ...] | None


class Part(NamedTuple):
    """One of the tensors that a checkpoint stores for a linear."""

    dtype: torch.dtype
    inputs_per_column: int = 0  # 0: a single column, which no rank splits
    per_row: bool = True  # else one number for the whole stored matrix


def packed_weight(layer: Any) -> PackedWeight:
    return PackedWeight(
        layer.packed_format,
        layer.packed_columns,
        layer.weight,
        layer.group_scales,
        layer.row_scales,
    )


def stored_names(prefix: str, fused_layers: Mapping[str, list[str]]) -> list[str]:
    """The checkpoint's modules that vLLM fuses into this layer."""
    parent, dot, leaf = prefix.rpartition(".")
    return [parent + dot + part for part in fused_layers.get(leaf, [leaf])]


def refuse_codes(layer: Any, prefix: str) -> None:
    """For a layer that is declared unquantised: vLLM would load codes as weights, unscaled."""

    def refusing(host_loader: Callable[..., None]) -> Callable[..., None]:
        def load(parameter: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            if tensor.itemsize == 1:
                raise CheckpointError(
                    f"The checkpoint holds {tensor.dtype} codes for {prefix}, which its "
                    "quantization_config does not declare quantised. Correct its ignore list."
                )
            host_loader(parameter, tensor, *args, **kwargs)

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
        # The codes are called `weight` because vLLM's LoRA wrappers find the device through it.
        for name, tensor in zip(("weight", "group_scales", "row_scales"), weight[2:], strict=True):
            parameter = None if tensor is None else torch.nn.Parameter(tensor, requires_grad=False)
            layer.register_parameter(name, parameter)

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("This method adopts a layer whose weights already exist.")

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out = linear.linear(x, packed_weight(layer))
        return out if bias is None else out + bias


class Fp16Method(PackedMethod):
    """Adopts an unquantised layer, so that its bits are ours and not cuBLAS's."""

    def process_weights_after_loading(self, layer: Any) -> None:
        stored = {"weight": layer.weight.data}
        compressed_tensors.check(layer.prefix, stored)
        self.install(layer, compressed_tensors.pack(stored))


class QuantizedMethod(PackedMethod):
    parts: ClassVar[dict[str, Part]]
    unused_part: str  # the activations' scale: they stay FP16
    pack = staticmethod(compressed_tensors.pack)

    def __init_subclass__(cls) -> None:
        register_weight_loader_v2_supported_method(cls)

    def __init__(self, stored_names: list[str]) -> None:
        self.stored_names = stored_names
        self.loaded: set[tuple[str, int]] = set()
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
        if params_dtype != torch.float16:
            raise SetupError(f"The Volta linears take FP16, not {params_dtype}: use --dtype half.")
        self.shard_rows = output_partition_sizes
        # The first stored matrix may span several shards, as in_proj_qkv does.
        spanned = len(self.shard_rows) - len(self.stored_names)
        self.shard_names = self.stored_names[:1] * spanned + self.stored_names
        rows = sum(self.shard_rows)

        for name, part in self.parts.items():
            load = self._loader(name, attributes["weight_loader"])
            if part.inputs_per_column:
                columns = self._columns(part, input_size_per_partition, input_size)
                data = torch.zeros(rows, columns, dtype=part.dtype)
                parameter = ModelWeightParameter(
                    data=data, input_dim=1, output_dim=0, weight_loader=load
                )
            else:
                data = torch.zeros(rows, 1, dtype=part.dtype)
                parameter = ChannelQuantScaleParameter(data=data, output_dim=0, weight_loader=load)
            layer.register_parameter(name, parameter)

        unused: Any = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        unused.weight_loader = lambda *args, **kwargs: None
        layer.register_parameter(self.unused_part, unused)

    def _columns(self, part: Part, rank_inputs: int, inputs: int) -> int:
        if self.parts["weight_scale"].inputs_per_column and rank_inputs % GROUP:
            sizes = [size for size in range(1, 17) if inputs % (size * GROUP) == 0]
            raise CheckpointError(
                f"{self.stored_names[0]}: a rank's {rank_inputs} of {inputs} inputs would end "
                f"inside a group of {GROUP} NVFP4 values. Tensor-parallel sizes that work for "
                f"this layer: {', '.join(map(str, sizes))}."
            )
        return rank_inputs // part.inputs_per_column

    def _shards(self, shard_id: ShardId) -> tuple[int, ...]:
        if shard_id is None:
            return tuple(range(len(self.shard_rows)))
        if isinstance(shard_id, str):
            return ("qkv".index(shard_id),)
        return (shard_id,) if isinstance(shard_id, int) else shard_id

    def _loader(self, name: str, host_loader: Callable[..., None]) -> Callable[..., None]:
        part = self.parts[name]

        def load(parameter: Any, tensor: torch.Tensor, shard_id: ShardId = None) -> None:
            shards = self._shards(shard_id)
            # The host's copy would convert without a word, and turn weights into wrong codes.
            wrong_dtype = part.dtype.itemsize == 1 and tensor.dtype != part.dtype
            if wrong_dtype or (not part.per_row and tensor.numel() != 1):
                raise CheckpointError(
                    f"{self.shard_names[shards[0]]}.{name} is {tensor.dtype} "
                    f"{list(tensor.shape)}, which is not what quantization_config declares."
                )
            self.loaded.update((name, shard) for shard in shards)
            if part.per_row:
                host_loader(parameter, tensor, *([] if shard_id is None else [shard_id]))
                return
            # Spread over its rows, so that each shard keeps its own scale.
            for shard in shards:
                parameter.data.split(self.shard_rows)[shard].fill_(tensor.item())

        return load

    def process_weights_after_loading(self, layer: Any) -> None:
        stored = {name: getattr(layer, name).data for name in self.parts}
        if self.dummy and "weight_global_scale" in stored:
            stored["weight_global_scale"].fill_(1)  # the dummy values are too small to divide by
        for name, tensor in stored.items():
            for shard, rows in enumerate(tensor.split(self.shard_rows)):
                if (name, shard) not in self.loaded and not self.dummy:
                    raise CheckpointError(
                        f"The checkpoint has no {self.shard_names[shard]}.{name}, although "
                        "quantization_config declares that layer quantised."
                    )
                compressed_tensors.check(self.shard_names[shard], {name: rows})
        weight = self.pack(stored)
        for name in (*self.parts, self.unused_part):
            delattr(layer, name)
        self.install(layer, weight)


class Fp8ChannelMethod(QuantizedMethod):
    parts: ClassVar = {"weight": Part(torch.float8_e4m3fn, 1), "weight_scale": Part(torch.float32)}
    unused_part = "input_scale"


class Fp8TensorMethod(QuantizedMethod):
    parts: ClassVar = Fp8ChannelMethod.parts | {"weight_scale": Part(torch.float32, per_row=False)}
    unused_part = "input_scale"


class Nvfp4Method(QuantizedMethod):
    parts: ClassVar = {
        "weight_packed": Part(torch.uint8, 2),
        "weight_scale": Part(torch.float8_e4m3fn, GROUP),
        "weight_global_scale": Part(torch.float32, per_row=False),
    }
    unused_part = "input_global_scale"


class ModelOptNvfp4Method(QuantizedMethod):
    parts: ClassVar = {
        "weight": Part(torch.uint8, 2),
        "weight_scale": Part(torch.float8_e4m3fn, GROUP),
        "weight_scale_2": Part(torch.float32, per_row=False),
    }
    unused_part = "input_scale"
    pack = staticmethod(modelopt.pack_nvfp4)
