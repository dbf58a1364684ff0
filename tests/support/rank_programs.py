"""What the ranks of the peer channel's tests run, where a spawned process can import it."""

import contextlib
import json
import mmap
import os
import signal
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch
import torch.distributed as dist

from inference_patches.errors import PeerError
from inference_patches.ops import all_reduce_race, hc, sum2
from inference_patches.runtime.ranks import agreement, topology
from inference_patches.runtime.ranks.topology import Link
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
    is_nan = all(total.isnan().all() for at in present for total in case.results[at][:3])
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
    for hidden, tokens in ((unit, 16), (33 * unit, 1), (2560, 7)):
        weights = random_weights(hidden, 8, torch.half, team.device)
        inputs = random_inputs(tokens, hidden, torch.half, team.device)
        cases.append(trials.share_case(weights, inputs, team.channels[0].wiring))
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


def rank_one_is_killed(rank, folder, wiring):
    device = torch.device("cuda:0")
    torch.cuda.set_device(device)
    with _group(rank, 2, folder) as group:
        channel = agreement.connect(group, device, wiring)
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


def race_against_waits(team):
    """Returns the largest step that stays ours against a slow rival, and against an idle one."""
    (channel,) = team.channels
    rivals = lambda _: torch.cuda._sleep(10**8), lambda _: None
    with mock.patch.multiple(all_reduce_race, _CALLS=2, _ROUNDS=1):
        heats = [all_reduce_race.run(dist.group.WORLD, channel, rival, 5120) for rival in rivals]
    return list(map(all_reduce_race.fast_tokens, heats)), heats


def _mock_driver(
    nvlink=lambda a, b: True, writes=True, machine=lambda rank: 0, loses=(), fails=None
):
    return SimpleNamespace(**locals())


def _in_pairs(a, b):
    return a // 2 == b // 2


MACHINES = {
    "full NVLink": _mock_driver(),
    "two linked pairs": _mock_driver(_in_pairs),
    "two pairs, and one link loses writes": _mock_driver(_in_pairs, loses=[(1, 3)]),
    "NVLink loses writes": _mock_driver(loses=[(2, 3)]),
    "no peer access": _mock_driver(lambda a, b: False, writes=False),
    "two machines": _mock_driver(machine=lambda rank: rank // 2),
    "no memory on one rank": _mock_driver(fails=3),
}


def _connect_on(machine, group):
    """The real agreement and host file, with the cards and the channel mocked."""
    rank, channels = group.rank(), []

    def open_end(device, own, wiring, host):
        if rank == machine.fails:
            raise RuntimeError("the cause")
        channel = mock.Mock(rank=own, wiring=wiring, host=None)
        channel.memory.handle.return_value = bytes([rank])
        channel.map_peers.side_effect = lambda handles: setattr(channel, "cards", b"".join(handles))
        channel.close.side_effect = lambda wait_for_peers: wait_for_peers()
        assert bool(host) == bool(wiring.joined_by(Link.HOST))
        if host:
            with host.opened() as file:
                channel.host = mmap.mmap(file, 0)
            channel.host[own] = 1
        channels.append(channel)
        return channel

    def try_exchange(channel, seconds):
        assert not channel.host or channel.host[:4] == bytes([1] * 4)
        for pair in channel.wiring.joined_by(Link.NVLINK) + channel.wiring.joined_by(Link.PCIE):
            if tuple(channel.cards[end] for end in pair) in machine.loses and channel.rank in pair:
                raise RuntimeError("lost")

    def offers(a, b, capability):
        is_nvlink = capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        return machine.nvlink(a.uuid, b.uuid) if is_nvlink else machine.writes

    card = topology.Card(machine.machine(rank), rank)
    with (
        mock.patch.multiple(topology, card=lambda _: card, _driver_offers=offers),
        mock.patch.multiple(agreement, _open=open_end, _try_exchange=try_exchange),
    ):
        outcome = agreement.connect(group, torch.device("cpu"))
    assert all(channel.close.called != (channel is outcome) for channel in channels)
    if isinstance(outcome, str):
        return outcome
    return str(outcome.wiring) + "; pairs first" * bool(outcome.wiring.nvlink_pairs)


def agree_on_mock_machines(rank, folder):
    with _group(rank, 4, folder) as group:
        outcomes = {name: _connect_on(machine, group) for name, machine in MACHINES.items()}
    dist.destroy_process_group()  # gloo's threads may abort a process that exits under them
    Path(folder, str(rank)).write_text(json.dumps(outcomes))
