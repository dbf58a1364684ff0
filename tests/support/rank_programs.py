"""What the ranks of the peer channel's tests run, where a spawned process can import it."""

import contextlib
import json
import os
import signal
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from inference_patches.errors import PeerError
from inference_patches.ops import all_reduce, hc, sum2
from inference_patches.runtime.ranks import agreement, topology
from inference_patches.suites.decode import ranks
from inference_patches.suites.hc import trials
from inference_patches.suites.support import timing
from tests.support.hyper_connection import random_inputs, random_weights

PATIENCE = 1.5


def _error_of(call):
    try:
        call()
    except PeerError as error:
        return str(error)


def _module_graphs(team):
    hc.prepare(team.device)
    weights = random_weights(2560, 320, torch.half, team.device)
    inputs = random_inputs(1, 2560, torch.half, team.device)
    outputs = [hc.allocate(weights, inputs) for _ in team.channels]
    calls = [
        partial(hc.mix_into, out, weights, inputs, c)
        for out, c in zip(outputs, team.channels, strict=True)
    ]
    for channel in team.channels:
        channel.set_patience(PATIENCE)
    return SimpleNamespace(
        graphs=list(map(timing.capture, calls)),
        outputs=outputs,
        alive=calls,
        expected=hc.mix(weights, inputs).mixed,
    )


def last_rank_is_late(team, delay):
    """On streams. Returns each rank's error, whether its output is right, and the time taken."""
    module = _module_graphs(team)
    team.meet()
    start, fences = time.monotonic(), []
    for channel, graph, (stream, _) in zip(team.channels, module.graphs, team.streams, strict=True):
        time.sleep(delay * (channel.rank == team.ranks - 1))
        with torch.cuda.stream(stream):
            for _ in range(20):
                graph.replay()
            fences.append(channel.fence())
    errors = [_error_of(wait) for wait in fences]
    seconds = time.monotonic() - start
    return errors, [out.mixed.equal(module.expected) for out in module.outputs], seconds


def all_reduce_without_rank_two(team):
    """Returns the others' errors, whether their results are NaN, and the time taken."""
    all_reduce.prepare(team.device)
    case, present = ranks.Case(team, 40, 5120), (0, 1, 3)
    graphs = {at: timing.capture(*case.calls[at]) for at in present}
    for channel in team.channels:
        channel.set_patience(PATIENCE)
    start, fences = time.monotonic(), []
    for at, graph in graphs.items():
        with torch.cuda.stream(team.streams[at][0]):
            graph.replay()
            fences.append(team.channels[at].fence())
    errors = [_error_of(wait) for wait in fences]
    team.meet()
    is_nan = all(result.isnan().all() for at in present for result in case.results[at])
    return errors, is_nan, time.monotonic() - start


def error_behind_a_stuck_stream(team):
    """Returns the error, and whether it came while the stream was still busy."""
    module = _module_graphs(team)
    torch.cuda._sleep(1)
    team.meet()
    with torch.cuda.stream(team.streams[0][0]):
        module.graphs[0].replay()
        torch.cuda._sleep(12 * 10**9)  # cycles, in place of a collective that waits for ever
        wait = team.channels[0].fence()
    return _error_of(wait), not team.streams[0][0].query()


def odd_sizes(team):
    """Returns how many values differ from the unsharded module's and from FP64 sums."""
    hc.prepare(team.device)
    sum2.prepare(team.device)
    unit, cases = 8 * team.ranks, []
    for hidden, lowrank, tokens in ((unit, unit, 1), (8192, 3 * unit, 8), (33 * unit, 320, 5)):
        weights = random_weights(hidden, lowrank, torch.half, team.device, shared_norm=tokens == 5)
        cases.append(
            trials.module_case(weights, random_inputs(tokens, hidden, torch.half, team.device))
        )
    for values in (8, 520, 32768):
        addends = torch.empty(team.ranks, 2, values, dtype=torch.half, device=team.device).normal_()
        case = trials.sum2_case(addends)
        # Four FP16 values of this size add up exactly in FP32 all but always, and here in FP64.
        case.expected = lambda a=addends: [a.double().sum(1).half().double().sum(0).float().half()]
        cases.append(case)
    trial = trials.Trial(team, cases)
    team.meet()
    team.replay(trial.graphs)
    team.meet()
    return trial.take_wrong_count(), team.channels[0].bytes


@contextlib.contextmanager
def _group(rank, ranks, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    yield dist.group.WORLD


def rank_one_is_killed(rank, folder):
    device = torch.device("cuda:0")
    torch.cuda.set_device(device)
    with _group(rank, 2, folder) as group:
        channel = agreement.connect(group, device)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(2)
        channel.set_patience(PATIENCE)
        a, out = torch.ones(2, 64, dtype=torch.half, device=device)
        start = time.monotonic()
        sum2.sum2_into(out, a, a, channel)
        outcome = [_error_of(channel.fence()), bool(out.isnan().all()), time.monotonic() - start]
        agreement.disconnect(group, channel)
        Path(folder, "outcome").write_text(json.dumps(outcome))


MACHINES = {
    "full NVLink": {},
    "two linked pairs": {"linked": lambda a, b: a.uuid // 2 == b.uuid // 2},
    "PCIe only": {"linked": lambda a, b: False},
    "two machines": {"machine": lambda rank: rank // 2},
    "no memory on one rank": {"fails": ("_open", 3)},
    "writes lost on one rank": {"fails": ("_try_exchange", 2)},
}


def agree_on_mock_machines(rank, folder):
    """The real agreement over gloo, with the cards and the channel mocked."""
    outcomes = {}
    with _group(rank, 4, folder) as group:
        for name, machine in MACHINES.items():
            channel = mock.Mock(**{"memory.handle.return_value": bytes([rank])})
            steps = {
                "_open": mock.Mock(return_value=channel),
                "_try_exchange": mock.Mock(return_value=None),
            }
            step, failing_rank = machine.get("fails", (None, None))
            if rank == failing_rank:
                steps[step].side_effect = RuntimeError("the cause")
            channel.map_peers.return_value = None
            channel.close.side_effect = lambda wait_for_peers: wait_for_peers()
            card = topology.Card(machine.get("machine", lambda rank: 0)(rank), rank)
            linked = machine.get("linked", lambda a, b: True)
            with (
                mock.patch.multiple(topology, card=mock.Mock(return_value=card), has_nvlink=linked),
                mock.patch.multiple(agreement, **steps),
            ):
                outcome = agreement.connect(group, torch.device("cpu"))
            leaked = steps["_open"].called and step != "_open" and not channel.close.called
            outcomes[name] = "channel" if outcome is channel else outcome + " LEAKED" * leaked
    dist.destroy_process_group()  # gloo's threads may abort a process that exits under them
    Path(folder, str(rank)).write_text(json.dumps(outcomes))
