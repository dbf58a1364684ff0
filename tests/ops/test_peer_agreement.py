import json
import os
from unittest import mock

import pytest
import torch

from inference_patches.ops import all_reduce_race
from inference_patches.runtime.ranks import agreement, host_file, topology
from inference_patches.runtime.ranks.topology import Link, Wiring
from inference_patches.suites.support import teams
from tests.support import rank_programs


def test_all_ranks_choose_alike_and_each_link_is_the_best_that_works(tmp_path):
    torch.multiprocessing.spawn(rank_programs.agree_on_mock_machines, (tmp_path,), nprocs=4)
    pairs = "NVLink joins ranks 0-1, 2-3; PCIe joins ranks 0-2, 0-3, 1-2"
    expected = {
        "full NVLink": "NVLink joins all ranks",
        "two linked pairs": f"{pairs}, 1-3; pairs first",
        "two pairs, and one link loses writes": f"{pairs}; host memory joins ranks 1-3; direct "
        "writes failed between ranks 1-3; pairs first",
        "NVLink loses writes": "NVLink joins ranks 0-1, 0-2, 0-3, 1-2, 1-3; host memory joins "
        "ranks 2-3; direct writes failed between ranks 2-3",
        "no peer access": "host memory joins all ranks",
        "two machines": "the ranks are on several machines",
        "no memory on one rank": "peer memory failed on rank 3: the cause",
    }
    assert [json.loads((tmp_path / str(rank)).read_text()) for rank in range(4)] == [expected] * 4


def test_a_board_that_is_known_to_drop_writes_is_not_tried(monkeypatch):
    cards = [topology.Card("here", uuid) for uuid in "ab"]
    monkeypatch.setattr(topology, "_driver_offers", lambda a, b, capability: capability == 1)
    assert topology.wiring(cards) == Wiring.uniform(2, Link.PCIE)
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert topology.wiring(cards) == Wiring.uniform(2, Link.HOST)


def test_a_strangers_file_is_never_taken_for_the_host_memory(tmp_path):
    with open(tmp_path / "other", "wb") as other, host_file.created(8) as ours:
        mistaken = ours._replace(path=f"/proc/{os.getpid()}/fd/{other.fileno()}")
        with pytest.raises(OSError, match="each other's processes"), mistaken.opened():
            pass


@pytest.mark.parametrize(
    ("outcome", "passed"),
    [
        (mock.Mock(wiring=Wiring(2, {(0, 1): Link.NVLINK}, ((0, 1),))), False),
        (agreement.Broken("peer memory failed"), False),
        (agreement.SEVERAL_MACHINES, None),
    ],
)
def test_verify_counts_lost_writes_as_a_fault(monkeypatch, outcome, passed):
    monkeypatch.setattr(teams, "dist", mock.Mock())
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(agreement, "connect", mock.Mock(return_value=outcome))
    monkeypatch.setattr(agreement, "disconnect", mock.Mock())
    monkeypatch.setattr(teams.devices, "gpus", lambda: [torch.device("cuda", i) for i in (0, 1)])
    monkeypatch.setattr(
        torch.multiprocessing, "spawn", lambda run, a, nprocs: [run(i, *a) for i in range(nprocs)]
    )
    assert next(teams.verify(list, torch.device("cuda:0"))).passed is passed


@pytest.mark.parametrize(
    ("ours", "fast_tokens"),
    [([5, 8, 12], 4), ([5, 23, 24], 4), ([5, 25, 10], 1), ([25, 5, 5], 0)],
)
def test_steps_are_ours_until_the_hosts_all_reduce_clearly_wins(ours, fast_tokens):
    heats = [all_reduce_race.Heat(1 << at, time, 20) for at, time in enumerate(ours)]
    assert all_reduce_race.fast_tokens(heats) == fast_tokens
