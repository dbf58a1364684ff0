"""Build step: compile one .cuh with NVRTC to cubins, compute_70 PTX and an sm_70 resource report.

Usage: compile_kernels.py SOURCE OUTPUT_FOLDER [NEWER_ARCHITECTURE ...]
"""

import ctypes
import json
import re
import sys
from importlib.metadata import distribution
from pathlib import Path

CSRC = Path(__file__).resolve().parent
RESOURCES = re.compile(
    r"Function properties for (?P<name>\w+)\n"
    r".*?(?P<stack>\d+) bytes stack frame, (?P<stores>\d+) bytes spill stores, "
    r"(?P<loads>\d+) bytes spill loads\n"
    r".*?Used (?P<registers>\d+) registers"
)


def open_nvrtc() -> ctypes.CDLL:
    # By path: the loader's own search may find CUDA 13's, which cannot target Volta.
    folder = Path(str(distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.8"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def compile_source(source: Path, architecture: str) -> tuple[bytes, bytes, str]:
    """Return the cubin, the PTX and the compiler's log."""
    nvrtc = open_nvrtc()
    program = ctypes.c_void_p()

    def fetch(product: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{product}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{product}")(program, buffer)
        return buffer.raw

    headers = distribution("nvidia-cuda-runtime-cu12").locate_file("nvidia/cuda_runtime/include")
    # With contraction off, the source alone decides every rounding, wherever it is inlined.
    options = [
        f"-arch={architecture}",
        "-std=c++17",
        "--fmad=false",
        "-Xptxas=-v",
        f"-I{CSRC}",
        f"-I{headers}",
    ]
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    text = f'#include "{source.resolve()}"'.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, source.stem.encode(), 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    log = fetch("ProgramLog").rstrip(b"\0").decode()
    if failed:
        sys.exit(f"{source} does not compile:\n{log}")
    return fetch("CUBIN"), fetch("PTX").rstrip(b"\0"), log


def main(source: Path, folder: Path, newer: list[str]) -> None:
    cubin, ptx, log = compile_source(source, "sm_70")
    kernels = [
        {
            "name": found["name"],
            "registers": int(found["registers"]),
            "stack_bytes": int(found["stack"]),
            "spill_bytes": int(found["stores"]) + int(found["loads"]),
        }
        for found in RESOURCES.finditer(log)
    ]
    if len(kernels) != ptx.count(b".entry "):
        sys.exit(f"{source}: the log does not report every kernel once:\n{log}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{source.stem}.sm_70.cubin").write_bytes(cubin)
    for architecture in newer:
        newer_cubin, newer_ptx, _ = compile_source(source, architecture)
        (folder / f"{source.stem}.{architecture}.cubin").write_bytes(newer_cubin)
        if architecture == "sm_75":  # which every later card takes too
            (folder / f"{source.stem}.compute_75.ptx").write_bytes(newer_ptx)
    (folder / f"{source.stem}.compute_70.ptx").write_bytes(ptx)
    (folder / f"{source.stem}.json").write_text(json.dumps(kernels, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
