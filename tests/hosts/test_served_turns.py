"""In the invariant mode, no hit of any kind changes a bit against a cold start."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import drafting, served, soak
from tests.support.checkpoints import altered
from tests.support.served import Server

pytestmark = [pytest.mark.gpu, pytest.mark.full]
CONTEXT = 6144
ARGUMENTS = [served.PROBE, "--language-model-only", "--distributed-executor-backend=mp"]
ARGUMENTS += [*served.SMALL, f"--max-model-len={CONTEXT}", "--kv-offloading-size=0.5"]
SETUPS = {
    "tp1": (1, []),
    "tp4": (4, []),
    "tp2-plain-e4m3": (2, ["--speculation=off", served.E4M3]),
}
WITH_NO_TAILS = {"dflash2": (1, ["--speculation=dflash2:drafter"])}
ON_ALL = pytest.mark.parametrize("server", [*SETUPS, *WITH_NO_TAILS], indirect=True, scope="module")
_salts = map(str, itertools.count())


@pytest.fixture(scope="module", params=SETUPS)
def server(request, checkpoint, tmp_path_factory):
    def lengthen(tensors, config):
        config["text_config"]["max_position_embeddings"] = CONTEXT

    scratch = tmp_path_factory.mktemp("server")
    ranks, arguments = (SETUPS | WITH_NO_TAILS)[request.param]
    folder = altered(drafting.with_a_cycle(checkpoint, scratch / "cycle"), scratch / "m", lengthen)
    drafting.drafter_of_the_cycle(folder, scratch / "drafter")
    # Little more than one context, so that it keeps evicting.
    blocks = f"--num-gpu-blocks-override={90 if ranks == 4 else 60}"
    command = [*served.SERVE, str(folder), *ARGUMENTS, blocks, f"-tp={ranks}", *arguments]
    environment = served.as_v100s(ranks, scratch / "caches") | {"VLLM_SM70_BATCH_INVARIANT": "1"}
    with Server(command, environment, scratch / "log") as server:
        yield server.wait_until_ready()


def ask(server, prompt, new_tokens, salt, **request):
    """The tokens with their log-probabilities, and how many of the prompt's were cached."""
    reply = server.post(
        "/v1/completions",
        prompt=prompt,
        max_tokens=new_tokens,
        cache_salt=salt,
        temperature=0,
        logprobs=0,
        return_token_ids=True,
        **drafting.IN_THE_CYCLE | request,
    )
    return served.sampled(reply["choices"]), reply["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


def as_if_cold(server, prompt, new_tokens):
    answer, cached = ask(server, prompt, new_tokens, f"cold {next(_salts)}")
    assert not cached
    return answer


def converse(server, seed, turns):
    """Yields how many known tokens each turn computed again, and whether it equals a cold one."""
    chance, history = random.Random(seed), drafting.prompt(seed, 150)
    salt = f"warm {next(_salts)}"
    ask(server, history, 1, salt)
    for _ in range(turns):
        prompt = history + drafting.prompt(chance.random(), chance.choice((1, 9, 72)))
        # It ends at its limit, or at a token that may stand amid accepted drafts.
        ending = {"min_tokens": chance.randrange(45), "stop_token_ids": drafting.CYCLE[:1]}
        ending = chance.choice((ending, {}))
        length = chance.randrange(45, 70)
        answer, cached = ask(server, prompt, length, salt, **ending)
        cold, _ = ask(server, prompt, length, f"cold {next(_salts)}", **ending)
        yield len(history) - cached, answer == cold
        is_changed = chance.random() < 0.25
        history = prompt[:-1] if is_changed else prompt + answer[0]


def evict_the_card(server):
    """It can only once no copy to host memory is under way."""
    assert any(server.post("/reset_prefix_cache")["success"] for _ in range(1000))


def from_the_host(server):
    return sum(server.metric("external_prefix_cache_hits_total"))


def test_each_turn_recomputes_at_most_32_tokens(server):
    turns = 5 if "-tp=4" in server.command else 12  # ranks on one card take turns, slowly
    again, are_equal = zip(*converse(server, 1, turns), strict=True)
    print("recomputed:", again)
    assert max(again) <= 32 and all(are_equal)


@ON_ALL
def test_going_back_and_returning_from_host_memory(server):
    whole = drafting.prompt("whole", 5500)
    edited = [*whole[:4600], *drafting.prompt("edit", 9)]
    expected = [as_if_cold(server, prompt, 12) for prompt in (edited, whole)]
    ask(server, whole, 1, "returning")
    answer, cached = ask(server, edited, 12, "returning")
    assert answer == expected[0] and cached >= 4600 - 4096

    evict_the_card(server)
    earlier = from_the_host(server)
    answer, cached = ask(server, whole, 12, "returning")
    assert answer == expected[1] and cached > 4500 and from_the_host(server) > earlier


@ON_ALL
def test_clients_that_keep_evicting_each_other_leak_nothing(server):
    def client(number):
        chance, history, asked = random.Random(number), drafting.prompt(number % 3, 700), []
        for _ in range(3):
            history += drafting.prompt(chance.random(), chance.choice((5, 300)))
            request = {"prompt": history, "max_tokens": 500, "ignore_eos": True}
            if chance.random() < 0.2:
                with contextlib.closing(server.stream("/v1/completions", **request)) as events:
                    next(events)
            answer, _ = ask(server, history, 20, None)
            asked.append((list(history), answer))
            history += answer[0]
        return asked

    def wave(numbers):
        with ThreadPoolExecutor(8) as pool:
            asked = [each for turns in pool.map(client, numbers) for each in turns]
        return asked, soak.memory(server)

    earlier = from_the_host(server)
    (_, before), (asked, after) = wave(range(8)), wave(range(8, 24))
    growth = {name: after[name] - size for name, size in before.items()}
    print(growth)
    assert all(answer == as_if_cold(server, prompt, 20) for prompt, answer in asked[::6])
    assert from_the_host(server) > earlier and max(growth.values()) < 32 << 20


def test_a_swapped_state_in_host_memory_fails(server):
    whole = drafting.prompt("swapped", 1500)
    expected, _ = ask(server, whole, 12, "swapped")
    evict_the_card(server)
    served.probe(server, "swap_loaded_states")
    answer, cached = ask(server, whole, 12, "swapped")
    assert cached and answer != expected


def test_a_stale_state_fails(server):
    served.probe(server, "leave_tails_stale")
    assert not all(is_equal for _, is_equal in converse(server, 2, turns=4))
