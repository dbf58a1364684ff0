"""Puts the route into SGLang through its hook registry, and shows that calls reach it."""

import functools
import sys
from collections.abc import Callable

import torch
from sglang.srt import utils
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from inference_patches.errors import SetupError
from inference_patches.hosts.sglang import route, target
from inference_patches.ops import dsv4_rms
from inference_patches.runtime import native


@functools.cache
def install(then: Callable[[], None]) -> None:
    """`then` is called once SGLang has applied the hooks of all plugins."""
    for platform, is_current in (("ROCm", utils.is_hip), ("NPU", utils.is_npu)):
        if is_current():
            raise SetupError(
                f"on {platform}, SGLang normalises DeepSeek-V4's queries in kernels that the hook "
                "does not reach. Use NVIDIA GPUs, or unset the flag."
            )
    native.require("dsv4_rms")
    HookRegistry.register(
        f"{target.stock().__module__}.{target.NAME}", route.around, HookType.AROUND
    )

    # Applying them ourselves would shut later plugins out of the targets that are already hooked.
    apply_hooks = HookRegistry.apply_hooks

    def apply_and_confirm() -> None:
        apply_hooks()
        then()

    HookRegistry.apply_hooks = staticmethod(apply_and_confirm)


def require_in_place() -> None:
    function, stock = target.current(), target.stock()
    if function is stock:
        raise SetupError(
            f"SGLang's {target.NAME} is not hooked. Install inference-patches in this environment "
            "with pip, and set the flag before SGLang loads its plugins."
        )
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and getattr(module, "__dict__", {}).get(target.NAME) is stock:
            raise SetupError(
                f"{name} still calls the stock {target.NAME}. Use SGLang {target.SUPPORTED}."
            )

    # Another plugin's hook may wrap ours and never call it. SGLang's own takes no CPU tensor.
    with torch.device("cpu"):
        query = torch.arange(dsv4_rms.HEAD_WIDTH, dtype=torch.bfloat16).view(1, 1, -1)
        turns = torch.ones(1, dsv4_rms.ROPE_WIDTH // 2, dtype=torch.complex64)
        out = torch.zeros_like(query)
        function(query, out, 1e-6, turns, torch.zeros(1, dtype=torch.int64))
    if not out.equal(dsv4_rms.reference(query, 1e-6)):
        raise SetupError(
            f"Another plugin takes {target.NAME}'s calls. Leave it out of SGLANG_PLUGINS."
        )
