"""What `verify hc` makes of its ranks' results, with the ranks mocked."""

import pytest
import torch

from inference_patches.runtime import devices
from inference_patches.suites.hc import sharding
from inference_patches.suites.support import teams
from inference_patches.suites.support.checks import Check

EXACT, WRONG, STALLED = (
    Check("bits", True, ""),
    Check("bits", False, ""),
    Check("exchange", False, ""),
)


def outcomes(monkeypatch, cards, run, index=0):
    gpus = [torch.device("cuda", at) for at in range(cards)]
    monkeypatch.setattr(devices, "gpus", lambda: gpus)
    monkeypatch.setattr(teams, "run", lambda program, ranks, cards: run(cards))
    return {check.case: check.passed for check in sharding.verify(gpus[index])}


def test_a_fault_on_any_one_card_is_a_fault(monkeypatch):
    def run(cards):
        return [[WRONG if card.index == 3 else EXACT] for card in cards]

    assert outcomes(monkeypatch, 4, run) == {"2 cards, bits": True, "4 cards, bits": False}
    assert outcomes(monkeypatch, 4, run, index=2) == {"2 cards, bits": False}
    assert outcomes(monkeypatch, 4, run, index=1) == {}


@pytest.mark.parametrize("as_processes", [EXACT, STALLED])
def test_when_streams_stall_processes_decide(monkeypatch, as_processes):
    found = outcomes(monkeypatch, 1, lambda cards: [[STALLED if len(cards) == 1 else as_processes]])
    assert found["4 streams, exchange"] is None
    assert found[f"4 processes, {as_processes.case}"] is as_processes.passed


def test_cards_without_a_channel_are_skipped(monkeypatch):
    def run(cards):
        if len(cards) > 1:
            raise teams.NoChannel("no NVLink")
        return [[EXACT]]

    assert outcomes(monkeypatch, 2, run) == {"2 cards": None, "4 streams, bits": True}
