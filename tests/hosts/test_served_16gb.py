"""One TP2 rank of the 27B model on 16 GB, with the settings of `serve`. Needs an idle card."""

import random
import re
import sys

import pytest
import torch

from inference_patches.checkpoints import writer
from inference_patches.hosts.vllm import doctor
from inference_patches.hosts.vllm.server import Server
from inference_patches.runtime.inventory import imagined
from tests.support import served
from tests.support.published import rank_of_27b

pytestmark = [pytest.mark.gpu, pytest.mark.full]

GIB = 2**30
SERVE = (
    "import sys, v100_standin; v100_standin.report_a_small_card(); "
    "from inference_patches.cli import main; sys.exit(main())"
)


def logged(server, pattern):
    return float(re.search(pattern, server.log())[1])


def test_a_32k_prompt_is_served_and_the_doctor_counted_right(tmp_path):
    folder, (card,) = tmp_path / "model", imagined("1x16")
    writer.write_checkpoint(folder, rank_of_27b(2), device="cuda")
    counted = doctor.examine(str(folder), imagined=[card])[0].model
    torch.cuda.empty_cache()
    spare = max(0, torch.cuda.mem_get_info()[0] - card.total_bytes)
    _ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")

    environment = served.as_v100s(1, tmp_path / "caches") | {
        "STANDIN_MEMORY": str(card.total_bytes)
    }
    command = [sys.executable, "-c", SERVE, "serve", str(folder)]
    with Server(command, environment, tmp_path / "log") as server:
        prompt = random.Random(0).choices(range(100_000), k=32768)
        server.wait_until_ready()
        reply = server.post(
            "/v1/completions", prompt=prompt, max_tokens=8, ignore_eos=True, logprobs=0
        )
        print(re.search(r"vllm serve .*", server.log())[0], counted, sep="\n")
        loaded = logged(server, r"Model loading took ([\d.]+) GiB") * GIB
        peak = logged(server, r"Peak reserved after load_model: (\d+)")
        cache = logged(server, r"Available KV cache memory: ([\d.]+) GiB") * GIB
        print(f"{loaded=} {peak=} {cache=} free at the end={torch.cuda.mem_get_info()[0]}")

    assert torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"]).isfinite().sum() == 8
    assert counted["weight_bytes_per_card"] == pytest.approx(loaded, rel=0.05)
    assert peak < loaded + GIB
    assert counted["cache_bytes_per_card"] <= cache
