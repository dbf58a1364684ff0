"""A step with drafts, and then their replay, against a token at a time."""

import pytest
import torch

from inference_patches.ops import gdn_core
from inference_patches.suites.decode.samples import gdn_sample
from tests.ops.test_gdn_core import ROUTES, STATE_TYPES, part, stepped, with_batch
from tests.support.tensors import ON_KERNELS, same_bits, sized, slow_to_emulate

HEADS = 1, 2


def replay(samples, requests, tokens, *placing):
    """The samples are a model's layers, and their batches' sequences its requests."""
    layers = [gdn_core.ReplayedLayer(s.cache, s.layer.taps, s.batch.tables) for s in samples]
    ints = samples[0].batch.starts.new_tensor
    placing = [ints(given) if isinstance(given, list) else given for given in placing or [None]]
    gdn_core.Replay(layers)(gdn_core.Accepted(ints(requests).long(), ints(tokens), *placing))


@ROUTES
@STATE_TYPES
@pytest.mark.parametrize(
    ("drafts", "accepted"),
    [*((15, count) for count in range(16)), (3, 0), (3, 3), (7, 4), (20, 18)],
)
@slow_to_emulate(lambda drafts, accepted: (drafts, accepted) not in ((15, 12), (7, 4)))
def test_any_number_of_accepted_drafts_gives_plain_decodings_bits(
    device, route, state_type, drafts, accepted
):
    start, stop = 1 + accepted, 4 + accepted
    plain = gdn_sample([max(1 + drafts, stop + 1)], device, drafts, HEADS, state_type)
    drafted = plain.with_own_cache()
    expected = torch.cat([stepped(route, part(plain, at, at + 1)) for at in range(stop + 1)])

    first = part(drafted, 0, 1 + drafts, accepted=[1], drafts=[drafts])
    wrong = gdn_core.Tokens(*(tensor.clone() for tensor in first.tokens))
    for tensor in wrong:
        tensor[start:].normal_()
    assert same_bits(stepped(route, first._replace(tokens=wrong))[:start], expected[:start])
    replay([drafted], [0], [start])
    second = part(drafted, start, stop, accepted=[start], drafts=[2])
    assert same_bits(stepped(route, second), expected[start:stop])
    replay([drafted], [0], [3])
    third = part(drafted, stop, stop + 1, accepted=[3], drafts=[-1])
    assert same_bits(stepped(route, third), expected[stop:])
    assert same_bits(drafted.cache.states, plain.cache.states)


@pytest.mark.parametrize(("beyond", "column"), [(0, 1), (2, 1), (4, 1), (5, 1), (0, 0)])
def test_the_state_at_a_slots_end_goes_into_that_slot_and_no_other_changes(device, beyond, column):
    """Four drafts are accepted, and the context then ends `beyond` tokens behind the first slot."""
    sample = gdn_sample([8, 1], device, 7, HEADS)
    own, other = sample.batch.tables[:, 0].tolist()
    plain, tables = sample.with_own_cache(), [[other, own] if column else [own, other]]
    stepped(gdn_core.step_into, part(sample, 0, 8, tables=[[own]], accepted=[1], drafts=[7]))
    expected = sample.cache.states.clone()
    if beyond < 5:
        stepped(gdn_core.step_into, part(plain, 0, 5 - beyond, tables=[[own]]))
        expected[tables[0][0]] = plain.cache.states[own]
    replay([with_batch(sample, tables=tables)], [0], [5], [column], [16 + beyond], 16)
    assert same_bits(sample.cache.states, expected)


@ON_KERNELS
def test_one_call_replays_each_layer_of_the_named_requests_alone(device):
    counts, accepted = [4, 4, 4], [3, 2, 4]
    layers = [gdn_sample(counts, device, 3, (1, 1)) for _ in range(sized(device, 70, 2))]
    expected = []
    for layer in layers:
        plain = layer.with_own_cache()
        for at, count in enumerate((3, 1, 4)):
            table = layer.batch.tables[at, None]
            stepped(gdn_core.step_into, part(plain, 4 * at, 4 * at + count, tables=table))
        expected.append(plain.cache.states)
        stepped(gdn_core.step_into, with_batch(layer, accepted=[1] * 3, drafts=[3] * 3))
    replay(layers, [2, -1, 0], accepted)
    assert all(map(same_bits, (layer.cache.states for layer in layers), expected))
