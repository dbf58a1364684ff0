"""Speculation with the prefix cache on: with no GPU, and on the kernels."""

import functools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.oracles import model as oracles
from tests.support import agent, clients, drafting, served, soak
from tests.support.checkpoints import with_an_overflow, with_draft_layer
from tests.support.drafting import CYCLE, continued
from tests.support.served import Server

pytestmark = pytest.mark.full
INVARIANT = {"VLLM_SM70_BATCH_INVARIANT": "1"}
ARGUMENTS = [*served.SMALL, served.COUNT_CACHED, served.PROBE, "--max-model-len=1024"]
ARGUMENTS += ["--language-model-only", "--distributed-executor-backend=mp"]
FEW_BLOCKS = {"mtp:15": 15, "mtp": 15, "dflash2": 22, "suffix": 19}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1, "top_k": 20, "top_p": 0.95},
    {"temperature": 0.7, "frequency_penalty": 0.3, "repetition_penalty": 1.01},
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def start(request, tmp_path_factory):
    def start(folder, *arguments, ranks=1, flags=()):
        scratch = tmp_path_factory.mktemp("server")
        command = [*served.SERVE, str(folder), *ARGUMENTS, f"-tp={ranks}", *arguments]
        if request.param == "gpu":
            environment = served.as_v100s(ranks, scratch / "caches")
        else:
            environment = served.NO_GPU | served.PROBED
        return Server(command, environment | dict(flags), scratch / "log")

    start.is_on_a_gpu = request.param == "gpu"
    return start


@pytest.fixture(scope="module")
def cycling(checkpoint, tmp_path_factory):
    return drafting.with_a_cycle(checkpoint, tmp_path_factory.mktemp("cycle") / "model")


@pytest.fixture(scope="module", params=["one rank", "several"])
def ranks(request, start):
    return 1 if request.param == "one rank" else 4 if start.is_on_a_gpu else 2


@pytest.fixture(scope="module")
def plain(start, cycling, ranks):
    arguments = "--speculation=off", "--no-enable-prefix-caching"
    with start(cycling, *arguments, ranks=ranks, flags=INVARIANT) as server:
        yield server


def block_tokens(server):
    """Where a cached prefix can end. A drafter's blocks may be longer than its target's."""
    return int(re.search(r"kv lcm block sizes (\d+)", server.log())[1])


def answer(server, prompt, new_tokens, **request):
    steps, logprobs = continued(server, prompt, new_tokens, **request)
    return [token for step in steps for token in step], logprobs


def hits(server):
    return sum(server.metric("prefix_cache_hits_total"))


def accepting(server):
    return torch.tensor(served.steps_by_accepted_drafts(server))


def equals_plain(server, plain, prompt, new_tokens, misses=(), **request):
    """A drafter that follows scripts guesses all but the tokens at `misses`."""
    tokens, logprobs = answer(plain, prompt, new_tokens, **request)
    guesses = [token ^ (at in misses) for at, token in enumerate(tokens)]
    ours = answer(server, prompt, new_tokens, vllm_xargs={"guesses": guesses}, **request)
    return tokens if ours == (tokens, logprobs) else None


def cross_a_blocks_end(server, plain, seed, accepted):
    """Two turns. The first's drafts go over the end of a block, and the second starts from it."""
    block, request = block_tokens(server), SAMPLINGS[seed % len(SAMPLINGS)] | {"seed": seed}
    first = drafting.prompt(seed, block - 1 - random.Random(seed).randint(0, accepted))
    if not (tokens := equals_plain(server, plain, first, accepted + 5, [accepted + 1], **request)):
        return False
    earlier, second = hits(server), (first + tokens)[: block + 1] + drafting.prompt(-seed, 3)
    is_equal = equals_plain(server, plain, second, 2, **request)
    assert hits(server) > earlier
    return bool(is_equal)


def as_json(server):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 6, "maxItems": 9}
    request = {"prompt": '["a", "b", "a"]', "max_tokens": 80, "temperature": 1, "seed": 3}
    reply = server.post("/v1/completions", structured_outputs={"json": schema}, **request)
    return reply["choices"][0]["text"]


def speculating(start, cycling, ranks, method, scratch):
    choice = drafting.SUFFIX if method == "suffix" else [f"--speculation={method}"]
    if method == "dflash2":
        choice[0] += f":{drafting.drafter_of_the_cycle(cycling, scratch / 'drafter')}"
        # By default vLLM keeps a drafter's window only where a prompt ended, not an answer.
        choice.append("--prefix-cache-retention-interval=None")
    # Room to admit one more long request than can grow, which forces a preemption.
    few = f"--num-gpu-blocks-override={FEW_BLOCKS[method]}"
    return start(cycling, *choice, few, ranks=ranks, flags=INVARIANT)


class TestInTheInvariantModeItEqualsPlainDecoding:
    """In this order, since a server that follows scripts, or was damaged, stays so."""

    @pytest.fixture(scope="class", params=FEW_BLOCKS)
    @staticmethod
    def method(request):
        return request.param

    @pytest.fixture(scope="class")
    @staticmethod
    def server(start, cycling, plain, ranks, method, tmp_path_factory):
        if ranks > 1 and method != "mtp" and not start.is_on_a_gpu:
            pytest.skip("several ranks are slow on a CPU, so only the default runs there")
        scratch = tmp_path_factory.mktemp("drafter")
        with speculating(start, cycling, ranks, method, scratch) as server:
            plain.wait_until_ready()
            yield server.wait_until_ready()

    def test_with_a_json_schema(self, server, plain):
        assert as_json(server) == as_json(plain) != ""

    def test_in_two_conversations_in_turn(self, server, plain):
        histories = {name: drafting.prompt(name, block_tokens(server) + 9) for name in "AB"}
        for name, request in zip("ABA", SAMPLINGS, strict=True):
            earlier = hits(server)
            tokens = equals_plain(server, plain, histories[name], 24, seed=1, **request)
            assert tokens
            histories[name] += tokens + drafting.prompt(len(tokens), 5)
        assert hits(server) > earlier

    def test_through_a_preemption(self, server, plain):
        prompts = [drafting.prompt(f"long {n}", block_tokens(server) - 20) for n in range(4)]
        sample = functools.partial(answer, new_tokens=50, temperature=1, seed=5)
        with ThreadPoolExecutor() as pool:
            ours, plains = (pool.map(sample, [s] * 4, prompts) for s in (server, plain))
            assert list(ours) == list(plains)
        assert sum(server.metric("num_preemptions_total")) > 0

    def test_for_each_count_of_accepted_drafts_across_a_blocks_end(self, server, plain, method):
        server.send("/collective_rpc", method="follow_scripts")
        counts, earlier = range(16 if method == "mtp:15" else 4), accepting(server)
        assert all(cross_a_blocks_end(server, plain, 1 + count, count) for count in counts)
        assert method == "suffix" or all((accepting(server) - earlier)[list(counts)] > 0)

    def test_where_a_lookup_repeats_the_text(self, server, plain, method):
        prompt, earlier = drafting.prompt(0, block_tokens(server) - 50), accepting(server)
        assert equals_plain(server, plain, prompt, 90, logit_bias={CYCLE[0]: 50})
        assert method == "suffix" or accepting(server)[15] > earlier[15]

    def test_where_a_narrower_step_falls_back_behind_a_blocks_end(self, server, plain):
        for before in (36, 41):
            prompt = drafting.prompt(before, block_tokens(server) - before)
            assert equals_plain(server, plain, prompt, 48, range(24, 48), temperature=1, seed=2)

    def test_but_not_with_a_stale_state(self, server, plain, method):
        if method == "suffix":
            pytest.skip("it follows no script")
        served.probe(server, "leave_cached_states_stale")
        assert not all(cross_a_blocks_end(server, plain, seed, 3) for seed in range(50, 54))
        assert equals_plain(server, plain, drafting.prompt(0, 9), 24)
        served.probe(server, "never_replay")
        assert not equals_plain(server, plain, drafting.prompt(0, 9), 24)


def test_shared_noise_has_more_sampled_drafts_accepted_than_any_argmax_could(start, cycling):
    """At this temperature no token is likely, so the best guess without the noise seldom comes."""
    with start(cycling) as server:
        request = {"temperature": 2, "top_k": -1, "top_p": 1, "seed": 1, "logit_bias": None}
        earlier = server.wait_until_ready().drafted()
        tokens, _ = answer(server, drafting.prompt(0, 4), 200, **request)
        accepted = server.drafted().tokens_a_round(earlier) - 1
    rows = oracles.log_probabilities(oracles.load(cycling), drafting.prompt(0, 4) + tokens)
    by_argmax = (rows / 2).softmax(dim=1).amax(dim=1).mean()
    print(f"{accepted:.2f} {by_argmax:.2f}")
    assert accepted > 3 * by_argmax


@torch.no_grad()
def test_dflash2_drafts_as_its_makers_package_does(start, checkpoint, ranks, tmp_path):
    folder = drafting.loud_drafter(tmp_path / "drafter")
    config = {"method": "dflash", "model": str(folder), "num_speculative_tokens": 7}
    with start(checkpoint, "-sc", json.dumps(config), ranks=ranks) as server:
        served.probe(server.wait_until_ready(), "record_drafts")
        tokens, _ = served.complete(server, 24, new_tokens=20)  # which passes the window's edge
        recorded = served.probe(server, "drafts")[0]
        for length in (2, 5):
            answer(server, drafting.prompt(0, block_tokens(server) + length), 1)
        assert hits(server) > 0

    target, theirs = oracles.load(checkpoint), drafting.makers_drafter(folder)
    selector, outputs, peaks = theirs.candidate_selector, [], []
    for number in theirs.target_layer_ids:
        layer = target.model.language_model.layers[number]
        layer.register_forward_hook(lambda _, __, out: outputs.append(out))
    theirs.layers[-1].register_forward_hook(lambda _, __, out: peaks.append(out.abs().max()))
    oracles.log_probabilities(target, tokens)
    context, equal = torch.cat(outputs, dim=-1), []
    for anchor, drafts, scores in (block for block in recorded if block[0] < len(tokens)):
        block = torch.tensor([[tokens[anchor], *[drafting.MASK] * 7]])
        embedded = target.get_input_embeddings()(block)
        positions = torch.arange(anchor + 8)[None]
        hidden = theirs(positions, None, embedded, context[:, :anchor])[:, 1:]
        equal.append(
            theirs.propose(hidden, block[:, 0], target.lm_head, 0)[0][0].tolist() == drafts
        )
        # Also where a near tie has sent our drafts another way.
        before = selector.predecessor_codebook(torch.tensor([tokens[anchor], *drafts[:-1]]))
        after = selector.successor_codebook(torch.tensor(drafts))
        edges = (before * selector.hidden_projection(hidden[0]) * after).sum(dim=1)
        expected = target.lm_head(hidden[0])[range(7), drafts] + edges
        assert (torch.tensor(scores) - expected).abs().max() <= served.TOLERANCE
    assert len(equal) >= 15 and sum(equal) >= 0.8 * len(equal) and min(peaks) > 65504


def surprise(model, prompts, answers):
    """In standard deviations: of how often the draft came, and of each token's count."""
    differences, variances = torch.zeros(2, 1 + len(CYCLE))
    for prompt, tokens in zip(prompts, answers, strict=True):
        rows = oracles.log_probabilities(model, prompt + tokens[:-1])[-len(tokens) :]
        chances = rows[:, CYCLE].softmax(dim=1)
        came = torch.eye(len(CYCLE))[[CYCLE.index(token) for token in tokens]]
        drafted = [CYCLE.index(drafting.follower(token)) for token in prompt[-1:] + tokens[:-1]]
        chances, came = (
            torch.cat((t[range(len(t)), drafted, None], t), 1) for t in (chances, came)
        )
        differences += (came - chances).sum(dim=0)
        variances += (chances * (1 - chances)).sum(dim=0)
    return (differences / variances.sqrt()).abs().max()


def test_sampled_tokens_keep_the_targets_distribution(start, cycling):
    model, prompts = oracles.load(cycling), [drafting.prompt(seed, 5) for seed in range(4)]

    def sample(seed, temperature):
        steps, _ = continued(server, prompts[seed], 250, seed=seed, temperature=temperature)
        return [token for step in steps for token in step]

    with start(cycling) as server, ThreadPoolExecutor() as pool:
        server.wait_until_ready()
        fair, cooler = (list(pool.map(sample, range(4), [each] * 4)) for each in (1, 0.7))
        assert all(served.steps_by_accepted_drafts(server)[:4])
    print(*(f"{surprise(model, prompts, answers):.1f}" for answers in (fair, cooler)))
    assert surprise(model, prompts, fair) < 3.5 < surprise(model, prompts, cooler)


class TestTheDefaults:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(checkpoint, tmp_path_factory):
        scratch = tmp_path_factory.mktemp("defaults")
        return with_draft_layer(
            with_an_overflow(checkpoint, scratch / "overflow"), scratch / "model"
        )

    @pytest.fixture(scope="class")
    @staticmethod
    def server(start, folder):
        arguments = "--no-language-model-only", "--max-num-seqs=20", "--kv-cache-memory-bytes=300M"
        flags = clients.ENVIRONMENT | {"VLLM_SM70_HOST_EMBEDDING": "1"}
        with start(folder, *arguments, flags=flags) as server:
            yield server.wait_until_ready()

    def test_the_draft_borrows_the_embedding_and_screens_the_targets_head(self, server):
        (found,) = served.probe(server, "borrowings")
        assert found.pop("heads in memory") == 1
        assert found == {"shares the embedding": True, "screened tokens": served.VOCABULARY}
        assert "embedding: 1 pinned host memory" in " ".join(server.route_reports())

    @pytest.mark.parametrize("check", clients.CHECKS)
    def test_stock_clients(self, server, check):
        check(clients.Clients(server))

    def test_reasoning_tool_calls_and_json(self, server):
        agent.assert_serves_an_agent(server)

    def test_an_image(self, server, folder):
        assert served.image_distance(server, oracles.load(folder), folder) <= served.TOLERANCE

    def test_penalties_count_the_drafts_too(self, server, folder):
        prompt, model = drafting.prompt(0, 6), oracles.load(folder)
        penalties = {"frequency_penalty": 0.3, "presence_penalty": 0.5}
        # With a min_p of 1, only the likeliest token can be drawn. A draft knows no min_p.
        steps, _ = continued(
            server, prompt, 40, logit_bias=None, temperature=0.02, min_p=1, **penalties
        )
        tokens = [token for step in steps for token in step]
        rows = oracles.log_probabilities(model, prompt + tokens[:-1])[-40:]
        for at, row in enumerate(rows):
            counts = torch.bincount(torch.tensor(tokens[:at], dtype=torch.long), minlength=len(row))
            penalised = row - 0.3 * counts - 0.5 * (counts > 0)
            assert penalised.max() - penalised[tokens[at]] <= served.TOLERANCE
        assert max(map(len, steps)) > 1

    @pytest.mark.parametrize("tokens_a_step", range(1, 17))
    def test_a_streamed_tool_call_equals_the_whole_one(self, server, tokens_a_step):
        connected, tools = (
            clients.Clients(server),
            [{"type": "function", "function": clients.WEATHER}],
        )
        (whole,) = connected.chat(tools=tools).choices[0].message.tool_calls
        chunks = connected.chat(
            tools=tools, stream=True, extra_body={"stream_interval": tokens_a_step}
        )
        pieces = [
            call.function for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []
        ]
        assert "".join(piece.name or "" for piece in pieces) == whole.function.name
        assert "".join(piece.arguments or "" for piece in pieces) == whole.function.arguments

    @pytest.mark.parametrize(("count", "most"), [(8, 7), (16, 3), (20, 2)])
    def test_more_clients_get_fewer_drafts_and_right_answers(self, server, folder, count, most):
        names, model = ("drafts", "draft_tokens"), oracles.load(folder)
        earlier = [sum(server.metric(f"spec_decode_num_{name}_total")) for name in names]
        prompts = [drafting.prompt(seed, 3) for seed in range(count)]
        request = {"max_tokens": 24, "temperature": 0, "logprobs": 0, "return_token_ids": True}
        choices = server.post("/v1/completions", prompt=prompts, ignore_eos=True, **request)[
            "choices"
        ]
        answers = [(p, *served.sampled([c])) for p, c in zip(prompts, choices, strict=True)]
        assert soak.worst_distance(answers, model) <= served.TOLERANCE
        rounds, drafted = (
            sum(server.metric(f"spec_decode_num_{name}_total")) - before
            for name, before in zip(names, earlier, strict=True)
        )
        assert 0 < drafted <= (most + 0.7) * rounds  # the first and the last have less company
