"""Marlin, from the last vLLM whose compiled kernels load on our torch. It is set up on use."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from inference_patches import vllm_version
from inference_patches.errors import SetupError
from inference_patches.formats.quantize import Integers
from inference_patches.formats.stored_linear import Stored
from inference_patches.serving import environment

_VERSION = "0.19.1"
# With what it needs in another release than ours has, or besides.
_PINS = (
    *(f"vllm=={_VERSION}", "compressed-tensors==0.15.0.1", "diskcache==5.6.3", "gguf==0.19.0"),
    *("interegular==0.3.3", "llguidance==1.3.0", "lm-format-enforcer==0.11.3"),
    *("openai-harmony==0.0.8", "outlines-core==0.2.11"),
)
_CAPABILITY = (7, 5)


@functools.cache
def _folder() -> Path | None:
    """None if this environment is the peer's own."""
    return None if vllm_version.installed() == _VERSION else environment.set_aside(_PINS)


@functools.cache
def is_available(device: torch.device) -> bool:
    environment.add_vllm()
    if torch.cuda.get_device_capability(device) < _CAPABILITY or not vllm_version.installed():
        return False
    try:
        _folder()
    except SetupError as error:
        print(f"`marlin` is left out. {error}", file=sys.stderr)
        return False
    return True


def server_environment() -> dict[str, str]:
    """In which `vllm serve` is that release's, and runs FP8 and NVFP4 weight-only on Marlin."""
    paths = os.pathsep.join(map(str, filter(None, [_folder(), os.environ.get("PYTHONPATH")])))
    choice = {"VLLM_TEST_FORCE_FP8_MARLIN": "1", "VLLM_NVFP4_GEMM_BACKEND": "marlin"}
    return choice | {"PYTHONPATH": paths, "VLLM_PLUGINS": ""}


@functools.cache
def _put_on_the_path() -> None:
    """`bench linear` imports no other vLLM, so both contenders run in one process."""
    if folder := _folder():
        environment.put_first(folder)


def _int4(stored: Integers, columns: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Symmetric and with no act-order, as vLLM runs GPTQ's."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    rows, device = len(stored.codes), stored.codes.device
    empty = marlin_utils.marlin_make_empty_g_idx(device)
    words, scales = (
        part.T.contiguous() for part in (stored.codes.view(torch.int32), stored.scales)
    )
    return functools.partial(
        marlin_utils.apply_gptq_marlin_linear,
        weight=_custom_ops.gptq_marlin_repack(words, empty, columns, rows, stored.bits),
        weight_scale=marlin_utils.marlin_permute_scales(scales, columns, rows, stored.group_size),
        weight_zp=empty,
        g_idx=empty,
        g_idx_sort_indices=empty,
        workspace=marlin_utils.marlin_make_workspace_new(device),
        wtype=scalar_types.uint4b8,
        output_size_per_partition=rows,
        input_size_per_partition=columns,
        is_k_full=True,
    )


def linear(stored: Stored | Integers, columns: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A linear on a copy of the weight that vLLM has repacked for Marlin."""
    _put_on_the_path()
    if isinstance(stored, Integers):
        return _int4(stored, columns)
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
