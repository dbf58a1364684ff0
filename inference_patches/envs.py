"""Every flag, declared once. All are off by default."""

import contextlib
import difflib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from inference_patches.errors import SetupError

PREFIX = "VLLM_SM70_"
_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no", "")


def _text(name: str) -> str:
    """`docker --env-file` and systemd hand over quotes and line ends as they were typed."""
    return os.environ.get(name, "").strip().strip("'\"")


@dataclass(frozen=True)
class Flag:
    name: str
    purpose: str

    def is_set(self) -> bool:
        return self.name in os.environ

    def is_on(self) -> bool:
        typed, value = os.environ.get(self.name, ""), _text(self.name).lower()
        if value not in _ON + _OFF:
            raise SetupError(f"{self.name}={typed!r} is neither on nor off: set it to 1 or 0.")
        return value in _ON

    @contextlib.contextmanager
    def turned_on(self) -> Iterator[None]:
        earlier, os.environ[self.name] = os.environ.get(self.name), "1"
        try:
            yield
        finally:
            del os.environ[self.name]
            os.environ.update({} if earlier is None else {self.name: earlier})


QUANT_LINEAR = Flag(
    "VLLM_SM70_QUANT_LINEAR",
    "Run FP8, NVFP4 and integer linears weight-only, on the Volta kernels.",
)
GDN_RMSNORM_ONEPASS = Flag(
    "VLLM_SM70_GDN_RMSNORM_ONEPASS",
    "Run the GDN layers' gated RMSNorm in one pass during decode.",
)
GDN_QPN8_BA_SPLIT = Flag(
    "VLLM_SM70_GDN_QPN8_BA_SPLIT",
    "Project a few tokens' qkv, z, b and a in one launch. Implies the linears; needs the norm.",
)
ATTENTION = Flag(
    "VLLM_SM70_ATTENTION",
    "Run attention, with an FP16 or E4M3 cache, and the GDN recurrence on the Volta kernels.",
)
DECODE_FUSED = Flag(
    "VLLM_SM70_DECODE_FUSED",
    "Fuse the rest of decode, with the all-reduce. Implies the four flags above.",
)
BATCH_INVARIANT = Flag(
    "VLLM_SM70_BATCH_INVARIANT",
    "Give a decoded token the same bits in any batch. Implies the linears and attention.",
)
HC_FUSED = Flag(
    "VLLM_SM70_HC_FUSED",
    "Run Flash-Next's hyper-connections on the fused kernels during decode, sharded over ranks.",
)
HOST_EMBEDDING = Flag(
    "VLLM_SM70_HOST_EMBEDDING",
    "Keep the embedding table in pinned host memory, which leaves the cards more for the context.",
)
ANY_DEVICE = Flag(
    "VLLM_SM70_ANY_DEVICE",
    "Admit a GPU newer than Volta, or run the PyTorch references on a CPU.",
)
DSV4_QUERY_RMS_FIXED_TREE = Flag(
    "SGLANG_DSV4_QUERY_RMS_FIXED_TREE",
    "Give SGLang's DeepSeek-V4 query norm and RoPE the bits of a batch-invariant trainer.",
)
VLLM_FLAGS = (
    QUANT_LINEAR,
    GDN_RMSNORM_ONEPASS,
    GDN_QPN8_BA_SPLIT,
    ATTENTION,
    DECODE_FUSED,
    BATCH_INVARIANT,
    HC_FUSED,
    HOST_EMBEDDING,
    ANY_DEVICE,
)
FLAGS = (*VLLM_FLAGS, DSV4_QUERY_RMS_FIXED_TREE)

# The server's own settings, which choose no route.
NO_KEY = Flag("INFERENCE_PATCHES_NO_KEY", "Serve other machines with no key.")
ALLOWED_HOSTS = "INFERENCE_PATCHES_ALLOWED_HOSTS"
MAX_BODY_MIB = "INFERENCE_PATCHES_MAX_BODY_MIB"


def allowed_hosts() -> list[str]:
    """Names that a server with no key answers to, such as its proxy's."""
    return [
        word.split("://")[-1].strip("/") for word in _text(ALLOWED_HOSTS).replace(",", " ").split()
    ]


def max_body_mib() -> int:
    typed = _text(MAX_BODY_MIB) or "64"
    if not typed.isdecimal() or not int(typed):
        raise SetupError(
            f"{MAX_BODY_MIB}={typed!r} is no size: give a whole number of MiB, such as 128."
        )
    return int(typed)


@dataclass(frozen=True)
class FeatureFlags:
    """What the flags ask for, with their implications resolved."""

    linear: bool
    one_pass_norm: bool
    fused_projection: bool
    attention: bool = False
    hyper_connection: bool = False
    fused_decode: bool = False
    batch_invariant: bool = False
    host_embedding: bool = False

    @property
    def decoder(self) -> bool:
        """Whether whole decoder layers run on our operators, fused or not."""
        return self.linear and self.attention

    @property
    def in_fp16(self) -> bool:
        """Whether any route that takes FP16 alone is on."""
        return self.linear or self.one_pass_norm or self.attention

    def __bool__(self) -> bool:
        return self.in_fp16 or self.hyper_connection or self.host_embedding


def feature_flags(is_on: Callable[[Flag], bool] = Flag.is_on) -> FeatureFlags:
    decode, invariant = is_on(DECODE_FUSED), is_on(BATCH_INVARIANT)
    linear, norm, fused, attention = (
        is_on(flag) or decode
        for flag in (QUANT_LINEAR, GDN_RMSNORM_ONEPASS, GDN_QPN8_BA_SPLIT, ATTENTION)
    )
    if fused and not norm:
        raise SetupError(
            f"{GDN_QPN8_BA_SPLIT.name}=1 needs {GDN_RMSNORM_ONEPASS.name}=1: set both, or neither."
        )
    return FeatureFlags(
        linear or fused or invariant,
        norm,
        fused,
        attention or invariant,
        is_on(HC_FUSED),
        decode,
        invariant,
        is_on(HOST_EMBEDDING),
    )


def overruled_flag_warnings() -> list[str]:
    """One for each flag that is set to 0, and implied by another."""
    implied = {
        DECODE_FUSED: (QUANT_LINEAR, GDN_RMSNORM_ONEPASS, GDN_QPN8_BA_SPLIT, ATTENTION),
        BATCH_INVARIANT: (QUANT_LINEAR, ATTENTION),
        GDN_QPN8_BA_SPLIT: (QUANT_LINEAR,),
    }
    pairs = ((off, on) for on, flags in implied.items() for off in flags if off.is_set())
    return [
        f"{off.name}=0 has no effect, since {on.name}=1 implies it. Set both to 0, or unset it."
        for off, on in pairs
        if on.is_on() and not off.is_on()
    ]


def stray_flag_warnings() -> list[str]:
    """One warning for each variable that looks like a flag of ours and is not."""
    names = [flag.name for flag in FLAGS]
    warnings = []
    for variable in sorted(os.environ.keys() - names):
        spelling = variable.upper()
        if spelling.startswith(PREFIX) or difflib.get_close_matches(spelling, names, cutoff=0.85):
            nearest = difflib.get_close_matches(spelling, names, n=1, cutoff=0)[0]
            warnings.append(
                f"{variable} is not a flag of inference-patches and has no effect. "
                f"The nearest is {nearest}."
            )
    return warnings
