"""Speculation with the prefix cache on: with no GPU, and on the kernels."""

import itertools
import json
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

    return start


@pytest.fixture(scope="module")
def cycling(checkpoint, tmp_path_factory):
    return drafting.with_a_cycle(checkpoint, tmp_path_factory.mktemp("cycle") / "model")


@pytest.fixture(scope="module", params=[1, 4], ids=["tp1", "tp4"])
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def plain(start, cycling, ranks):
    arguments = "--speculation=off", "--no-enable-prefix-caching"
    with start(cycling, *arguments, ranks=ranks, flags=INVARIANT) as server:
        yield server


def block_tokens(server):
    """Where a cached prefix can end. A drafter's blocks may be longer than its target's."""
    return int(re.search(r"kv lcm block sizes (\d+)", server.log())[1])


def answer(server, prompt, new_tokens):
    steps, logprobs = continued(server, prompt, new_tokens)
    return [token for step in steps for token in step], logprobs


def engine_steps(server):
    return sum(server.metric("iteration_tokens_total_count"))


def near_a_blocks_end(seed, block, drafts):
    return drafting.prompt(seed, block - 2 - seed % (1 + drafts))


def cross_a_blocks_end(server, plain, seed, drafts):
    """Two turns. The first decodes over the end of a block, and the second starts from that end.

    Returns how many drafts the step over it accepted, and whether both equal plain decoding's.
    The count is None if a busy server sent two steps in one event.
    """
    block = block_tokens(server)
    first = near_a_blocks_end(seed, block, drafts)
    earlier = engine_steps(server)
    steps, logprobs = continued(server, first, 2 * drafts + 6)
    is_apart = engine_steps(server) - earlier <= len(steps)
    ends = itertools.accumulate(map(len, steps), initial=len(first))
    accepted = next(len(step) - 1 for step, end in zip(steps, list(ends)[1:]) if end > block)  # noqa: B905
    tokens = [token for step in steps for token in step]
    second = first + tokens + drafting.prompt(-seed, 3)
    ours = (tokens, logprobs), answer(server, second, 2)
    is_equal = ours == (answer(plain, first, len(tokens)), answer(plain, second, 2))
    return accepted if is_apart else None, is_equal


def hits(server):
    return sum(server.metric("prefix_cache_hits_total"))


@pytest.mark.parametrize(("method", "drafts"), [("mtp", 3), ("dflash2", 7), ("suffix", 3)])
def test_in_the_invariant_mode_it_equals_plain_decoding(
    start, cycling, plain, ranks, method, drafts, tmp_path
):
    choice = drafting.SUFFIX if method == "suffix" else [f"--speculation={method}"]
    if method == "dflash2":
        choice[0] += f":{drafting.drafter_of_the_cycle(cycling, tmp_path / 'drafter')}"
        # By default vLLM keeps a drafter's window only where a prompt ended, not an answer.
        choice.append("--prefix-cache-retention-interval=None")
    # Room to admit one more long request than can grow, which forces a preemption.
    few = f"--num-gpu-blocks-override={59 if method == 'dflash2' else 40}"
    with start(cycling, *choice, few, ranks=ranks, flags=INVARIANT) as server:
        server.wait_until_ready(), plain.wait_until_ready()
        seen, block, model = set(), block_tokens(server), oracles.load(cycling)
        for seed in itertools.takewhile(lambda _: len(seen) <= drafts, range(1, 400)):
            # Some counts are rare, and the oracle finds them sooner. It cannot foresee `suffix`.
            if method != "suffix":
                first = near_a_blocks_end(seed, block, drafts)
                if drafting.accepted_across(model, first, block, drafts) in seen:
                    continue
            earlier = hits(server)
            accepted, is_equal = cross_a_blocks_end(server, plain, seed, drafts)
            assert is_equal and hits(server) > earlier, seed
            seen.update({accepted} - {None})
        assert seen == set(range(1 + drafts))

        histories = {name: drafting.prompt(name, block + 9) for name in "AB"}
        for name in "ABA":
            earlier, (tokens, logprobs) = hits(server), answer(server, histories[name], 12)
            assert (tokens, logprobs) == answer(plain, histories[name], 12)
            histories[name] += tokens + drafting.prompt(len(tokens), 5)
        assert hits(server) > earlier

        prompts = [drafting.prompt(f"long {n}", block - 20) for n in range(4)]
        with ThreadPoolExecutor() as pool:
            ours, plains = (pool.map(answer, [s] * 4, prompts, [60] * 4) for s in (server, plain))
            assert list(ours) == list(plains)
        assert sum(server.metric("num_preemptions_total")) > 0

        served.probe(server, "leave_cached_states_stale")
        seeds = range(200, 240)
        assert not all(cross_a_blocks_end(server, plain, seed, drafts)[1] for seed in seeds)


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
        assert all(served.steps_by_accepted_drafts(server))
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

    def test_the_draft_borrows_the_embedding_and_has_a_smaller_head(self, server):
        (found,) = served.probe(server, "borrowings")
        assert found.pop("heads in memory") == 2
        assert found == {"shares the embedding": True, "heads": ["fp8", "nvfp4"]}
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
        # With a min_p of 1, only the likeliest token can be drawn.
        steps, _ = continued(
            server, prompt, 40, logit_bias=None, temperature=1, min_p=1, **penalties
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

    @pytest.mark.parametrize(("count", "drafts"), [(8, 3), (16, 1), (20, 0)])
    def test_more_clients_get_fewer_drafts_and_right_answers(self, server, folder, count, drafts):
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
        # The first to start and the last to end have less company.
        assert drafted / rounds == pytest.approx(drafts, abs=0.7) if drafts else rounds < 3 * count
