"""Addresses as users type them, and what is said when no server of ours is there."""

import socket
import subprocess
import sys

import pytest

from inference_patches import cli
from inference_patches.client import activity
from inference_patches.client.connection import base_url
from inference_patches.errors import SetupError
from tests.support.scripted import web_server

COMMANDS = [["status"], ["chat"], ["launch", "codex"]]


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("8001", "http://127.0.0.1:8001"),
        ("box", "http://box:8000"),
        (" box:81/ ", "http://box:81"),
        ("[::1]:81", "http://[::1]:81"),
        ("http://127.0.0.1:8000/v1", "http://127.0.0.1:8000"),
        ("http://127.0.0.1:8000/#chat", "http://127.0.0.1:8000"),
        ("HTTPS://box/llm/v1/", "https://box/llm"),
    ],
)
def test_addresses(typed, url):
    assert base_url(typed) == url


@pytest.mark.parametrize("typed", ["", "0", "70000", "ftp://box", "box:x", "http://me:secret@box"])
def test_what_is_no_address(typed):
    with pytest.raises(SetupError) as refusal:
        base_url(typed)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("command", COMMANDS)
def test_no_server_is_one_message_and_imports_nothing_slow(command):
    with socket.socket() as silent:  # bound, and not listening
        silent.bind(("127.0.0.1", 0))
        words = [*command, "--port", str(silent.getsockname()[1])]
        python = [sys.executable, "-X", "importtime", "-m", "inference_patches"]
        ended = subprocess.run([*python, *words], capture_output=True, text=True)
    imports = [line for line in ended.stderr.splitlines() if line.startswith("import time")]
    (message,) = set(ended.stderr.splitlines()) - set(imports)
    assert ended.returncode == 2 and "No server answers at" in message
    assert not {line.split()[-1] for line in imports} & {"torch", "vllm", "transformers", "numpy"}


@pytest.mark.parametrize(
    ("status", "body"), [(404, b"{}"), (200, b"<html>"), (200, b"[1]"), (200, b'{"ok": 1}')]
)
def test_another_program_on_the_port(status, body, capsys):
    with web_server(lambda *_: (status, {}, body)) as port:
        assert cli.main(["status", "--port", str(port)]) == 2
    assert "is not a server of" in capsys.readouterr().err


def test_rates_come_from_two_readings():
    facts = dict.fromkeys(("model", "context", "images", "speculation", "cards"))
    totals = {"running": 2, "waiting": 1, "finished": 4, "finished_tokens": 404, "cache_use": 0.5}
    totals |= {"decode_seconds": 5, "prompt_tokens": 800, "cached_tokens": 600}
    totals |= {"rounds": 200, "accepted": 300}
    earlier = facts | {"clock": 10, "totals": totals | {"generated_tokens": 440}}
    later = facts | {"clock": 10.5, "totals": totals | {"generated_tokens": 500}}
    assert activity.between(earlier, later) == facts | {
        "requests": {"running": 2, "waiting": 1, "finished": 4},
        "tokens_per_s": 120,
        "request_tokens_per_s": 80,
        "tokens_per_round": 2.5,
        "cache_hit_rate": 0.75,
        "cache_use": 0.5,
    }
    uncounted = activity.between(earlier, later | {"totals": None})
    assert uncounted == dict.fromkeys(activity.between(earlier, later))
