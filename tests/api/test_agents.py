"""Each real agent reads a file, edits it, looks at an image, runs out of context, and goes on."""

import json
import shutil

import pytest

from tests.support import agents
from tests.support.scripted import Line, ScriptedServer, call, png, reply, web_server

pytestmark = [pytest.mark.full, pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")]

# The test's tokenizer takes about a token for each letter, and the agents' instructions are long.
CONTEXT = 200_000
TASK = "Follow the plan."
OLD = "marmalade"
NEW = '<parameter name="x">长城</parameter> </function> <tool_call> ```'
SUMMARY, DONE = "So far a.xml was edited.", "The plan is done."
# The files that each turn reads, of which the last overflow the context. Codex goes on by itself
# only if that happens to its request for a summary, so it first comes close to its own limit.
LEAPS = {"claude": [6, 12], "codex": [6, 7, 8], "opencode": [6, 12]}


def read(agent, file):
    if agent == "codex":
        return call("exec_command", cmd=f"cat {file}")
    return call("Read", file_path=file) if agent == "claude" else call("read", filePath=file)


def edit(agent, file):
    if agent == "claude":
        return call("Edit", file_path=file, old_string=OLD, new_string=NEW)
    if agent == "opencode":
        return call("edit", filePath=file, oldString=OLD, newString=NEW)
    patch = f"*** Begin Patch\n*** Update File: {file}\n@@\n-{OLD}\n+{NEW}\n*** End Patch"
    return call("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND")


def plan(agent, folder, files):
    """Yields the calls of each turn. After the third, it reads until the context is full."""
    (text := folder / "a.xml").write_text(OLD + "\n")
    (image := folder / "a.png").write_bytes(png())
    yield [read(agent, str(text))]
    yield [edit(agent, str(text))]
    yield [call("view_image", path=str(image)) if agent == "codex" else read(agent, str(image))]
    for turn, count in enumerate(files):
        logs = [folder / f"{turn}-{at}.log" for at in range(count)]
        for log in logs:  # of 10,000 tokens, far more than an agent guesses
            log.write_text(f"{log.name} {'长' * 30}\n" * 100)
        yield [read(agent, str(log)) for log in logs]


@pytest.fixture(scope="module", params=[True, False], ids=["images", "images off"])
def roomy(request, checkpoint, tmp_path_factory):
    arguments = ["--sse-keep-alive-interval=1", *["--language-model-only"] * (not request.param)]
    scratch = tmp_path_factory.mktemp("agents")
    with ScriptedServer(checkpoint, scratch, arguments, context=CONTEXT) as server:
        yield server.wait_until_ready(), request.param


@pytest.mark.parametrize("agent", agents.UNATTENDED)
def test_an_agent_works_beyond_the_end_of_its_context(roomy, agent, tmp_path):
    """With images it foresees the end from the usage that it is told. Without, it is refused."""
    (server, sees), folder = roomy, tmp_path / "work"
    folder.mkdir()
    is_sudden = not sees
    calls, turns = plan(agent, folder, LEAPS[agent] if is_sudden else [2] * 20), []
    said = []
    refusals = server.log().count("prompt is too long")

    def script(turn):
        last = turn.prompt.rpartition("<|im_start|>user")[2]
        if SUMMARY in turn.prompt:
            return reply("", DONE)
        if turns and "summary" in last.lower() and "<tool_response>" not in last:
            return reply("", SUMMARY)
        turns.append(turn)
        text = reply("I need no <tool_call> yet. Or do I?", "Next.", *next(calls, ()))
        said.append(text)
        return Line(text, prefill_seconds=2.5 * (len(turns) == 2), step_tokens=20)

    server.script = script
    printed = agents.run(agent, server.url, tmp_path, TASK)
    assert DONE in printed, printed[-3000:]
    assert OLD in turns[1].prompt.rpartition("<tool_response>")[2]
    assert (folder / "a.xml").read_text() == NEW + "\n"
    assert turns[3].images == sees
    for at in (0, 2) if agent == "claude" else (0, 1, 2):  # which adds a default to its edit
        assert turns[at + 1].prompt.startswith(turns[at].prompt + said[at] + "<|im_end|>")
    assert turns[1].cached > 0.9 * turns[0].tokens
    assert turns[-1].tokens > 0.4 * CONTEXT
    assert server.log().count("prompt is too long") > refusals or not is_sudden


def test_claude_codes_own_settings_neither_win_nor_change(roomy, tmp_path):
    (server, _), asked = roomy, []
    server.say(reply("", DONE))
    (tmp_path / "work").mkdir()
    (file := tmp_path / ".claude" / "settings.json").parent.mkdir()
    with web_server(lambda path, _: (asked.append(path) or 400, {}, b"")) as port:
        theirs = {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}
        file.write_text(text := json.dumps({"model": "opus", "env": theirs}))
        assert DONE in agents.run("claude", server.url, tmp_path, TASK)
    assert not asked and file.read_text() == text
