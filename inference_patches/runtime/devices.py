"""Which cards there are, and loading and launching kernels on them."""

import functools
from operator import attrgetter
from pathlib import Path

import torch
from torch.utils.dlpack import to_dlpack

from inference_patches.errors import SetupError
from inference_patches.runtime import native

VOLTA = (7, 0)
_V100_SMS, _ALL_SMS = 80, 1 << 30
_MAIN_OPERATORS = {"attention": "attention", "dsv4": "dsv4_rms", "hc": "hc"}  # by suite
_loaded: list[tuple[str, torch.device]] = []
_imitates_v100 = False


def gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


@functools.cache
def is_volta_or_newer(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None  # ROCm says cuda too
    return is_nvidia and torch.cuda.get_device_capability(device) >= VOLTA


def _capability(device: torch.device) -> tuple[int, int]:
    # Asks the driver, since tests make torch report a V100 on newer cards.
    major, minor = native.bindings().capability(device.index)
    return major, minor


def is_real_volta(device: torch.device) -> bool:
    return _capability(device)[0] == VOLTA[0]


def sm_count(device: torch.device) -> int:
    """That the grids are sized for."""
    return int(native.bindings().sm_count(device.index))


def _build(operator: str, device: torch.device) -> Path:
    return native.build(operator, _capability(device), keeps_m8n8k4=_imitates_v100)


def describe(device: torch.device, suite: str = "linear") -> str:
    """The card, and the build that it gets of the suite's main operator."""
    if device.type != "cuda":
        return "CPU (PyTorch references)"
    name = _build(_MAIN_OPERATORS.get(suite, "linear"), device).name
    code = name.partition(".")[2].replace(".", " ").replace("ptx", "PTX")
    return f"{torch.cuda.get_device_name(device)} ({code})"


def _load_build(operator: str, device: torch.device) -> None:
    names = [kernel.name for kernel in native.kernels(operator)]
    native.bindings().limit_sms(device.index, _V100_SMS if _imitates_v100 else _ALL_SMS)
    native.bindings().load_kernels(device.index, bytes(_build(operator, device)), names)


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
    _load_build(operator, device)
    _loaded.append((operator, device))


def imitate_v100(on: bool = True) -> None:
    """For tests: newer cards run Volta's instruction, by emulation, in the grids of a V100."""
    global _imitates_v100
    if on != _imitates_v100:
        _imitates_v100 = on
        for operator, device in _loaded:
            _load_build(operator, device)


def marshal(arguments: tuple[object, ...]) -> list[object]:
    marshalled = list(arguments)
    for at, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            marshalled[at] = to_dlpack(argument)
        elif isinstance(argument, tuple):
            marshalled[at] = marshal(argument)
    return marshalled


def launch(entry_point: str, device: torch.device, *arguments: object) -> None:
    """Call a native entry point on the device's current stream."""
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    attrgetter(entry_point)(native.bindings())(*marshal(arguments), stream)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or if a kernel cannot read it as it is, a copy."""
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def rows(tensor: torch.Tensor) -> torch.Tensor:
    """The same for a 16-bit tensor whose kernel takes any aligned stride between its rows."""
    is_dense = tensor.stride(1) == 1 if tensor.ndim == 2 else tensor[0].is_contiguous()
    is_readable = is_dense and tensor.data_ptr() % 16 == 0 and tensor.stride(0) % 8 == 0
    return tensor if is_readable else tensor.clone(memory_format=torch.contiguous_format)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether a kernel can read the tensor in 16-byte units."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
