"""Flash-Next on stock vLLM 0.35.0, in an environment that has that release and a GPU it runs on."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from inference_patches import old_torch
from inference_patches.errors import SetupError
from tests.oracles.model import log_probabilities
from tests.support import flash_next, served
from tests.support.served import Server

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.full,
    pytest.mark.skipif(old_torch.is_installed(), reason="needs vLLM's own torch"),
]

TESTS = Path(__file__).parents[1]
ARGUMENTS = [
    *("--language-model-only", "--max-model-len=4096", "--max-num-batched-tokens=512"),
    *("--max-num-seqs=4", "--kv-cache-memory-bytes=1000000000", "--gpu-memory-utilization=0.05"),
    *("--moe-backend=triton", "--worker-extension-cls=tests.support.flash_next.LoseRankOne"),
]
CASES = {"stock": (1, "0"), "fused": (1, "1"), "sharded": (2, "1")}  # ranks, and the flag


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("flash")


@pytest.fixture(scope="module")
def model(folder):
    return flash_next.write(folder)


@pytest.fixture(scope="module")
def servers(model, folder, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")

    def start(name):
        ranks, flag = CASES[name]
        paths = [TESTS / "standin", TESTS.parent, os.environ.get("PYTHONPATH", "")]
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            **{"STANDIN_AMPERE": "1", "STANDIN_RANKS": str(ranks), "OMP_NUM_THREADS": "1"},
            **{"VLLM_SM70_HC_FUSED": flag, "VLLM_SM70_ANY_DEVICE": "1"},
            **{"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_SERVER_DEV_MODE": "1"},
        }
        several = [f"-tp={ranks}", "--distributed-executor-backend=mp"] * (ranks > 1)
        command = [*served.plain_vllm_serve(), str(folder), *ARGUMENTS, *several]
        return Server(command, environment, logs / f"{name}.log")

    with contextlib.ExitStack() as running:
        yield {name: running.enter_context(start(name)) for name in CASES}


def decode_errors(server, model):
    """Short prompts take the route in prefill too. The last three decode as a padded batch."""
    completions = [served.complete(server, length) for length in (2, 3, 5, 8, 9, 40)]
    with ThreadPoolExecutor() as pool:
        completions += pool.map(lambda length: served.complete(server, length), (4, 6, 17))
    return torch.cat(
        [
            served.errors(tops[-11:], log_probabilities(model, tokens[:-1])[-11:])
            for tokens, tops in completions
        ]
    )


@pytest.fixture(scope="module")
def stock_errors(servers, model):
    assert not servers["stock"].wait_until_ready().route_reports()
    return decode_errors(servers["stock"], model)


@pytest.mark.parametrize(
    ("name", "route"), [("fused", "9 fused |"), ("sharded", "9 fused, sharded over 2 ranks")]
)
def test_in_full_graphs_the_route_is_as_close_to_transformers_as_stock(
    servers, model, stock_errors, name, route
):
    server = servers[name].wait_until_ready()
    reports = server.route_reports()
    assert len(reports) == CASES[name][0] and all(
        f"hyper-connection: {route}" in r for r in reports
    )
    assert re.search(served.FULL_GRAPHS, server.log())

    errors = decode_errors(server, model)
    ours, stock = (values.square().mean().sqrt().item() for values in (errors, stock_errors))
    print(*reports, f"RMS error of decode: {ours:.4f}, stock {stock:.4f}", sep="\n")
    assert ours <= 1.2 * stock < 0.2
    # Its prefill is the host's, so other bits show that the decode graph holds other kernels.
    assert served.complete(server, 40) != served.complete(servers["stock"], 40)


def test_a_lost_rank_is_named_and_no_token_leaves(servers):
    server = servers["sharded"].wait_until_ready()
    server.post("/collective_rpc", method="lose_rank_one")
    with pytest.raises(SetupError, match="answered 500"):
        server.post("/v1/completions", prompt=[1, 2], max_tokens=1)
    assert "Rank 1 of 2 did not arrive" in server.log()
