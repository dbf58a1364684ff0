"""A round of MTP for one TP4 rank of Flash-Next, on dummy weights."""

import dataclasses
import statistics
import tempfile
from pathlib import Path

import torch

from inference_patches import envs
from inference_patches.plan import speculation
from inference_patches.serving.arguments import words_of
from inference_patches.suites.round import drafts
from inference_patches.suites.support import profile, proxy
from inference_patches.suites.support.timing import Report
from inference_patches.suites.token.flash_next import ARGUMENTS, CACHE_BYTES, WEIGHT_BYTES, fits
from inference_patches.synthetic.shapes import FLASH_NEXT_PROXY

CASE = "Flash-Next, 3 drafts"
_PROMPT_TOKENS, _RUNS = 8192, 3


def time_the_proxy(device: torch.device) -> Report:
    from inference_patches.synthetic.writer import write_configs  # needs vLLM's dependencies

    if not fits(device):
        return Report([], [f"`{CASE}` is left out: it needs 25 GiB."])
    config = speculation.tuned(speculation.read("mtp:3"))
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        folder, profiles = Path(scratch, "proxy"), Path(scratch, "profiles")
        write_configs(folder, dataclasses.replace(FLASH_NEXT_PROXY, has_draft_layer=True))
        ours = proxy.Contender(
            proxy.with_only(envs.ANY_DEVICE, envs.DECODE_FUSED, envs.HC_FUSED),
            [*ARGUMENTS, *words_of({"speculative_config": config}), profile.argument(profiles)],
        )
        for servers in proxy.rounds(folder, {"ours": ours}, CACHE_BYTES, device, WEIGHT_BYTES):
            case = drafts.Case("ours", 0, _PROMPT_TOKENS)  # with no script, no draft is right
            times = [drafts.round_us(servers["ours"], case) for _ in range(_RUNS)]
            kernels = profile.measure(servers["ours"], profiles)
    busy = round(sum(kernel.microseconds for kernel in kernels))
    row = {"case": CASE, "ours_us": round(statistics.median(times)), "in_kernels_us": busy}
    return Report([row], ["", f"{CASE}:", profile.table(kernels)])
