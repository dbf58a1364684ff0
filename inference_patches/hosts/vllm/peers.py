"""vLLM's own kernels, as the peers of `verify` and `bench`. vLLM is imported only on use."""

import functools
import importlib.util
from collections.abc import Callable

import torch

from inference_patches.formats.stored_linear import Stored
from inference_patches.hosts.vllm import HC_VERSION, installed_version
from inference_patches.ops.hc import Inputs, Mix

# Makes stock vLLM run FP8 and NVFP4 weight-only on Marlin, even where the card has better.
MARLIN_ENVIRONMENT = {"VLLM_TEST_FORCE_FP8_MARLIN": "1", "VLLM_NVFP4_GEMM_BACKEND": "marlin"}
_MARLIN_CAPABILITY = (7, 5)


def installed() -> bool:
    return importlib.util.find_spec("vllm") is not None


def has_marlin(device: torch.device) -> bool:
    return installed() and torch.cuda.get_device_capability(device) >= _MARLIN_CAPABILITY


def marlin(stored: Stored, columns: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A linear on a copy of the weight that vLLM has repacked for Marlin."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, marlin_utils_fp8

    rows = len(stored["weight_scale"])
    layer = torch.nn.Module()
    vars(layer).update(
        output_size_per_partition=rows,
        input_size_per_partition=columns,
        orig_dtype=torch.float16,
        params_dtype=torch.float16,
    )
    for name, tensor in stored.items():
        setattr(layer, name.removesuffix("_packed"), torch.nn.Parameter(tensor, False))
    if "weight_packed" in stored:
        layer.weight_global_scale = torch.nn.Parameter(1 / stored["weight_global_scale"][0], False)
        marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
        apply = marlin_utils_fp4.apply_fp4_marlin_linear
    else:
        marlin_utils_fp8.prepare_fp8_layer_for_marlin(layer, size_k_first=False)
        apply = marlin_utils_fp8.apply_fp8_marlin_linear
    return functools.partial(
        apply,
        **dict(layer.named_parameters()),
        workspace=layer.workspace,
        size_n=rows,
        size_k=columns,
        bias=None,
    )


def hyper_connection() -> tuple[Mix, Callable[[Inputs], torch.Tensor]] | None:
    """A module and a lone combine, on the Triton and cuBLAS kernels of a vLLM that has them."""
    if installed_version() != HC_VERSION:
        return None
    from inference_patches.hosts.vllm import v0_35

    return v0_35.stock_mix, v0_35.stock_combine


def routed_norm() -> Callable[..., torch.Tensor]:
    """The gated norm as the server runs it: (x, z, weight, eps, activation, one_pass)."""
    from inference_patches.hosts.vllm.gated_norm import routed_norm

    return routed_norm
