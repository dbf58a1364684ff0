"""Which cards there are, and loading and launching kernels on them."""

import functools
from operator import attrgetter

import torch
from torch.utils.dlpack import to_dlpack

from inference_patches.errors import SetupError
from inference_patches.runtime import native

VOLTA = (7, 0)


def gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


@functools.cache
def is_volta_or_newer(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None  # ROCm says cuda too
    return is_nvidia and torch.cuda.get_device_capability(device) >= VOLTA


def _major(device: torch.device) -> int:
    # Asks the driver, since tests make torch report a V100 on newer cards.
    return int(native.bindings().capability_major(device.index))


def is_real_volta(device: torch.device) -> bool:
    return _major(device) == VOLTA[0]


def describe(device: torch.device, suite: str = "linear") -> str:
    """The card, and the code that it gets for the operators whose names start with `suite`."""
    if device.type != "cuda":
        return "CPU (PyTorch references)"
    major = _major(device)
    has_cubin = is_real_volta(device) or native.cubin(f"{suite}*", major)
    code = f"sm_{major}0 cubin" if has_cubin else "compute_70 PTX"
    return f"{torch.cuda.get_device_name(device)} ({code})"


@functools.cache
def load(operator: str, device: torch.device) -> None:
    """Make the operator's kernels ready to launch, which must precede any graph capture."""
    native.require(operator)
    if device.type != "cuda":
        return
    if not is_volta_or_newer(device):
        raise SetupError(
            f"{device} is a {torch.cuda.get_device_name(device)}, which is older than Volta. "
            "Leave it out of CUDA_VISIBLE_DEVICES."
        )
    native.bindings().load_kernels(
        device.index,
        native.image(operator, _major(device)),
        [kernel.name for kernel in native.kernels(operator)],
    )


def _marshal(argument: object) -> object:
    if isinstance(argument, torch.Tensor):
        return to_dlpack(argument)
    if isinstance(argument, tuple):
        return tuple(map(_marshal, argument))
    return argument


def launch(entry_point: str, device: torch.device, *arguments: object) -> None:
    """Call a native entry point on the device's current stream."""
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    attrgetter(entry_point)(native.bindings())(*map(_marshal, arguments), stream)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or if a kernel cannot read it as it is, a copy."""
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def rows(tensor: torch.Tensor) -> torch.Tensor:
    """The same for a 16-bit tensor whose kernel takes any aligned stride between its rows."""
    is_readable = is_aligned(tensor[0]) and tensor.stride(0) % 8 == 0
    return tensor if is_readable else tensor.clone(memory_format=torch.contiguous_format)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether a kernel can read the tensor in 16-byte units."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
