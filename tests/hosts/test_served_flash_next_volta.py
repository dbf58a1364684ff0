"""NVFP4 Flash-Next in FP16 and full graphs, taking a V100's code paths."""

import contextlib
import random
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from inference_patches.synthetic import writer
from tests.oracles import model as oracles
from tests.support import mixtures, served
from tests.support.served import Server

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.full,
]

ARGUMENTS = [
    *("--max-num-seqs=4", "--gpu-memory-utilization=0.02"),
    *("--kv-cache-memory-bytes=400000000", served.ALL_LOGPROBS, served.COUNT_CACHED),
]
TEXT, CHUNKED = "--language-model-only", "--max-num-batched-tokens=2048"
ON_FOUR = [TEXT, "--distributed-executor-backend=mp"]
ROOMY = ["--max-num-batched-tokens=8192", "--kv-cache-memory-bytes=1500000000"]
ON_DISK = '--engram-config={"disk_offload": true}'
# Shape, ranks, arguments and environment.
CASES = {
    "tp1": (mixtures.REAL_SIZED, 1, [CHUNKED], {}),
    "tp1-unfused": (mixtures.REAL_SIZED, 1, [CHUNKED], served.FUSIONS_OFF),
    "tp4": (mixtures.REAL_SIZED, 4, ON_FOUR, {}),
    "tp4-unfused": (mixtures.REAL_SIZED, 4, ON_FOUR, served.FUSIONS_OFF),
    "long": (mixtures.LONG, 1, [TEXT, *ROOMY, served.E4M3], {}),
    "drafts": (mixtures.TINY, 1, [TEXT, "--speculation=mtp"], {}),
    "disk": (mixtures.TINY, 1, [TEXT, ON_DISK], {}),
}


def on(*groups):
    return pytest.mark.parametrize("names", [group.split() for group in groups], ids=groups)


@pytest.fixture(scope="module")
def selected(request):
    own = (item for item in request.session.items if item.module is request.module)
    return sorted({name for item in own for name in item.callspec.params["names"]})


@pytest.fixture(scope="module")
def folders(selected, tmp_path_factory):
    folders = {CASES[name][0]: tmp_path_factory.mktemp("model") for name in selected}
    for shape, folder in folders.items():
        writer.write_checkpoint(folder, shape, device="cuda")
    if tiny := folders.get(mixtures.TINY):
        folders[mixtures.TINY] = mixtures.as_published(tiny, tmp_path_factory.mktemp("model"))
    return folders


@pytest.fixture(scope="module")
def servers(selected, folders, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("servers")

    def start(name):
        shape, ranks, arguments, flags = CASES[name]
        command = [*served.SERVE, str(folders[shape]), f"-tp={ranks}", *ARGUMENTS, *arguments]
        return Server(
            command, flags | served.as_v100s(ranks, scratch / name), scratch / f"{name}.log"
        )

    with contextlib.ExitStack() as running:
        yield {name: running.enter_context(start(name)) for name in selected}


@pytest.fixture(scope="module")
def oracle(servers, folders):
    """Loads while the servers start."""
    return oracles.load(folders[mixtures.REAL_SIZED])


def compiled_libraries(server):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    mapped = {area.path for process in processes for area in process.memory_maps()}
    return [path for path in mapped if re.search(r"/vllm/.*_C\w*\.abi3\.so", path)]


def assert_agrees(server, oracle, lengths):
    completions = [served.complete(server, length) for length in lengths]
    with ThreadPoolExecutor() as pool:
        completions += pool.map(lambda length: served.complete(server, length), (5, 17, 90))
    errors = torch.cat(
        [served.errors(tops, oracles.log_probabilities(oracle, t[:-1])) for t, tops in completions]
    )
    rms, worst = errors.square().mean().sqrt(), errors.abs().max()
    print(f"log-probability errors: RMS {rms:.4f}, largest {worst:.4f}")
    # Rounding may swap an expert or a span that only just makes it, which moves a few tokens more.
    assert rms <= served.TOLERANCE / 5 and errors.abs().quantile(0.999) <= served.TOLERANCE


@on("tp1", "tp4")
def test_it_agrees_with_transformers(names, servers, oracle):
    server, ranks = servers[names[0]].wait_until_ready(), CASES[names[0]][1]
    reports = server.route_reports()
    print(*reports, sep="\n")
    hyper_connections = "9 fused, sharded over 4 ranks" if ranks > 1 else "9 fused |"
    routes = [f"hyper-connection: {hyper_connections}", "experts: 4 nvfp4", "V100"]
    routes += ["sparse attention: 1 Volta", served.FUSED] + [
        "sum: 4 peer memory",
        "4 peer memory, with the hyper-connection",
    ] * (ranks > 1)
    assert len(reports) == ranks and all(route in r for r in reports for route in routes)
    assert re.search(served.FULL_GRAPHS, server.log()) and not compiled_libraries(server)

    assert_agrees(server, oracle, (3, 2300))


@on("tp1")
def test_an_image_request_agrees_with_transformers(names, servers, oracle, folders):
    server = servers[names[0]].wait_until_ready()
    assert served.image_distance(server, oracle, folders[mixtures.REAL_SIZED]) <= served.TOLERANCE


@on("drafts", "disk")
def test_drafts_and_a_table_on_disk_leave_the_answers_right(names, servers, folders):
    server = servers[names[0]].wait_until_ready()
    assert_agrees(server, oracles.load(folders[mixtures.TINY]), (3, 20, 28, 30, 41, 200))
    if names == ["drafts"]:
        print("steps by accepted drafts:", steps := served.steps_by_accepted_drafts(server))
        assert steps[0] and sum(steps[1:])


@on("tp1 tp1-unfused", "tp4 tp4-unfused")
def test_the_fusions_change_no_bit_of_a_sampled_stream(names, servers):
    ready = [servers[name].wait_until_ready() for name in names]
    assert "GDN projection: 3 unfused" in ready[1].route_reports()[0]
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(served.stream_digest, ready))) == 1


@on("long")
def test_262144_tokens_give_the_same_answer_from_a_cached_prefix(names, servers):
    server = servers[names[0]].wait_until_ready()
    request = {"prompt": random.Random(0).choices(range(900), k=262144), "max_tokens": 4}
    request |= {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    cold, warm = (server.post("/v1/completions", **request) for _ in range(2))
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > 250_000
    (tokens, first), (same_tokens, second) = (served.sampled(r["choices"]) for r in (cold, warm))
    assert len(tokens) == 4 and tokens == same_tokens
    assert first == pytest.approx(second, abs=served.TOLERANCE) and min(first) > -6
