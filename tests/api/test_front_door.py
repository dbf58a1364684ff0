"""`status`, `chat`, `launch` and the page's files, against the real API server."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
import sys
import time

import pytest

from inference_patches import cli
from tests.support.scripted import MODEL, reply

COMMAND = [sys.executable, "-m", "inference_patches"]


def status(server, capsys):
    assert cli.main(["status", server.url, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_status_counts_requests_and_cache_hits(server, capsys):
    before = status(server, capsys)
    for _ in range(2):
        server.prompt("chat", messages=[{"role": "user", "content": "Again. " * 50}])
    after = status(server, capsys)
    assert (after["model"], after["context"], after["cards"]) == (MODEL, server.context, [])
    assert after["requests"]["finished"] == before["requests"]["finished"] + 2
    assert 0 <= after["cache_hit_rate"] < 1 and after["tokens_per_round"] is None
    assert (
        server.web.get("/status").json()["totals"]["cached_tokens"] >= server.turns[-1].cached > 0
    )
    assert cli.main(["status", "--port", server.url.rpartition(":")[2]]) == 0
    assert f"context      {server.context:,} tokens, with images\n" in capsys.readouterr().out


def test_a_watch_shows_the_speed_of_an_open_request(server):
    server.say(reply("", "word " * 2000), step_seconds=0.05)
    question = [{"role": "user", "content": "Hello"}]
    words = [*COMMAND, "status", server.url, "--watch", "--json"]
    with contextlib.closing(server.stream("/v1/chat/completions", messages=question)) as chunks:
        next(chunks)
        with subprocess.Popen(words, stdout=subprocess.PIPE) as watch:
            reports = [json.loads(watch.stdout.readline()) for _ in range(2)]
            watch.terminate()
    assert max(report["tokens_per_s"] for report in reports) > 0


def test_a_piped_question_gets_only_its_answer_on_stdout(server):
    server.say(reply("A thought.", "Ünï\tcode"))
    words = [*COMMAND, "chat", f"{server.url}/v1", "--effort", "low", "--system", "Be brief."]
    ended = subprocess.run(words, input="Why?\n", capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "Ünï\tcode\n")
    assert re.search(r"A thought\..*first token in .* of \d+ cached", ended.stderr, re.DOTALL)
    assert all(text in server.turns[-1].prompt for text in ("Effort: low", "Be brief.", "Why?"))


def test_an_effort_that_the_model_lacks(server, capsys):
    assert cli.main(["chat", server.url, "--effort", "huge"]) == 2
    assert "none, low, medium, xhigh" in capsys.readouterr().err


@contextlib.contextmanager
def terminal(*words):
    """Yields a function that types, and returns what is shown until a text appears."""
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def typing(keys, until):
        os.write(ours, keys.encode())
        shown, deadline = b"", time.monotonic() + 120
        # The prompt turns bracketed paste on once it reads keys.
        while not re.search(until.encode(), shown, re.DOTALL):
            assert select.select([ours], [], [], max(0, deadline - time.monotonic()))[0], shown
            shown += os.read(ours, 65536)
        return shown.decode(errors="replace")

    # A shell's background job ignores Ctrl-C, and its children inherit that.
    command = ["env", "--default-signal=INT", "setsid", "--ctty", *COMMAND, *words]
    with subprocess.Popen(command, env=variables, **ends) as process:
        try:
            yield typing
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(ours), os.close(theirs)


def test_a_conversation_in_a_terminal(server):
    prompt = r"\x1b\[\?2004h"
    with terminal("chat", server.url) as typing:
        typing("", f"{MODEL}.*{prompt}")
        server.say(reply("Hm.", "Red \x1b]0;title\x07."))
        shown = typing("\x1b[200~One\ntwo\x1b[201~\r", f"cached.*{prompt}")
        assert r"Red \x1b]0;title\x07." in shown and "One\ntwo" in server.turns[-1].prompt

        server.say(reply("", "word " * 2000), step_seconds=0.05)
        typing("Three\r", "word")
        assert typing("\x03", f"first token.*{prompt}").count("word") < 1000
        server.say(reply("", "Done."))
        typing("/retry\r", f"cached.*{prompt}")
        asked = server.turns[-1].prompt
        assert "Red" in asked and asked.count("Three") == 1 and "word" not in asked

        typing("/new\r", prompt)
        typing("Four\r", f"cached.*{prompt}")
        assert "Three" not in server.turns[-1].prompt
        typing("\x04", "")


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_launch_becomes_the_agent_as_print_says(server, agent, tmp_path):
    program = tmp_path / agent
    dump = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    program.write_text(f"#!{sys.executable} -S\n{dump}\n")
    program.chmod(0o755)
    variables = {"PATH": str(tmp_path), "HOME": str(tmp_path), "VLLM_API_KEY": "s3cret"}
    theirs = ["--", "--print", "it's $HOME"]

    def run(*words):
        return subprocess.check_output(words, env=variables, cwd=tmp_path, text=True)

    arguments, environment = json.loads(
        run(*COMMAND, "launch", agent, "--url", server.url, *theirs)
    )
    line = run(*COMMAND, "launch", agent, "--url", server.url, "--print", *theirs)
    by_hand = json.loads(run("/bin/sh", "-c", line))
    assert by_hand[0] == arguments and environment.items() <= by_hand[1].items()
    assert arguments[-2:] == theirs[1:] and "s3cret" not in line + "".join(arguments)
    assert all(str(fact) in line for fact in (server.url, MODEL, server.context))
    assert list(tmp_path.iterdir()) == [program]


def test_launch_says_how_to_get_a_missing_agent(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cli.main(["launch", "codex", "--url", server.url]) == 2
    assert "npm install -g @openai/codex" in capsys.readouterr().err


def test_ready_names_the_page_which_has_all_its_files(server):
    assert re.search(rf"Ready\.\n  chat +{server.url}/\n", server.log())
    page = server.web.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    wanted, seen = set(re.findall(r'"page/([\w.]+)"', page.text)), set()
    while wanted - seen:
        seen.add(name := min(wanted - seen))
        file = server.web.get(f"/page/{name}").raise_for_status()
        wanted |= set(re.findall(r'from "\./([\w.]+)"', file.text))
    assert {"app.js", "prose.js", "layout.css"} < seen
    assert server.web.get("/page/markdown.py").status_code == 404


def test_the_server_renders_markdown_up_to_its_limit(server):
    rendered = server.web.post("/page/render", json={"text": "**a**", "whole": True}).json()
    assert rendered["settled"] == "<p><strong>a</strong></p>\n"
    assert "POST /page/render" not in server.log()
    refusal = server.web.post("/page/render", json={"text": "a" * 1_000_001, "whole": True})
    assert refusal.status_code == 400 and "1000000" in refusal.json()["error"]["message"]
