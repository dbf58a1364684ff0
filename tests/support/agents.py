"""The real Claude Code, Codex and opencode, as `inference-patches launch` starts them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.support import served
from tests.support.scripted import web_server

PINS = Path(__file__).parents[1] / "agents" / "package.json"
FOLDER = Path(sys.prefix, "agents")
# With no questions asked, in a folder that holds only the test's files.
UNATTENDED = {
    "claude": ["--allowedTools=Read,Edit", "--print"],
    "codex": ["exec", "--skip-git-repo-check", "--sandbox=workspace-write"],
    "opencode": ["run", "--title=test"],
}
SILENT = {
    **dict.fromkeys(("DO_NOT_TRACK", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"), "1"),
    **dict.fromkeys(("DISABLE_AUTOUPDATER", "OPENCODE_DISABLE_DEFAULT_PLUGINS"), "1"),
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "npm_config_offline": "true",
}


def installed():
    """Returns the folder of their commands."""
    with FileLock(FOLDER.with_suffix(".lock")):
        stamp = FOLDER / "installed"
        if not stamp.exists() or stamp.read_text() != PINS.read_text():
            FOLDER.mkdir(exist_ok=True)
            shutil.copy(PINS, FOLDER)
            subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=FOLDER, check=True)
            shutil.copy(PINS, stamp)
    return FOLDER / "node_modules" / ".bin"


def run(agent, url, home, *words):
    """In `home`/work, with nothing of the user's environment. Returns all that it printed."""
    environment = {"HOME": str(home), "PATH": f"{installed()}:{os.environ['PATH']}"}
    with web_server(lambda path, body: (403, {}, b"")) as port:  # so that no call leaves
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{port}")
        return subprocess.run(
            [*served.COMMAND, "launch", agent, f"--url={url}", "--", *UNATTENDED[agent], *words],
            env=environment | SILENT | proxies,
            cwd=home / "work",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        ).stdout
