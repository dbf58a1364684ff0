"""vLLM linear methods that run a layer from its packed weight, and the routing of 16-bit ones."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from inference_patches.checkpoints.declaration import Declared
from inference_patches.checkpoints.layout import undeclared_codes
from inference_patches.errors import SetupError
from inference_patches.formats import packed, quantize, stored_linear
from inference_patches.formats.packed import PackedWeight, pack_fp16
from inference_patches.ops import linear
from inference_patches.plan import Plan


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
    return "its own format"


def is_linear(module: Any) -> bool:
    # vLLM builds a GDN layer's convolution as a linear, but never runs it as one.
    return isinstance(module, LinearBase) and not module.prefix.endswith(".conv1d")


def weight_of(layer: Any) -> PackedWeight:
    """Also of an FP16 layer that stays vLLM's, whose memory it then shares."""
    return packed_weight(layer) if is_packed(layer) else pack_fp16(layer.weight.data, in_place=True)


def row_ranges(layer: Any) -> Iterator[torch.Tensor]:
    return packed.row_ranges(weight_of(layer))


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
