"""The channel and the kernels on it. All ranks share the first card, which must be idle."""

import json
from functools import partial

import pytest
import torch

from inference_patches.ops import sum2
from inference_patches.runtime.ranks import topology
from inference_patches.runtime.ranks.peer_channel import PeerChannel
from inference_patches.runtime.ranks.topology import Link, Wiring
from inference_patches.suites.decode import ranks as all_reduce
from inference_patches.suites.hc import chain, sharding
from inference_patches.suites.support import teams
from tests.support import rank_programs
from tests.support.rank_programs import PATIENCE

pytestmark = pytest.mark.gpu
CARD = torch.device("cuda:0")
WIRINGS = {
    "direct": Wiring.uniform(4),
    "host memory": Wiring.uniform(4, Link.HOST),
    "two pairs": Wiring.in_pairs(4, Link.HOST),
    "crossed pairs": Wiring.of(4, lambda a, b: Link.NVLINK if a + b == 3 else Link.PCIE),
}
every_wiring = pytest.mark.parametrize("wiring", WIRINGS.values(), ids=WIRINGS)


def assert_all_pass(by_process):
    checks = teams.worst_of_each(by_process)
    print(*checks, sep="\n")
    assert len(checks) == 9 and all(check.passed for check in checks)


@pytest.mark.full
def test_four_streams_are_exact_in_100_000_replays():
    in_each_dtype = partial(sharding.checks, replays=50_000)
    assert_all_pass(teams.run(in_each_dtype, 4, [CARD]))


@pytest.mark.parametrize("name", ["host memory", "two pairs"])
def test_through_host_memory_four_streams_are_exact_across_the_wrap(name):
    assert_all_pass(teams.run(sharding.checks, 4, [CARD], WIRINGS[name]))


@pytest.mark.parametrize("wiring", [None, WIRINGS["two pairs"]], ids=["direct", "two pairs"])
def test_four_processes_are_exact_over_ipc_with_expandable_segments(monkeypatch, wiring):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert_all_pass(teams.run(partial(sharding.checks, replays=8), 4, [CARD] * 4, wiring))


@pytest.mark.parametrize(
    ("wiring", "processes"),
    [
        *((Wiring.uniform(ranks), 1) for ranks in (2, 3)),
        *((wiring, 1) for wiring in WIRINGS.values()),
        *((Wiring.uniform(2, Link.HOST), 2), (WIRINGS["direct"], 4)),
    ],
    ids=str,
)
def test_the_all_reduce_sums_in_its_order_alone_and_with_the_norm(wiring, processes):
    program = partial(all_reduce.checks, draws=50 // processes**2)
    checks = teams.worst_of_each(teams.run(program, wiring.ranks, [CARD] * processes, wiring))
    assert [check.passed for check in checks] == [True] * len(all_reduce.SIZES), checks


def test_the_race_leaves_steps_to_a_faster_rival_and_all_ranks_agree():
    first, second = teams.run(rank_programs.race_against_waits, 2, [CARD] * 2)
    assert first == second and first[0] == [64, 0]


@every_wiring
def test_an_all_reduce_whose_peer_never_arrives_names_it_within_seconds(wiring):
    program = rank_programs.all_reduce_without_rank_two
    ((errors, is_nan, seconds),) = teams.run(program, 4, [CARD], wiring)
    assert len(errors) == 3 and all(e.startswith("Rank 2 of 4 did not arrive") for e in errors)
    assert is_nan and seconds < 2 * PATIENCE


def test_the_benchmark_of_several_cards_runs():
    times = teams.run(partial(chain.time_one_rank, modules=3), 2, [CARD] * 2)
    assert len(times) == 2 and min(times) > 0


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_smallest_and_largest_sizes_are_exact_in_under_4_mib(ranks):
    ((wrong, channel_bytes),) = teams.run(rank_programs.odd_sizes, ranks, [CARD])
    assert wrong == 0 and channel_bytes < 4 * 2**20


def test_a_rank_that_is_late_within_the_limit_changes_nothing():
    ((errors, right, _),) = teams.run(
        partial(rank_programs.last_rank_is_late, delay=0.3), 4, [CARD]
    )
    assert errors == [None] * 4 and all(right)


def test_a_rank_that_is_too_late_is_named_on_every_rank_after_one_wait():
    program = partial(rank_programs.last_rank_is_late, delay=2 * PATIENCE)
    ((errors, _, seconds),) = teams.run(program, 4, [CARD])
    assert all(error.startswith("Rank 3 of 4 did not arrive") for error in errors)
    assert seconds < 10 * PATIENCE  # each rank queued 40 exchanges


@pytest.mark.parametrize("link", [Link.NVLINK, Link.HOST])
def test_the_error_comes_even_if_later_work_never_ends(link):
    program, wiring = rank_programs.error_behind_a_stuck_stream, Wiring.uniform(2, link)
    ((error, still_busy),) = teams.run(program, 2, [CARD], wiring)
    assert error.startswith("Rank 1 of 2") and still_busy


@pytest.mark.parametrize("link", [Link.NVLINK, Link.HOST])
def test_a_killed_rank_is_named(tmp_path, link):
    context, wiring = torch.multiprocessing.get_context("spawn"), Wiring.uniform(2, link)
    ranks = [
        context.Process(target=rank_programs.rank_one_is_killed, args=(r, tmp_path, wiring))
        for r in (0, 1)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    error, poisoned, seconds = json.loads((tmp_path / "outcome").read_text())
    assert error.startswith("Rank 1 of 2") and poisoned and PATIENCE <= seconds < 10 * PATIENCE
    assert [process.exitcode for process in ranks] == [0, -9]


def test_a_channel_that_is_unconnected_or_closed_refuses_a_launch():
    sum2.prepare(CARD)
    channel, a = (
        PeerChannel(CARD, 0, Wiring.uniform(2)),
        torch.ones(8, dtype=torch.half, device=CARD),
    )
    with pytest.raises(ValueError, match="connected to rank 1"):
        sum2.sum2_into(a.clone(), a, a, channel)
    channel.attach_peers([channel] * 2)
    channel.close()
    with pytest.raises(ValueError, match="must be open"):
        sum2.sum2_into(a.clone(), a, a, channel)


def test_nvml_knows_the_card_by_our_name_for_it():
    card = topology.card(CARD)
    assert topology._driver_offers(card, card, 1) in (True, False)
    assert topology.wiring([card] * 4) == Wiring.uniform(4)
