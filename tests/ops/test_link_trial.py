import time

import psutil
import pytest
import torch
import torch.distributed as dist

from inference_patches.runtime.ranks import link_trial
from inference_patches.runtime.ranks.topology import Wiring

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")


def test_an_exchange_that_works():
    assert link_trial.run("collectives", [CPU, CPU], {}).failure is None


@pytest.mark.parametrize("spoilt", ["all_reduce", "all_gather"])
def test_a_wrong_value_fails_it(spoilt):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    collectives = dict.fromkeys(("all_reduce", "all_gather"), torch.clone)
    try:
        link_trial.try_collectives(**collectives, group=dist.group.WORLD, device=CPU)
        collectives[spoilt] = lambda own: own.index_fill(0, torch.tensor(1000), 99)
        with pytest.raises(RuntimeError, match="arrived wrong"):
            link_trial.try_collectives(**collectives, group=dist.group.WORLD, device=CPU)
    finally:
        dist.destroy_process_group()


def test_a_rank_that_fails_ends_the_trial():
    assert link_trial.run("collectives", [CPU, torch.device("cuda:99")], {}).failure == "failed"


def test_a_hang_ends_at_the_limit_and_leaves_no_process(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(link_trial, "LIMIT_SECONDS", 1)
    before, started = set(psutil.Process().children()), time.monotonic()
    failure = link_trial.run("collectives", [CPU, CPU], {"PYTHONPATH": str(tmp_path)}).failure
    assert failure == "did not finish in 1 s" and time.monotonic() - started < 60
    assert set(psutil.Process().children()) <= before


@pytest.mark.gpu
def test_on_one_card_peer_memory_works_and_nccl_refuses_a_second_rank():
    assert link_trial.run("peer memory", [GPU, GPU], {}) == (None, Wiring.uniform(2))
    assert link_trial.run("collectives", [GPU], {}).failure is None
    assert link_trial.run("collectives", [GPU, GPU], {}).failure == "failed"
