"""One rank of a large model in a V100's memory, on `serve`'s settings. Needs an idle card."""

import random
import re
import sys

import pytest
import torch

from inference_patches.runtime.inventory import imagined
from inference_patches.serving import doctor
from inference_patches.serving.arguments import words_of
from inference_patches.synthetic import writer
from tests.support import served
from tests.support.published import rank_of_27b, write_27b_as_nvidia, write_hollow_flash_next_rank
from tests.support.served import Server

pytestmark = [pytest.mark.gpu, pytest.mark.full]

GIB = 2**30
SERVE = (
    "import sys, v100_standin; v100_standin.report_a_small_card(); "
    "from inference_patches.cli import main; sys.exit(main())"
)


def logged(server, pattern):
    return float(re.search(pattern, server.log())[1])


def test_the_whole_27b_model_in_nvidias_layout_fills_its_context_in_32_gb(tmp_path):
    (tmp_path / "model").mkdir()
    write_27b_as_nvidia(tmp_path / "model", "cuda")
    assert_serves_as_counted(tmp_path, "1x32")


def test_a_tp2_rank_of_it_fills_its_context_in_16_gb(tmp_path):
    writer.write_checkpoint(tmp_path / "model", rank_of_27b(2, "nvidia"), device="cuda")
    assert_serves_as_counted(tmp_path, "1x16")


def test_a_tp4_rank_of_flash_next_on_32_gb_with_its_whole_context(tmp_path):
    (tmp_path / "model").mkdir()
    write_hollow_flash_next_rank(tmp_path / "model")
    assert_serves_as_counted(tmp_path, "1x32", is_hollow=True)


def assert_serves_as_counted(tmp_path, cards, is_hollow=False):
    folder, (card,) = tmp_path / "model", imagined(cards)
    diagnosis, _ = doctor.examine(str(folder), imagined=[card])
    counted, arguments, routes = diagnosis.model, [str(folder)], None
    if is_hollow:  # with dummy weights `serve` reads no headers: it counts no memory and no linear
        routes = counted["routes"]
        arguments += words_of(diagnosis.options)
        arguments += ["--load-format=dummy"]
    torch.cuda.empty_cache()
    spare = max(0, torch.cuda.mem_get_info()[0] - card.total_bytes)
    _ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")

    environment = (
        served.as_v100s(1, tmp_path / "caches")
        | diagnosis.environment
        | {"STANDIN_MEMORY": str(card.total_bytes)}
    )
    command = [sys.executable, "-c", SERVE, "serve", *arguments]
    with Server(command, environment, tmp_path / "log", routes) as server:
        context = server.wait_until_ready().post("/tokenize", prompt="")["max_model_len"]
        prompt = random.Random(0).choices(range(50_000), k=context - 8)
        request = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True}
        reply = server.post("/v1/completions", **request, logprobs=None if is_hollow else 0)
        if not is_hollow:
            scored = server.post("/v1/completions", prompt=prompt[:8192], prompt_logprobs=20)
            assert len(scored["choices"][0]["prompt_logprobs"]) == 8192
        print(
            re.search(r"vllm serve .*", server.log())[0],
            counted["weight_bytes_per_card"],
            counted["cache_bytes_per_card"],
            sep="\n",
        )
        loaded = logged(server, r"Model loading took ([\d.]+) GiB") * GIB
        peak = logged(server, r"Peak reserved after load_model: (\d+)")
        cache = logged(server, r"Available KV cache memory: ([\d.]+) GiB") * GIB
        print(
            f"{context=} {loaded=} {peak=} {cache=} free at the end={torch.cuda.mem_get_info()[0]}"
        )

    assert reply["usage"]["completion_tokens"] == 8
    if not is_hollow:
        assert torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"]).isfinite().sum() == 8
    assert counted["weight_bytes_per_card"] == pytest.approx(loaded, rel=0.05)
    assert peak < loaded + GIB
    assert counted["cache_bytes_per_card"] <= cache and counted["context"] <= context
