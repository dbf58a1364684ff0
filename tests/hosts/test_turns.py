"""What a turn recomputes, on vLLM's own scheduler. The worker refuses any wrong block."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from tests.support.digest_worker import END, Rig, WrongCacheError

RIGS = {
    "mtp": Rig(),
    "plain": Rig(drafts=0),
    "lookup": Rig(drafts=15, block=896),
    "a slot for each draft": Rig(has_draft_slots=True),
    "sync": Rig(drafts=7, is_async=False),
    "host": Rig(host_blocks=800),
    "small blocks": Rig(block=80, blocks=2000, drafts=7),
}
each_rig = pytest.mark.parametrize("rig", RIGS.values(), ids=RIGS)
# The cache of two cards of 16 GB.
TIGHT = Rig(blocks=112, host_blocks=400)


@pytest.fixture(scope="module")
def start(host):
    from tests.support.engine import Engine

    return Engine


def text(seed, length):
    return random.Random(seed).choices(range(1, 1000), k=length)


def reply_of(chance):
    tokens = text(chance.random(), chance.choice((1, 5, 40, 87, 300)) + chance.randrange(30))
    return tokens + [END] * chance.randrange(2)


@each_rig
def test_a_turn_recomputes_at_most_32_tokens(start, rig):
    engine, chance, history = start(rig), random.Random(1), []
    for _ in range(30):
        prompt = history + text(chance.random(), chance.choice((1, 20, 72, 500)))
        reply = reply_of(chance)
        assert len(history) - engine.turn(prompt, reply) <= 32
        history = prompt + reply
    assert not engine.held_blocks()


@each_rig
def test_so_does_a_reply_that_ends_anywhere_near_a_blocks_end(start, rig):
    engine = start(rig)
    for seed, (past, end) in enumerate(zip(range(-36, 36), itertools.cycle(([], [END])))):
        prompt, reply = text(seed, rig.block - 45), text(-seed, 45 + past) + end
        engine.turn(prompt, reply)
        assert len(prompt + reply) - engine.turn([*prompt, *reply, 5], [END]) <= 32


@each_rig
def test_a_reply_that_comes_back_changed_hits_at_the_end_of_its_prompt(start, rig):
    engine, chance, history = start(rig), random.Random(2), []
    for _ in range(20):
        prompt = history + text(chance.random(), chance.choice((1, 20, 72, 500)))
        assert len(history) - 50 - engine.turn(prompt, reply_of(chance)) <= 32
        # Without its thought, the line break that opened it merges with the next.
        history = prompt[:-1] + text(chance.random(), 51)


def test_copies_are_rare_and_a_long_conversation_leaves_others_their_room(start):
    engine, other, history = start(Rig(blocks=75)), text("other", 5000), []
    engine.turn(other, [END])
    for number in range(100):
        history += text(number, 72)
        engine.turn(history, reply := [*text(-number, 87), END])
        history += reply
    assert engine.worker.copied_blocks <= 100 * (4 + 3 * (1 + 87 // 24 + 1))
    assert engine.turn([*other, 5], [END]) >= len(other) - 32


@pytest.mark.parametrize("rig", [Rig(), Rig(chunk=4096), Rig(block=1600), TIGHT])
def test_a_rewind_recomputes_at_most_4096_tokens(start, rig):
    engine, whole = start(rig), text(0, min(rig.context - 2, 50000 if rig != TIGHT else 10**6))
    engine.turn(whole[:900], [END])  # so that chunks start off the grid
    for kept in (len(whole) - 1, 30000, 9983, 4097):
        engine.turn(whole, [END])
        assert kept - engine.turn([*whole[:kept], 1000], [END]) <= 4096


@pytest.mark.parametrize("host_blocks", [0, 300])
def test_kept_states_last_through_a_long_conversation(start, host_blocks):
    engine, history = start(Rig(blocks=90 if host_blocks else 130, host_blocks=host_blocks)), []
    for number in range(60):
        history += text(number, 500)
        engine.turn(history, reply := [*text(-number, 200), END])
        history += reply
        engine.turn(text(f"aside {number}", 1000), [END])
    for kept in (35000, 20000, 7000):
        assert kept - engine.turn([*history[:kept], 1000], [END]) <= 4096


@pytest.mark.parametrize("rig", [TIGHT, replace(TIGHT, host_blocks=0, has_draft_slots=True)])
def test_a_conversation_can_fill_the_whole_context(start, rig):
    engine, history = start(rig), text(0, rig.context - 7000)
    engine.turn(history, [END])
    while (room := rig.context - len(history)) > 0:
        cached = engine.turn(history, reply := text(room, min(room, 250)))
        assert len(history) - cached <= rig.block + 30
        history += reply + [7] * 30


def test_an_evicted_conversation_returns_from_host_memory_unless_its_salt_differs(start):
    engine, first = start(TIGHT), text(0, 50000)
    for prompt in (first, text(1, 50000), text(2, 50000)):
        engine.turn(prompt, [END], salt="a")
    assert engine.turn([*first, 5], [END], salt="a") >= len(first) - TIGHT.block
    assert engine.turn([*first, 5], [END], salt="b") == 0
    short = text(3, 500)
    assert [engine.turn(short, [END], salt=salt) for salt in "aba"] == [0, 0, 499]


@pytest.mark.parametrize("seed", range(5))
def test_an_overflow_spoils_neither_cache(start, seed):
    engine, prompt = start(TIGHT, seed), text(0, 9000)
    engine.turn(prompt[:1000], [END])
    engine.turn(prompt, text(1, 60), overflows=True)
    for length in (900, 4000, 7000, 9000):
        engine.turn([*prompt[:length], 1000], [END])
    engine.turn(text(2, TIGHT.context - 1), [END])
    assert engine.turn(prompt, [END]) > 8000 and not engine.held_blocks()


@pytest.mark.parametrize(("host_blocks", "graphed"), [(0, 0), (150, 0), (0, 160), (150, 160)])
@pytest.mark.parametrize("name", ["mtp", "plain", "lookup", "a slot for each draft", "sync"])
def test_clients_that_crowd_a_small_cache_read_only_their_own_text(
    start, name, host_blocks, graphed
):
    rig = replace(
        RIGS[name],
        block=48,
        blocks=130 if "slot" in name else 85,
        host_blocks=host_blocks,
        chunk=200,
        graphed=graphed,
    )
    engine, chance = start(rig), random.Random(3)
    histories, jobs = [text(0, 100)], []
    for _ in range(2000):
        if len(jobs) < 6 and chance.random() < 0.2:
            history = chance.choice(histories[-8:])
            kept = history[: chance.choice((900, 900, chance.randrange(900)))]
            jobs.append(engine.submit(kept + text(chance.random(), 20), reply_of(chance)))
        if jobs and chance.random() < 0.01:
            engine.abort(chance.choice(jobs))
        engine.step()
        histories += [job.prompt + job.received for job in jobs if job.is_done]
        jobs = [job for job in jobs if not job.is_done]
    engine.finish()
    done = engine.jobs.values()
    assert all(job.received == job.reply[: len(job.received)] for job in done)
    assert sum(bool(job.cached and job.cached % rig.block) for job in done) > 3
    assert not engine.held_blocks()


def test_a_state_that_is_one_token_stale_fails(start, monkeypatch):
    from inference_patches.hosts.vllm.cache import turns

    wanted = turns.TurnScheduler._wanted_state
    monkeypatch.setattr(
        turns.TurnScheduler, "_wanted_state", lambda *given: (at := wanted(*given)) and at - 1
    )
    engine, prompt, reply = start(Rig()), text(0, 100), text(1, 100)
    engine.turn(prompt, reply)
    with pytest.raises(WrongCacheError):
        engine.turn([*prompt, *reply, 5], [END])


def test_a_long_prompt_takes_small_chunks_only_while_another_decodes(start):
    engine = start(Rig())
    engine.turn(text(0, 32768), [END])
    assert sum(map(bool, engine.steps)) <= 32768 // 1664 + 5
    stream = engine.submit(text(1, 10), text(2, 2000))
    engine.step()
    engine.steps.clear()
    for seed in (3, 4):
        engine.submit(text(seed, 16384), [END])
    engine.finish()
    waits = [sum(step.values()) for step in engine.steps[1:] if len(step) > 1]
    assert all(stream.name in step for step in engine.steps[: len(waits)])
    assert sum(waits) > 30000 and max(waits) <= 1664 // 5


@pytest.mark.parametrize("name", ["mtp", "plain", "sync", "host"])
def test_with_graphs_one_prompt_takes_turns_with_a_stream_and_each_hits_next_time(start, name):
    engine = start(replace(RIGS[name], graphed=160))
    stream = engine.submit(text(1, 10), text(2, 900))
    for _ in range(3):
        engine.step()
    engine.steps.clear()
    prompt = engine.submit(text(3, 8000), [END])
    engine.finish()
    turns = engine.steps[: 2 * 8000 // 160]
    assert [list(step) for step in turns] == [[prompt.name], [stream.name]] * (8000 // 160)
    assert max(step.get(prompt.name, 0) for step in turns) == 160
    assert stream.received == stream.reply
    for job in (stream, prompt):
        known = job.prompt + job.reply
        assert len(known) - engine.turn([*known, 5], [END]) <= 32


def test_a_prompt_that_finds_no_room_costs_a_stream_one_turn(start):
    engine = start(Rig(blocks=30, graphed=160))
    engine.submit(text(1, 15000), text(2, 900))
    while not engine.jobs["0"].received:
        engine.step()
    engine.steps.clear()
    engine.submit(text(3, 15000), [END])
    for _ in range(100):
        engine.step()
    assert [list(step) for step in engine.steps] == [[], *[["0"]] * 99]


@pytest.mark.parametrize("apart", [False, True], ids=["one allocation", "one a layer"])
def test_a_block_is_copied_in_every_layer_and_no_other_is_touched(host, apart):
    from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

    from inference_patches.hosts.vllm.cache import block_copies

    whole = torch.randn(3, 6, 32)  # layers, blocks and a page
    layers = [layer.clone() if apart else layer for layer in whole]
    expected = whole[:, [0, 1, 4, 3, 4, 0]]
    # A state takes the front of a page, and attention all of it, in two smaller blocks.
    caches = tuple(view for layer in layers for view in (layer[:, 8:20], layer.view(12, 4, 4)))
    views = block_copies.joined(caches, 6)
    copy_kv_cache_blocks_inplace(views, 6, [(4, 2), (0, 5)])
    assert len(views) == (6 if apart else 1) and torch.stack(layers).equal(expected)
