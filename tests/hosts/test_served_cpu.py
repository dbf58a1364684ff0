"""Real vLLM servers on the PyTorch references."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from inference_patches import envs
from inference_patches.suites.round import turn
from tests.oracles import model
from tests.support import agent, layouts, served
from tests.support.checkpoints import small_mistral, unquantized
from tests.support.served import NO_GPU, Server

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
HELLO |= agent.NO_THINKING


@contextlib.contextmanager
def start(command, folder, environment=()):
    with Server([*map(str, command)], NO_GPU | dict(environment), folder / "log") as server:
        yield server.wait_until_ready()


def listening_addresses(server):
    parent = psutil.Process(server.process.pid)
    return {
        connection.laddr.ip
        for process in [parent, *parent.children(recursive=True)]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


@pytest.fixture(scope="module")
def one_rank(checkpoint, tmp_path_factory):
    with start(
        [*served.SERVE, checkpoint, served.COUNT_CACHED, served.ALL_LOGPROBS],
        tmp_path_factory.mktemp("tp1"),
    ) as server:
        yield server


def test_one_rank_agrees_with_transformers(one_rank, oracle):
    (report,) = one_rank.route_reports()
    assert served.PACKED in report and served.FUSED in report and "decoder: 4 fused" in report
    assert served.worst_distance(one_rank, oracle) <= served.TOLERANCE


def test_the_comparison_fails_with_b_and_a_swapped(one_rank, checkpoint):
    swapped = model.load(checkpoint, swap_b_and_a=True)
    assert min(served.distances(swapped, served.complete(one_rank, 40))) > 10 * served.TOLERANCE


def test_chat_streams_what_it_answers_whole(one_rank):
    whole = one_rank.post("/v1/chat/completions", **HELLO)["choices"][0]["message"]["content"]
    events = list(one_rank.stream("/v1/chat/completions", **HELLO))
    assert whole and len(events) > 2
    assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == whole


def test_an_image_request_agrees_with_transformers(one_rank, oracle, checkpoint):
    assert served.image_distance(one_rank, oracle, checkpoint) <= served.TOLERANCE


@pytest.mark.full
def test_flags_alone_serve_two_ranks_on_a_plain_vllm_serve(checkpoint, oracle, tmp_path):
    flags = {
        flag.name: "1"
        for flag in (envs.GDN_QPN8_BA_SPLIT, envs.GDN_RMSNORM_ONEPASS, envs.ANY_DEVICE)
    }
    with start([*served.plain_vllm_serve(), checkpoint, "-tp", "2"], tmp_path, flags) as server:
        assert [served.FUSED in report for report in server.route_reports()] == [True] * 2
        assert served.worst_distance(server, oracle) <= served.TOLERANCE
        assert "Unknown vLLM environment variable" not in server.log()
        assert listening_addresses(server) == {"127.0.0.1"}


@pytest.mark.full
def test_with_no_model_it_serves_the_demo_and_ctrl_c_leaves_nothing(tmp_path):
    command = [*served.SERVE, "--max-num-seqs", "1"]
    with start(command, tmp_path, {"XDG_CACHE_HOME": str(tmp_path)}) as server:
        for said in (
            "words are random",
            "PyTorch references",
            " vllm serve ",
            f"curl {server.url}",
        ):
            assert said in server.log()
        reply = server.post("/v1/chat/completions", model="demo", **HELLO)
        assert reply["usage"]["completion_tokens"] == 8

        family = psutil.Process(server.process.pid).children(recursive=True)
        assert family and listening_addresses(server) == {"127.0.0.1"}
        os.killpg(server.process.pid, signal.SIGINT)
        server.process.wait(60)
        deadline = time.monotonic() + 30
        while (alive := list(filter(is_alive, family))) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not alive


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.full
def test_the_fusions_change_no_bit_of_a_sampled_stream(one_rank, checkpoint, oracle, tmp_path):
    with start(
        [*served.SERVE, checkpoint, served.ALL_LOGPROBS], tmp_path, served.FUSIONS_OFF
    ) as unfused:
        assert unfused.route_reports()[0].count("unfused (its flag is off)") == 3
        assert served.worst_distance(unfused, oracle) <= served.TOLERANCE
        assert len({served.stream_digest(server) for server in (one_rank, unfused)}) == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        (["-tp", "4"], 4),
        (["--max-num-batched-tokens", "48", "--max-num-seqs", "4"], 1),
    ],
    ids=["four ranks", "chunked prefill"],
)
def test_matrix(checkpoint, oracle, tmp_path, arguments, ranks):
    with start([*served.SERVE, checkpoint, *arguments], tmp_path) as server:
        assert [served.FUSED in report for report in server.route_reports()] == [True] * ranks
        assert served.worst_distance(server, oracle) <= served.TOLERANCE


@pytest.mark.full
def test_two_pipeline_stages_agree_with_transformers(checkpoint, oracle, tmp_path):
    with start([*served.SERVE, checkpoint, "-pp=2", "--language-model-only"], tmp_path) as server:
        assert ["decoder: 2 fused" in report for report in server.route_reports()] == [True] * 2
        assert served.worst_distance(server, oracle) <= served.TOLERANCE


@pytest.mark.full
def test_an_fp16_model_gets_the_norm_alone(checkpoint, oracle, tmp_path):
    flags = {"VLLM_SM70_GDN_RMSNORM_ONEPASS": "1", "VLLM_SM70_ANY_DEVICE": "1"}
    folder = unquantized(checkpoint, tmp_path / "model")
    with start([*served.plain_vllm_serve(), folder], tmp_path, flags) as server:
        assert "3 one-pass | GDN projection: 3 unfused (its flag is off)" in server.log()
        assert served.worst_distance(server, oracle) <= served.TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("layout", layouts.PUBLISHED)
def test_each_layout_agrees_with_transformers_on_one_and_two_ranks(checkpoint, tmp_path, layout):
    folder = layouts.write(layout, checkpoint, tmp_path / "model")
    command = [*served.SERVE, str(folder), "--language-model-only", "-tp"]
    with (
        Server([*command, "1"], NO_GPU, tmp_path / "1.log") as one,
        Server([*command, "2"], NO_GPU, tmp_path / "2.log") as two,
    ):
        for ranks, server in enumerate((one, two), start=1):
            reports = server.wait_until_ready().route_reports()
            assert [served.FUSED in report for report in reports] == [True] * ranks
            assert served.worst_distance(server, model.load(folder)) <= served.TOLERANCE


@pytest.mark.full
def test_the_chat_demo_answers_and_agrees_with_transformers(tmp_path):
    command = [*served.SERVE, "--demo", "chat"]
    with start(command, tmp_path, agent.demo_cache(tmp_path)) as server:
        assert "linear: 90 fp8, 1 host (not quantised), 30 nvfp4" in server.route_reports()[0]
        agent.assert_knows_a_capital(server)
        (folder,) = tmp_path.glob("inference-patches/demo-chat-*")
        assert max(served.distances(model.load(folder), served.complete(server, 40))) < 0.1


def test_a_second_turn_reuses_the_cached_prefix(one_rank, oracle):
    agent.assert_reuses_the_prefix(one_rank, oracle)


def test_bench_round_times_a_second_turn_that_the_cache_served(one_rank, monkeypatch):
    monkeypatch.setattr(turn, "_RUNS", 1)
    report = turn.measure(one_rank, history_tokens=1024)
    assert [row["case"] for row in report.rows] == ["first token of 128", "second turn at 1K"]
    assert 0 < int(report.notes[0].split(", ")[1].split()[0]) <= 1024


@pytest.mark.full
def test_a_sliding_window_agrees_with_transformers(tmp_path):
    folder = small_mistral(tmp_path / "model", sliding_window=32)
    with start([*served.SERVE, folder, "--max-num-batched-tokens=64"], tmp_path) as server:
        assert "attention: 2 Volta" in server.route_reports()[0]
        assert served.worst_distance(server, model.load(folder)) <= served.TOLERANCE


def test_the_openai_client_gets_reasoning_tool_calls_and_json(one_rank):
    agent.assert_serves_an_agent(one_rank)


@pytest.mark.full
def test_an_e4m3_cache_agrees_with_transformers(checkpoint, tmp_path):
    command = [*served.SERVE, checkpoint, "--kv-cache-dtype=fp8_e4m3", served.COUNT_CACHED]
    rounding = model.load(checkpoint, e4m3_cache=True)
    with start(command, tmp_path) as server:
        assert "Volta with an E4M3 cache" in server.route_reports()[0]
        assert served.worst_distance(server, rounding) <= served.TOLERANCE
        agent.assert_reuses_the_prefix(server, rounding)
