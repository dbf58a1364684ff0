"""Keeps vLLM's compiled libraries out, and does the few operators that we need in torch."""

import functools
import sys
import types
from typing import Any

import torch

_IMPORTED_REGARDLESS = ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C")
# None has Volta code, and vLLM would use whichever is installed.
_ABSENT = (
    *("vllm._moe_C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa3_C", "vllm.cumem_allocator"),
    *("flashinfer", "cutlass", "quack", "torchcodec", "torchcodec.decoders"),
)
_PASSES = "vllm.compilation.passes.pass_manager"
# Layers look these up as they are built, and then run their own formula in torch.
_ACTIVATIONS = (
    *("gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick", "relu_squared"),
    *("fatrelu_and_mul", "mul_and_silu", "silu_and_mul_with_clamp", "situ_and_mul"),
)
_QUERIES = (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp4",
    "cutlass_group_gemm_supported",
)


class _PinnedBytes:
    """With unified addressing, a card reads pinned memory at the host's own address."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.__cuda_array_interface__ = {
            "shape": (storage.nbytes(),),
            "typestr": "|u1",
            "data": (storage.data_ptr(), False),
            "version": 2,
        }


def _device_view(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():
        return tensor.cuda()
    pinned = tensor.pin_memory()
    whole = torch.as_tensor(_PinnedBytes(pinned.untyped_storage()), device="cuda")
    return whole.view(pinned.dtype).as_strided(
        pinned.shape, pinned.stride(), pinned.storage_offset()
    )


def _silu_and_mul(out: torch.Tensor, both: torch.Tensor) -> None:
    gate, up = both.chunk(2, dim=-1)
    torch.mul(torch.nn.functional.silu(gate), up, out=out)


@functools.cache
def replace() -> Any:
    """Returns the library, which must stay alive."""
    if _IMPORTED_REGARDLESS[0] in sys.modules:  # on a newer card, a caller has loaded the real one
        return None
    sys.modules.update({name: types.ModuleType(name) for name in _IMPORTED_REGARDLESS})
    # A draft model's loader imports these passes, which look up dozens of operators. None runs.
    passes = sys.modules[_PASSES] = types.ModuleType(_PASSES)
    vars(passes)["PostGradPassManager"] = object
    sys.modules.update(dict.fromkeys(_ABSENT))  # type: ignore[arg-type]
    operators: dict[str, Any] = {
        # A graph's outputs then keep their memory, which is little with graphs for decode alone.
        "weak_ref_tensor(Tensor(a) tensor) -> Tensor(a)": torch.Tensor.detach,
        "get_cuda_view_from_cpu_tensor(Tensor tensor) -> Tensor": _device_view,
        "silu_and_mul(Tensor(a!) out, Tensor both) -> ()": _silu_and_mul,
        **{f"{query}(int capability) -> bool": lambda _: False for query in _QUERIES},
    }
    library = torch.library.Library("_C", "FRAGMENT")
    for schema, run in operators.items():
        library.impl(library.define(schema), run, "CompositeExplicitAutograd")
    for name in _ACTIVATIONS:
        library.define(f"{name}(Tensor(a!) out, Tensor x) -> ()")
    return library
