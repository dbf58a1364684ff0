"""A server of two ranks that is told to stop, or crashes, leaves nothing behind."""

import os
import re
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support import served
from tests.support.served import Server

pytestmark = pytest.mark.full

ARGUMENTS = ["-tp=2", "--distributed-executor-backend=mp", "--language-model-only"]


def group_members(server):
    """By process group, which an orphan keeps. A process's GPU memory ends with it."""
    members = []
    for process in psutil.process_iter(["status"]):
        try:
            is_ours = os.getpgid(process.pid) == server.process.pid
        except ProcessLookupError:
            continue
        if is_ours and process.info["status"] != psutil.STATUS_ZOMBIE:
            members.append(process)
    return members


def grandchildren(server):
    """From one listing, since a short-lived child may end between two."""
    parents = {process.pid: process.info["ppid"] for process in psutil.process_iter(["ppid"])}
    return [pid for pid, parent in parents.items() if parents.get(parent) == server.process.pid]


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def start(request, checkpoint, tmp_path):
    serve, arguments, environment = {
        "cpu": (served.SERVE, [], served.NO_GPU | served.SPAWNED),
        "gpu": (served.SERVE, served.SMALL, served.as_v100s(2, tmp_path / "caches")),
    }[request.param]
    command = [*serve, str(checkpoint), *ARGUMENTS, *arguments, f"--api-key={served.KEY}"]
    # The tests' client takes its key from the variable.
    return partial(Server, command, environment | {"VLLM_API_KEY": served.KEY}, tmp_path / "log")


def begin_a_stream(server):
    request = {"prompt": [1], "max_tokens": None, "ignore_eos": True}
    events = server.wait_until_ready().stream("/v1/completions", **request)
    next(events)
    return events


def shared_memory(server):
    """The files that its processes have mapped."""
    maps = (entry.path for member in group_members(server) for entry in member.memory_maps())
    return {Path(path) for path in maps if path.startswith("/dev/shm/") and Path(path).exists()}


# `test_start.py` and the demo's test have the two other pairs, on one rank.
@pytest.mark.parametrize(
    ("stop", "phase"),
    [("SIGTERM", "spawned"), ("Ctrl-C", "spawned"), ("Ctrl-C", "starting"), ("SIGTERM", "serving")],
)
def test_no_process_is_left(start, stop, phase):
    with start() as server:
        if phase == "spawned":  # the ranks are grandchildren, and have yet to import anything
            assert wait_for(lambda: len(grandchildren(server)) >= 2, 600)
        elif phase == "starting":
            assert wait_for(lambda: "world_size=2 rank=1" in server.log(), 600)
        else:
            _stream = begin_a_stream(server)
        assert len(group_members(server)) >= 4  # the API server, the engine and the ranks

        if stop == "SIGTERM":
            server.process.terminate()
        else:
            os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        assert wait_for(lambda: not group_members(server), 30), group_members(server)
        assert phase != "serving" or server.process.wait() == 0  # or a supervisor would restart it


@pytest.mark.parametrize("victim", ["Worker", "EngineCore"])
def test_after_a_crash_the_status_says_so_and_a_restart_answers(start, victim):
    with start() as server:
        _stream, files = begin_a_stream(server), shared_memory(server)
        next(m for m in group_members(server) if f"VLLM::{victim}" in " ".join(m.cmdline())).kill()
        assert server.process.wait(120) == 1 and "The engine died" in server.log()
        assert wait_for(lambda: not group_members(server), 30), group_members(server)
        assert files and not [file for file in files if file.exists()]
        assert served.KEY not in server.log()
    if victim == "Worker":
        with start() as server:
            begin_a_stream(server)
            summary = rf"Ready\.\n.*\n.*address +{server.url}/v1\n.*model .*\n.*tokens\n"
            summary += ".*speculation +off"
            assert re.search(summary, server.log())
