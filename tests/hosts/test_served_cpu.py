"""Real vLLM servers on the PyTorch references."""

import contextlib
import json
import os
import signal
import time

import psutil
import pytest
import requests

from inference_patches import cli, envs
from inference_patches.errors import SetupError
from inference_patches.suites.round import turn
from tests.oracles import model
from tests.support import agent, layouts, served
from tests.support.checkpoints import small_mistral, with_draft_layer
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
def drafting(checkpoint, tmp_path_factory):
    return with_draft_layer(checkpoint, tmp_path_factory.mktemp("draft") / "model")


@pytest.fixture(scope="module")
def its_oracle(drafting):
    return model.load(drafting)


@pytest.fixture(scope="module")
def one_rank(drafting):
    """The default set-up: with MTP and the prefix cache."""
    command = [*served.SERVE, drafting, served.COUNT_CACHED]
    with start(command, drafting.parent, served.SPAWNED) as server:
        yield server


def test_one_rank_agrees_with_transformers(one_rank, its_oracle):
    draft, report = sorted(one_rank.route_reports(), key=len)
    assert "decoder: 1 fused" in draft
    assert served.PACKED in report and served.FUSED in report and "decoder: 4 fused" in report
    assert served.worst_distance(one_rank, its_oracle) <= served.TOLERANCE
    assert sum(served.steps_by_accepted_drafts(one_rank)[1:]) > 0


@pytest.mark.parametrize(
    "setting", [{"stop_token_ids": [10**8], "min_tokens": 1}, {"repetition_penalty": 1e-40}]
)
def test_a_setting_out_of_range_is_refused_and_the_server_goes_on(one_rank, setting):
    with pytest.raises(SetupError, match="answered 400"):
        one_rank.post("/v1/chat/completions", **HELLO, **setting)
    assert one_rank.post("/v1/chat/completions", **HELLO)["usage"]["completion_tokens"] == 8


def test_another_sites_page_may_not_call_it(one_rank):
    asking = {"Origin": "https://site.example", "Access-Control-Request-Method": "POST"}
    with requests.Session() as session:
        session.trust_env = False
        reply = session.options(f"{one_rank.url}/v1/chat/completions", headers=asking)
    assert "access-control-allow-origin" not in reply.headers


def test_codex_may_send_earlier_output_back_with_fewer_fields(one_rank):
    said = [{"type": "output_text", "text": "I will look."}]
    history = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "message", "role": "assistant", "content": said},
        {"type": "function_call", "call_id": "1", "name": "shell", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Done."},
    ]
    reply = one_rank.post("/v1/responses", input=history, max_output_tokens=2, store=False)
    assert reply["usage"]["output_tokens"] == 2


def test_status_shows_what_a_round_yields(one_rank, capsys):
    one_rank.post("/v1/chat/completions", **HELLO)
    assert cli.main(["status", one_rank.url, "--json"]) == 0
    status, drafted = json.loads(capsys.readouterr().out), one_rank.drafted()
    assert status["tokens_per_round"] == round(1 + drafted.accepted / drafted.rounds, 2)
    assert status["speculation"].startswith("MTP") and status["request_tokens_per_s"] > 0


def test_chat_streams_what_it_answers_whole(one_rank):
    whole = one_rank.post("/v1/chat/completions", **HELLO)["choices"][0]["message"]["content"]
    events = list(one_rank.stream("/v1/chat/completions", **HELLO))
    assert whole and len(events) > 2
    assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == whole


def test_an_image_request_agrees_with_transformers(one_rank, its_oracle, drafting):
    assert served.image_distance(one_rank, its_oracle, drafting) <= served.TOLERANCE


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
    with start(command, tmp_path, served.SPAWNED | {"XDG_CACHE_HOME": str(tmp_path)}) as server:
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
def test_the_fusions_change_no_bit_of_a_sampled_stream(checkpoint, oracle, tmp_path):
    command = [*served.SERVE, checkpoint, served.ALL_LOGPROBS]
    with start(command, tmp_path) as fused:
        digest = served.stream_digest(fused)
    with start(command, tmp_path, served.FUSIONS_OFF) as unfused:
        assert unfused.route_reports()[0].count("unfused (its flag is off)") == 3
        assert served.worst_distance(unfused, oracle) <= served.TOLERANCE
        assert served.stream_digest(unfused) == digest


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
@pytest.mark.parametrize(
    "layout",
    [
        "compressed-tensors all NVFP4",
        "compressed-tensors block FP8",
        "modelopt mixed",
        "fp8 official",
    ],
)
def test_each_makers_layout_agrees_with_transformers_on_two_ranks(checkpoint, tmp_path, layout):
    """`test_layouts.py` holds every layout's shards to the oracle, in-process."""
    folder = layouts.write(layout, checkpoint, tmp_path / "model")
    with start([*served.SERVE, folder, "--language-model-only", "-tp=2"], tmp_path) as server:
        assert [served.FUSED in report for report in server.route_reports()] == [True] * 2
        assert served.worst_distance(server, model.load(folder)) <= served.TOLERANCE


@pytest.mark.full
def test_the_chat_demo_answers_and_agrees_with_transformers(tmp_path):
    command = [*served.SERVE, "--demo", "chat"]
    with start(command, tmp_path, agent.demo_cache(tmp_path)) as server:
        assert "linear: 90 fp8, 1 host (not quantised), 30 nvfp4" in server.route_reports()[0]
        agent.assert_knows_a_capital(server)
        (folder,) = tmp_path.glob("inference-patches/demo-chat-*")
        assert max(served.distances(model.load(folder), served.complete(server, 40))) < 0.1


def test_a_second_turn_reuses_the_cached_prefix(one_rank, its_oracle):
    agent.assert_reuses_the_prefix(one_rank, its_oracle)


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
