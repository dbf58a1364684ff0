"""A server of two ranks that is told to stop leaves nothing behind."""

import os
import signal
import time

import psutil
import pytest

from tests.support import newer_host, served
from tests.support.served import Server

pytestmark = pytest.mark.full

ARGUMENTS = ["-tp=2", "--distributed-executor-backend=mp", "--language-model-only"]
ON_A_GPU = [*served.SMALL, *served.NO_INDUCTOR]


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


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


@pytest.mark.parametrize("phase", ["starting", "serving"])
@pytest.mark.parametrize("stop", ["SIGTERM", "Ctrl-C"])
@pytest.mark.parametrize(
    "host",
    [
        "cpu",
        pytest.param("newer", marks=newer_host.NEEDED),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)
def test_no_process_is_left(checkpoint, tmp_path, host, stop, phase):
    serve, arguments, environment = {
        "cpu": (served.SERVE, [], served.NO_GPU),
        "newer": (newer_host.SERVE, newer_host.ARGUMENTS, newer_host.CARDLESS),
        "gpu": (served.SERVE, ON_A_GPU, served.as_v100s(2, tmp_path / "caches")),
    }[host]
    command = [*serve, str(checkpoint), *ARGUMENTS, *arguments]
    with Server(command, environment, tmp_path / "log") as server:
        if phase == "starting":
            assert wait_for(lambda: "world_size=2 rank=1" in server.log(), 600)
        else:
            request = {"prompt": [1], "max_tokens": None, "ignore_eos": True}
            events = server.wait_until_ready().stream("/v1/completions", **request)
            next(events)
        assert len(group_members(server)) >= 4  # the API server, the engine and the ranks

        if stop == "SIGTERM":
            server.process.terminate()
        else:
            os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        assert wait_for(lambda: not group_members(server), 30), group_members(server)
