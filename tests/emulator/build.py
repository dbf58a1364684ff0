"""Compiles a kernel file for the CPU. Builds are kept by content, so all checkouts share them.

Only what g++ cannot read is rewritten: asm statements, and shared memory's declarations.
"""

import ctypes
import functools
import hashlib
import re
import subprocess
from pathlib import Path

import platformdirs
from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = platformdirs.user_cache_path("inference-patches") / "emulator"
IS_SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")

_INCLUDE = "-Itests/emulator/include"
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt", "-mfma", "-mf16c"]
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", _INCLUDE]
if IS_SANITIZED:
    _FLAGS += ["-g1", "-fsanitize=address,alignment", "-fno-sanitize-recover"]
_KERNEL_FLAGS = ["-O1", "-w", "-Wno-narrowing", "-fno-exceptions", "-include", "cuda.h"]

_STRINGS = r'(?:"[^"]*"\s*)+'
_ASM = re.compile(rf"\basm\s*(?:volatile\s*)?\(\s*({_STRINGS})(.*?)\)\s*;", re.S)
_OPERAND = re.compile(r'"[=+]?\w"\s*(\(.*?\))\s*(?=,\s*"|:\s*(?:"|:|$)|$)', re.S)
_HINTS = {"global", "nc", "L1::no_allocate", "v2", "v4", "sync", "aligned"}
_SHARED = re.compile(r"(extern\s+)?__shared__\s+([^;]*);")
_DECLARED = re.compile(r"(\w+)\s*(?:\[[^\]]*\]\s*)*(?:,|$)")
_KERNEL = re.compile(r"__global__\b[^;{]*?\bvoid\s+(\w+)\s*\(")


def _call(instruction, operands):
    """Of the function in ptx.h. The first operand is the destination, unless it is an address."""
    opcode, rest = instruction.split(maxsplit=1)
    first, *others = re.findall(r"\{.*?\}|[^,\s]+", rest)
    first = first.replace("%", "&%") if first.startswith("{") else first
    arguments = re.sub(r"[\[\]]", "", ", ".join([first, *others]))
    arguments = re.sub(r"%%(\w+)", r"ptx::\1()", arguments)
    arguments = re.sub(r"%(\d+)", lambda number: operands[int(number[1])], arguments)
    name = "_".join(part for part in opcode.split(".") if part not in _HINTS)
    return f"ptx::{name}({arguments})"


def _asm(statement):
    text = "".join(re.findall(r'"([^"]*)"', statement[1]))
    operands = _OPERAND.findall(statement[2])
    calls = (_call(each, operands) for each in text.split(";") if each.strip())
    return ", ".join(calls) + ";"


def _shared(declaration):
    """Each variable becomes a reference into its block's memory."""
    is_dynamic, declarators = declaration.groups()
    names = _DECLARED.findall(declarators)
    code = "typedef " + re.sub(rf"\b({'|'.join(names)})\b", r"\1_type", declarators) + ";"
    for name in names:
        key = "nullptr, 0" if is_dynamic else f"{name}_name, sizeof({name}_type)"
        code += f'static char {name}_name[] = "{name}";'
        code += f"auto& {name} = *static_cast<{name}_type*>(emulator::shared_memory({key}));"
    return code


def _keeping_lines(rewrite):
    return lambda match: rewrite(match).replace("\n", " ") + "\n" * match[0].count("\n")


def _gcc(*arguments, source=None):
    done = subprocess.run(
        ["g++", *map(str, arguments)], input=source, cwd=ROOT, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"The emulator's build failed:\n{done.stderr[:4000]}")
    return done.stdout


def runtime(name):
    return _gcc(f"-print-file-name={name}").strip()


def _translate(file):
    options = "-E", "-xc++", "-nostdinc", "-Icsrc", _INCLUDE, "-D__CUDA_ARCH__=700"
    code = _gcc(*options, file.relative_to(ROOT))
    code = _SHARED.sub(_keeping_lines(_shared), _ASM.sub(_keeping_lines(_asm), code))
    entry = 'extern "C" [[gnu::visibility("default")]] void run_{0}(const void* argument)'
    entry += " {{ emulator::call({0}, argument); }}\n"
    return code + "".join(map(entry.format, _KERNEL.findall(code)))


@functools.cache
def _toolchain():
    headers = sorted(HERE.glob("include/*.h"))
    return _gcc("--version") + "".join(map(Path.read_text, headers))


def library(name, source, *flags):
    """The path of the shared library that `source` compiles to."""
    flags = *_FLAGS, *flags
    key = hashlib.sha256(repr((_toolchain(), flags, source)).encode()).hexdigest()[:16]
    path = CACHE / f"{name}-{key}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _gcc(*flags, "-xc++", "-", "-o", path.with_suffix(".part"), source=source)
            path.with_suffix(".part").rename(path)
    return path


@functools.cache
def scheduler():
    """Called with the GIL held, which thus guards its state."""
    source = "".join(file.read_text() for file in sorted(HERE.glob("*.cpp")))
    return ctypes.PyDLL(library("scheduler", source, "-O3", "-Wall"), ctypes.RTLD_GLOBAL)


@functools.cache
def kernels(file):
    """Has `run_NAME` for each kernel of a .cuh file."""
    scheduler()
    return ctypes.CDLL(library(file.stem, _translate(file), *_KERNEL_FLAGS))
