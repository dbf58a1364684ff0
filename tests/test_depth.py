"""The policy in a simulation, where a choice takes effect two rounds later, as in the server."""

import collections
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from inference_patches.errors import SetupError
from inference_patches.plan import copying, depth, speculation

RIGS = [(True, 1, False), (True, 2, False), (True, 4, False), (False, 1, False), (True, 4, True)]


def simulated(policy, clients, accepted, rounds, text=None, period=10**9):
    """The widths of the rounds. `accepted` draws one client's, given the width.

    All clients write one text, which repeats itself after `period` tokens.
    """
    requests, text = list(map(str, range(clients))), [] if text is None else text
    waiting = collections.deque([policy.choose(requests)] * 3)
    for _ in range(rounds):
        yield (width := waiting.popleft())
        text += [at % period for at in range(len(text), len(text) + 9)]
        for request in requests:
            policy.observe(request, width, accepted(width), text)
        waiting.append(policy.choose(requests))


def at_rate(rate, drafter, draw):
    def accepted(width):
        drafts = drafter.drafts(width)
        return next((at for at in range(drafts) if draw.random() >= rate), drafts)

    return accepted


@pytest.mark.parametrize("rig", RIGS)
@pytest.mark.parametrize("clients", [1, 4, 16])
@pytest.mark.parametrize("rate", [0.4, 0.72, 0.9])
def test_with_no_matches_it_is_within_5_percent_of_the_best_fixed_depth(rig, clients, rate):
    drafter, draw, widths = depth.Drafter(), random.Random(0), []
    for _ in range(32 // clients):
        policy = depth.Policy(depth.costs_of(*rig), drafter, sequences=16)
        widths += simulated(policy, clients, at_rate(rate, drafter, draw), 60)

    def speed(widths):
        tokens = sum(rate**at for width in widths for at in range(1 + drafter.drafts(width)))
        return tokens / sum(policy.cost(width, clients) for width in widths)

    assert speed(widths) >= 0.95 * max(speed([fixed]) for fixed in range(8))


@pytest.mark.parametrize("drafter", [depth.Drafter(), depth.Drafter(block=7)])
def test_it_follows_a_text_from_noise_into_a_copy_and_out_again(drafter):
    policy = depth.Policy(depth.costs_of(True, 4, False), drafter, sequences=4)
    noise, guessed, copy = (lambda _: 0, 10**9, {0, 1, 2}), (int, 10**9, {7}), (int, 100, {15})
    # Nor is a text worth the rows whose repeats do not go on as they did.
    text, pieces = [], (at_rate(0.6, drafter, random.Random(0)), 100, {1, 2, 3, 5, 7})
    for accepted, period, is_right in [noise, guessed, copy, pieces, noise]:
        widths = list(simulated(policy, 1, accepted, 150, text, period))
        assert sum(width in is_right for width in widths[-50:]) >= 40


@given(st.lists(st.sampled_from([0, 70_000, 248_319]), max_size=400), st.integers(1, 16))
@example([1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 2, 3, 4, 5, 6, 7, 8, 9], 1)
def test_a_text_repeats_if_its_last_eight_tokens_came_before(tokens, step):
    text, tokens = copying.Text(), [token + 1 for token in tokens]
    for end in range(1, len(tokens) + 1, step):
        earlier = (tokens[at : at + 8] for at in range(end - 8))
        assert text.repeats(tokens[:end]) == (tokens[end - 8 : end] in earlier)


def test_a_request_that_steps_alone_takes_the_width_of_the_others_if_its_rows_fit():
    policy = depth.Policy(depth.costs_of(True, 4, False), depth.Drafter(), sequences=16)
    assert policy.choose(list("abcd"), pending=15) == 15 > policy.choose(list("abcde"), pending=15)


@pytest.mark.parametrize("sequences", [1, 4, 8, 16, 64, 256])
def test_no_step_has_more_rows_than_the_memory_plan_counts(sequences):
    for clients in {1, 2, 5, 9, 17, 33, sequences} & set(range(1 + sequences)):
        policy = depth.Policy(depth.costs_of(True, 4, False), depth.Drafter(), sequences)
        widest = max(simulated(policy, clients, int, 20, period=9))
        assert clients * (1 + widest) <= max(sequences, depth.most_rows(sequences))


@pytest.mark.parametrize(
    "changes",
    [
        {"num_speculative_tokens": 7},
        *({"speculator_options": given} for given in ({"adaptive": "yes"}, {"adaptive": 3})),
        *({"speculator_options": given} for given in ({"screen": "no"}, {"scren": True})),
    ],
)
def test_options_that_we_did_not_write_are_refused(changes):
    assert speculation.adaptive_drafter(speculation.read("mtp:3")) is None
    assert speculation.adaptive_drafter(speculation.read("dflash2")) == depth.Drafter(7)
    with pytest.raises(SetupError, match="speculator_options must be"):
        speculation.adaptive_drafter(speculation.read("mtp") | changes)
