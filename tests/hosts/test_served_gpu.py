"""Real vLLM servers on the kernels, in full CUDA graphs, taking a V100's code paths.

Starts take minutes and little of the GPU, so all the servers start side by side.
"""

import contextlib
import functools
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from inference_patches.synthetic import writer
from inference_patches.synthetic.demo import demo_checkpoint
from tests.oracles import model as oracles
from tests.support import agent, clients, layouts, mixtures, near_ties, served, soak
from tests.support.checkpoints import small_mistral, with_an_overflow, with_draft_layer
from tests.support.served import DRAFTS, E4M3, MTP, Server

pytestmark = [pytest.mark.gpu, pytest.mark.full]

SMALL = [*served.SMALL, served.COUNT_CACHED, served.ALL_LOGPROBS, served.PROBE]
TEXT = [*SMALL, "--language-model-only"]
# No power of two, and no multiple of 8, which vLLM's own sizes of graph would cover.
BUSY = [*TEXT, f"--max-num-seqs={soak.CLIENTS + 4}", "--kv-cache-memory-bytes=1500000000"]
INVARIANT = {"VLLM_SM70_BATCH_INVARIANT": "1"}
PAIRS = {"STANDIN_PAIRS": "1"}
EXPANDABLE = "expandable_segments:True"
# Ranks, arguments and environment.
CASES = {
    "tp1": (1, SMALL, {}),
    "tp1-unfused": (1, SMALL, served.FUSIONS_OFF),
    "tp4": (4, TEXT, {"PYTORCH_ALLOC_CONF": EXPANDABLE}),
    "tp4-unfused": (4, TEXT, served.FUSIONS_OFF | {"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE}),
    "pairs": (4, TEXT, PAIRS),
    "pairs-unfused": (4, TEXT, PAIRS | served.FUSIONS_OFF),
    "busy": (1, BUSY, {}),
    "busy-drafting": (1, BUSY, {}),  # with a draft layer, and so `serve`'s own speculation
    "own-build": (1, [*TEXT, *MTP], {"STANDIN_OWN_BUILD": "1"}),
    "speculation": (1, [*TEXT, *MTP], {}),
    "invariant": (1, [*BUSY, "--no-enable-prefix-caching", "--speculation=off"], INVARIANT),
    "invariant-speculation": (1, [*TEXT, *MTP], INVARIANT),
    # With no cache size given, vLLM profiles its graphs on a cache of two blocks.
    "one-sequence": (
        1,
        ["--max-num-seqs=1", "--gpu-memory-utilization=0.5", "--num-gpu-blocks-override=256"],
        {},
    ),
    "tp1-e4m3": (1, [*TEXT, E4M3], {}),
    "tp4-e4m3": (4, [*TEXT, E4M3], {}),
    "sliding-window": (1, SMALL, {}),
    "odd-heads": (1, SMALL, {}),
    "experts": (1, TEXT, {}),
    "experts-tp2": (2, TEXT, {}),
    "experts-tp2-unfused": (2, TEXT, served.FUSIONS_OFF),
    "clients": (1, TEXT, clients.ENVIRONMENT),
    "clients-speculation": (2, [*TEXT, *MTP], clients.ENVIRONMENT),
    "plain-decoder": (1, SMALL, {}),
    "chat": (1, SMALL, {}),
}
LAYOUTS = {layout.replace(" ", "-"): layout for layout in layouts.PUBLISHED}
CASES |= dict.fromkeys(LAYOUTS, (1, TEXT, {}))
CASES["fp8-official"] = (2, TEXT, {})


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


def start(name, model, caches, log):
    ranks, arguments, flags = CASES[name]
    environment = flags | served.as_v100s(ranks, caches)
    command = [*served.SERVE, str(model), f"-tp={ranks}", *arguments]
    if ranks > 1:
        command.append("--distributed-executor-backend=mp")
    return Server(command, environment, log)


@functools.cache
def model_for(name, checkpoint, scratch):
    folder = scratch / f"{name}-model"
    if name in LAYOUTS:
        return layouts.write(LAYOUTS[name], checkpoint, folder)
    if name == "sliding-window":
        return small_mistral(folder, sliding_window=32)
    if name == "odd-heads":
        return small_mistral(folder, head_dim=96)
    if name == "plain-decoder":
        return small_mistral(folder)
    if name.startswith("experts"):
        writer.write_checkpoint(scratch / f"{name}-loud", mixtures.QWEN)
        return near_ties.with_quiet_routers(scratch / f"{name}-loud", folder)
    if name.startswith("clients"):
        return with_draft_layer(with_an_overflow(checkpoint, scratch / f"{name}-overflow"), folder)
    if name == "chat":
        return demo_checkpoint("chat")
    if name in ("speculation", "own-build", "busy-drafting") or name.startswith("invariant"):
        return with_draft_layer(checkpoint, folder)
    return checkpoint


@pytest.fixture(scope="module")
def servers(request, checkpoint, scratch):
    selected = {
        name
        for item in request.session.items
        if item.module is request.module
        for name in item.callspec.params["names"]
    }
    with contextlib.ExitStack() as running:
        yield {
            name: running.enter_context(
                start(
                    name,
                    model_for(name, checkpoint, scratch),
                    scratch / name,
                    scratch / f"{name}.log",
                )
            )
            for name in sorted(selected)
        }


@pytest.fixture
def ready(servers, names):
    return [servers[name].wait_until_ready() for name in names]


def on(*groups):
    return pytest.mark.parametrize("names", [group.split() for group in groups], ids=groups)


@on("tp1", "one-sequence", "tp4", "pairs")
def test_fused_route_agrees_with_transformers(names, ready, oracle):
    (server,), ranks = ready, CASES[names[0]][0]
    reports = server.route_reports()
    print(*reports, sep="\n")
    assert len(reports) == ranks
    assert all(served.PACKED in r and served.FUSED in r and "V100" in r for r in reports)
    assert re.search(served.FULL_GRAPHS, server.log())
    assert all(
        "1 Volta with an FP16 cache" in r and "GDN recurrence: 3 Volta" in r for r in reports
    )
    assert all("decoder: 4 fused" in r for r in reports)
    assert all(("peer memory, with the norm" in r) == (ranks > 1) for r in reports)
    assert ("host memory joins ranks 0-2" in server.log()) == (names == ["pairs"])
    assert "warmup (T=" not in server.log()
    assert served.worst_distance(server, oracle) <= served.TOLERANCE


@on("tp1")
def test_an_image_request_agrees_with_transformers(ready, oracle, checkpoint):
    assert served.image_distance(ready[0], oracle, checkpoint) <= served.TOLERANCE


@on("speculation", "own-build")
def test_speculation_keeps_the_fusions(ready, checkpoint, scratch):
    draft, target = sorted(ready[0].route_reports(), key=len)
    assert "decoder: 1 fused" in draft and "1 Volta with an FP16 cache" in draft
    assert "decoder: 4 fused" in target and served.FUSED in target
    model = oracles.load(model_for("speculation", checkpoint, scratch))
    assert served.worst_distance(ready[0], model) <= served.TOLERANCE


@on("busy-drafting", "tp1")
def test_short_prefills_replay_graphs(names, ready, checkpoint, scratch):
    (server,), model = ready, oracles.load(model_for(names[0], checkpoint, scratch))
    (sizes,) = served.probe(server, "prefill_graphs")
    assert [sizes[tokens] for tokens in (2, 32, 33, 160, 161)] == [32, 32, 48, 160, 0]
    # The longest first, so that a shorter one's padding holds what that left.
    for length in (161, 130, 97, 50, 33, 20, 2):
        assert max(served.distances(model, served.complete(server, length))) <= served.TOLERANCE
    agent.assert_reuses_the_prefix(server, model)


@on("busy-drafting")
def test_prompts_that_take_turns_with_a_stream_spoil_neither(names, ready, checkpoint, scratch):
    (server,), model = ready, oracles.load(model_for(names[0], checkpoint, scratch))

    def answer(length, new_tokens):
        prompt = random.Random(-length).choices(range(900), k=length)
        request = {"prompt": prompt, "temperature": 0, "logprobs": 0}
        events = server.timed_completion(new_tokens, **request)
        return prompt, *served.sampled([choice for _, choice in events])

    with ThreadPoolExecutor() as pool:
        stream = pool.submit(answer, 5, 1500)
        answers = [answer(length, 12) for length in (9, 1300, 100, 700, 161)]
        assert not stream.done()
        assert soak.worst_distance([*answers, stream.result()], model) <= served.TOLERANCE


@on("invariant invariant-speculation")
def test_in_the_invariant_mode_neither_drafts_nor_company_change_a_bit(ready):
    plain, speculating = ready
    seeds = range(soak.CLIENTS)
    alone = [served.greedy(plain, seed) for seed in seeds]
    assert [served.greedy(speculating, seed) for seed in seeds] == alone
    steps = served.steps_by_accepted_drafts(speculating)
    print("steps by accepted drafts:", steps)
    assert len(steps) == DRAFTS + 1 and all(steps)
    with ThreadPoolExecutor(len(seeds)) as pool:
        for server in ready:
            assert list(pool.map(served.greedy, [server] * len(seeds), seeds)) == alone


@on("busy", "speculation", "busy-drafting")
def test_every_size_of_batch_has_a_full_graph(ready):
    (kinds,) = served.probe(ready[0], "graphs")
    assert set(kinds) == {"FULL"}


@on("busy", "busy-drafting")
def test_2000_requests_with_a_tenth_cancelled(names, ready, checkpoint, scratch):
    (server,), answers, sizes = ready, [], []
    oracle = oracles.load(model_for(names[0], checkpoint, scratch))
    soak.take_the_largest_step(server)
    for first in range(0, 2000, 500):
        answers += soak.run(server, range(first, first + 500))
        sizes.append(soak.memory(server))
    print(*sizes, sep="\n")
    worst = soak.worst_distance(answers, oracle)
    print(f"largest error in {len(answers)} answers: {worst:.4f}")
    assert worst <= served.TOLERANCE
    assert server.metric("num_requests_running") == [0]
    assert server.metric("kv_cache_usage_perc") == [0]
    # The first round warms the allocators, which still move by a few MiB afterwards.
    assert all(sizes[-1][kind] - sizes[0][kind] <= 16 << 20 for kind in sizes[0])


@on("tp1 tp1-unfused", "tp4 tp4-unfused", "pairs pairs-unfused", "experts-tp2 experts-tp2-unfused")
def test_the_fusions_change_no_bit_of_a_sampled_stream(ready):
    assert ready[1].route_reports()[0].count("unfused (its flag is off)") == 3
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(served.stream_digest, ready))
    print(*digests, sep="\n")
    assert len(set(digests)) == 1


@on(*LAYOUTS)
def test_each_layout_agrees_with_transformers(names, ready, checkpoint, scratch):
    assert all(served.FUSED in report for report in ready[0].route_reports())
    model = oracles.load(model_for(names[0], checkpoint, scratch))
    assert served.worst_distance(ready[0], model) <= served.TOLERANCE


@on("experts", "experts-tp2")
def test_a_mixture_of_experts_agrees_with_transformers(names, ready, checkpoint, scratch):
    (server,), ranks = ready, CASES[names[0]][0]
    reports = server.route_reports()
    assert ["experts: 4 nvfp4" in r and "decoder: 4 fused" in r for r in reports] == [True] * ranks
    assert re.search(served.FULL_GRAPHS, server.log())
    model = oracles.load(model_for(names[0], checkpoint, scratch))
    assert near_ties.worst_distance(server, model) <= near_ties.LIMIT


@on("chat")
def test_the_chat_demo_answers(ready):
    agent.assert_knows_a_capital(ready[0])


@on("tp1")
def test_the_openai_client_gets_reasoning_tool_calls_and_json(ready):
    agent.assert_serves_an_agent(ready[0])


@on("clients")
@pytest.mark.parametrize("check", clients.CHECKS)
def test_stock_clients(ready, check):
    check(clients.Clients(ready[0]))


@on("clients")
def test_an_overflow_spoils_no_cached_prefix(ready):
    clients.assert_an_overflow_spoils_no_cached_prefix(clients.Clients(ready[0]), 2600)


@on("clients-speculation")
def test_an_overflow_among_drafts_is_an_error_and_the_server_goes_on(ready):
    connected = clients.Clients(ready[0])
    clients.an_overflow_is_an_error_with_cause_and_cure_in_each_api(connected)
    clients.each_api_completes_a_tool_round_trip_with_the_same_prompt(connected)


@on("tp1", "tp4")
def test_a_second_turn_reuses_the_cached_prefix(ready, oracle):
    agent.assert_reuses_the_prefix(ready[0], oracle)


@on("tp1-e4m3", "tp4-e4m3")
def test_an_e4m3_cache_agrees_with_transformers(ready, checkpoint):
    (server,), rounding = ready, oracles.load(checkpoint, e4m3_cache=True)
    assert all("Volta with an E4M3 cache" in report for report in server.route_reports())
    assert re.search(served.FULL_GRAPHS, server.log())
    assert served.worst_distance(server, rounding) <= served.TOLERANCE
    agent.assert_reuses_the_prefix(server, rounding)


@on("plain-decoder", "sliding-window")
def test_a_model_of_another_family_gets_our_attention(names, ready, checkpoint, scratch):
    assert "attention: 2 Volta" in ready[0].route_reports()[0]
    model = oracles.load(model_for(names[0], checkpoint, scratch))
    assert served.worst_distance(ready[0], model) <= served.TOLERANCE


@on("odd-heads")
def test_a_layer_that_our_attention_cannot_take_keeps_tritons(ready, checkpoint, scratch):
    assert "attention: 2 host (heads are 96 wide" in ready[0].route_reports()[0]
    model = oracles.load(model_for("odd-heads", checkpoint, scratch))
    assert served.worst_distance(ready[0], model) <= served.TOLERANCE
