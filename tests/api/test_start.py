"""What stops a start, and what a signal during one leaves behind."""

import contextlib
import os
import socket
import subprocess

import psutil
import pytest

from inference_patches.cli import main
from inference_patches.errors import SetupError
from inference_patches.runtime import address
from inference_patches.serving import server as serving
from tests.support import served
from tests.support.scripted import wait_for
from tests.support.served import Server


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def claim(monkeypatch, port):
    """Binds no address."""
    monkeypatch.setattr(address, "_require_free", lambda options: None)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def claim(**options):
        with address.claimed({"port": port, **options}):
            return True

    return claim


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_beyond_loopback_it_needs_a_key_or_the_owners_word(claim, monkeypatch, host):
    for keys in (None, [""]):
        with pytest.raises(SetupError, match=r"VLLM_API_KEY.*INFERENCE_PATCHES_NO_KEY=1"):
            claim(host=host, api_key=keys)
    assert claim(host=host, api_key=["k"]) and claim(host="localhost")
    for name, value in {"VLLM_API_KEY": "k", "INFERENCE_PATCHES_NO_KEY": "'1'"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert claim(host=host)


def test_a_wrong_limit_shows_before_the_load(claim, monkeypatch):
    monkeypatch.setenv("INFERENCE_PATCHES_MAX_BODY_MIB", "lots")
    with pytest.raises(SetupError, match="whole number of MiB"):
        claim(host="localhost")


def test_serve_refuses_an_open_host_and_a_port_whose_server_still_loads(
    claim, port, monkeypatch, capsys
):
    assert main(["serve", "./model", "--host=0.0.0.0"]) == 2
    assert "lets anyone" in capsys.readouterr().err
    with address.claimed({"host": "localhost", "port": port}):
        monkeypatch.setattr(os, "getpid", lambda: 1)  # so this is another process
        assert main(["serve", "./model", f"--port={port}"]) == 2
    assert "another server, which is still loading" in capsys.readouterr().err
    assert claim(host="localhost")


def test_a_benchmarks_server_passes_over_the_port_of_one_that_is_loading(port, monkeypatch):
    other = serving._free_port()
    monkeypatch.setattr(serving, "_PORTS", [port, other])
    monkeypatch.setattr(serving, "_PORT_TRIES", 2)
    with address.claimed({"host": "localhost", "port": port}):
        monkeypatch.setattr(os, "getpid", lambda: 1)
        assert {serving._free_port() for _ in range(20)} == {other}


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def runs(process, word):
    with contextlib.suppress(psutil.Error):
        return any(word in member.cmdline() for member in family(process))
    return False


@pytest.mark.parametrize(
    "sign",
    [
        None,
        pytest.param("This amounts to", marks=pytest.mark.full),
        pytest.param("non-default args", marks=pytest.mark.full),
        pytest.param("world_size=1", marks=pytest.mark.full),
    ],
)
def test_sigterm_during_the_start_is_a_clean_stop(checkpoint, tmp_path, sign):
    with Server(
        [*served.SERVE, str(checkpoint)], served.NO_GPU | served.SPAWNED, tmp_path / "log"
    ) as server:
        wait_for(lambda: sign in server.log() if sign else family(server.process))
        started = family(server.process)
        server.process.terminate()
        assert server.process.wait(120) == 0
        wait_for(lambda: not any(map(is_alive, started)), 30)
        assert "Traceback" not in server.log()


@pytest.mark.full
@pytest.mark.parametrize(("command", "child"), [("verify range", "serve"), ("report", "doctor")])
def test_sigterm_to_a_check_ends_what_it_started(checkpoint, tmp_path, command, child):
    with subprocess.Popen(
        [*served.COMMAND, *command.split(), str(checkpoint)],
        env=os.environ | served.NO_GPU,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            wait_for(lambda: runs(process, child))
            started = family(process)
        finally:
            process.terminate()
        assert b"Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 143
    wait_for(lambda: not any(map(is_alive, started)), 30)
