"""The kernels on the peer channel, with each rank a thread on the emulated V100."""

import pytest
import torch

from inference_patches.errors import PeerError
from inference_patches.runtime.ranks.peer_channel import FIRST_GENERATION
from inference_patches.runtime.ranks.topology import Link, Wiring
from inference_patches.suites.decode.ranks import Case
from inference_patches.suites.hc import trials
from tests.emulator import ranks
from tests.support.hyper_connection import random_inputs, random_weights

pytestmark = pytest.mark.emulated
WIRINGS = {
    "two": Wiring.uniform(2),
    "three": Wiring.uniform(3),
    "four": Wiring.uniform(4),
    "host memory": Wiring.uniform(4, Link.HOST),
    "two pairs": Wiring.in_pairs(4, Link.HOST),
    "crossed pairs": Wiring.of(4, lambda a, b: Link.NVLINK if a + b == 3 else Link.PCIE),
}


def wired(*names):
    return pytest.mark.parametrize("team", names, indirect=True)


@pytest.fixture
def team(request):
    with ranks.team(WIRINGS[request.param]) as team:
        yield team


def wrong_values(team, *lanes):
    side_by_side = [trials.Trial(team, cases) for cases in lanes]
    team.replay(*(trial.graphs for trial in side_by_side))
    team.meet()
    return sum(trial.take_wrong_count() for trial in side_by_side)


@wired(*WIRINGS)
def test_the_all_reduce_and_the_all_gather_are_exact_across_the_wrap(team):
    cases = [Case(team, tokens, width) for tokens, width in ((1, 5120), (19, 272), (3, 1040))]
    for case in cases * 2:
        case.redraw()
        team.replay(case.calls)
        team.meet()
        assert case.check("").passed
        exact = case.addends.double().sum(0)
        scale = case.addends.abs().amax(0).double()
        assert ((case.results[0][0] - exact).abs() <= 2**-8 * scale + 2**-24).all()
    assert FIRST_GENERATION < 0 < team.channels[0].generations().max()


@wired("four", "host memory", "two pairs")
def test_a_rank_that_never_arrives_is_named_and_leaves_nan(team):
    case = Case(team, 2, 272)
    case.redraw()
    for channel in team.channels:
        channel.set_patience(0.4)
    for total, *_ in case.results:
        total.zero_()
    team.replay([() if rank == 2 else calls for rank, calls in enumerate(case.calls)])
    team.meet()
    for rank in (0, 1, 3):
        assert case.results[rank][0].isnan().all()
        with pytest.raises(PeerError, match=r"^Rank 2 of 4 did not arrive"):
            team.channels[rank].check()


@wired("two", "four")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_modules_keep_the_bits_of_one_rank_beside_sum2(team, dtype):
    unit, modules, sums = 8 * team.ranks, [], []
    for hidden, lowrank, tokens in ((unit, unit, 1), (33 * unit, 72, 5), (2560, 320, 1)):
        weights = random_weights(hidden, lowrank, dtype, team.device, shared_norm=tokens == 5)
        inputs = random_inputs(tokens, hidden, dtype, team.device)
        modules.append(trials.module_case(weights, inputs, offset=tokens - 1))
    for values, offset in ((8, 0), (520, 3), (2560, 0)):
        sums.append(trials.sum2_case(torch.empty(team.ranks, 2, values, dtype=dtype), offset))
    assert wrong_values(team, modules, sums) == 0


@wired("two", "four", "two pairs")
def test_a_module_that_sums_its_input_keeps_the_bits_of_an_all_reduce(team):
    unit, cases = 8 * team.ranks, []
    for hidden, tokens in ((unit, 16), (33 * unit, 1), (2560, 2)):
        weights = random_weights(hidden, 8, torch.half, team.device)
        inputs = random_inputs(tokens, hidden, torch.half, team.device)
        cases.append(trials.share_case(weights, inputs, team.channels[0].wiring))
    assert wrong_values(team, cases) == 0
