"""A vLLM server as a child process on loopback, for benchmarks and tests."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import requests
from prometheus_client.parser import text_string_to_metric_families

from inference_patches.errors import SetupError
from inference_patches.runtime import address
from inference_patches.serving.launch import HOST, LOOPBACK, SILENT

_START_SECONDS = 1800
_REPLY_SECONDS = 600
_STOP_SECONDS = 20
_PORTS, _PORT_TRIES = range(10_000, 32_768), 20


def _free_port() -> int:
    """Not one that Linux chooses: it may give that to a connection while the server loads."""
    for port in random.SystemRandom().sample(_PORTS, _PORT_TRIES):
        with contextlib.suppress(SetupError), address.claimed({"host": HOST, "port": port}):
            break
    return port  # if none would do, the server names the cause


class Drafted(NamedTuple):
    """Since the server started."""

    rounds: float
    accepted: float

    def tokens_a_round(self, earlier: "Drafted") -> float:
        return 1 + (self.accepted - earlier.accepted) / max(1, self.rounds - earlier.rounds)


class Server:
    """Starts at once, so that several can load side by side. Leaving its `with` block ends it."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        folder: Path | None = None,
    ) -> None:
        port = _free_port()
        self.url = f"http://{HOST}:{port}"
        self._log = log
        self._session = requests.Session()
        self._session.trust_env = False  # no proxy for loopback
        if key := {**os.environ, **environment}.get("VLLM_API_KEY"):
            self._session.headers["Authorization"] = f"Bearer {key}"
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*command, "--host", HOST, "--port", str(port)],
                env={**os.environ, **SILENT, **LOOPBACK, "PYTHONUNBUFFERED": "1", **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=folder or log.parent,
                start_new_session=True,
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.terminate()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_STOP_SECONDS)
        finally:  # also at a second Ctrl-C
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # its own group, with every worker
        self.process.wait()

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def route_reports(self) -> list[str]:
        return sorted(re.findall(r"Routes of rank .*", self.log()))

    def wait_until_ready(self) -> "Server":
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.RequestException):
                if self._session.get(f"{self.url}/health", timeout=5).ok:
                    return self
            time.sleep(0.5)
        errors = dict.fromkeys(re.findall(r"\w*(?:Error|Exception): .*", self.log()))
        raise SetupError("The server did not start:\n" + ("\n".join(errors) or self.log()[-2000:]))

    def metric(self, name: str) -> list[float]:
        """Its value for each set of labels."""
        text = self._session.get(f"{self.url}/metrics", timeout=_REPLY_SECONDS).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return [sample.value for sample in samples if sample.name == f"vllm:{name}"]

    def drafted(self) -> "Drafted":
        names = "num_drafts", "num_accepted_tokens"
        return Drafted(*(sum(self.metric(f"spec_decode_{name}_total")) for name in names))

    def send(self, path: str, **body: Any) -> requests.Response:
        reply = self._session.post(self.url + path, json=body, stream=True, timeout=_REPLY_SECONDS)
        if not reply.ok:
            raise SetupError(f"The server answered {reply.status_code}: {reply.text}")
        return reply

    def post(self, path: str, **body: Any) -> Any:
        return self.send(path, **body).json()

    def stream(self, path: str, **body: Any) -> Generator[Any, None, None]:
        """Closing the iterator early hangs up, which cancels the request."""
        with self.send(path, **body, stream=True) as reply:
            for line in reply.iter_lines():
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def timed_completion(self, new_tokens: int, **body: Any) -> list[tuple[float, Any]]:
        """Streams exactly `new_tokens` tokens. Returns each event's time of arrival and choice."""
        events = self.stream(
            "/v1/completions", max_tokens=new_tokens, ignore_eos=True, return_token_ids=True, **body
        )
        arrivals = [(time.perf_counter(), event["choices"][0]) for event in events]
        if (count := sum(len(choice["token_ids"]) for _, choice in arrivals)) != new_tokens:
            raise SetupError(f"The server sent {count} of {new_tokens} tokens.")
        return arrivals
