"""The real API server on loopback, with an engine that writes what a script says.

with ScriptedServer(checkpoint, scratch) as server:
    server.wait_until_ready().say(reply("A thought.", "An answer.", call("read", path="a")))
    server.ask("messages", stream=True).answer, server.turns[-1].prompt
"""

import base64
import contextlib
import io
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import httpx
from PIL import Image

from inference_patches.serving.server import Server
from tests.support import apis

MODEL = "scripted"
CONTEXT = 4096
STANDIN = Path(__file__).parents[1] / "standin" / "scripted"
VLLM = Path(sys.executable).with_name("vllm")
ARGUMENTS = [
    *("--dtype=float16", f"--served-model-name={MODEL}", "--reasoning-parser=qwen3"),
    *("--enable-auto-tool-choice", "--tool-call-parser=qwen3_coder"),
]
ENVIRONMENT = {
    "PYTHONPATH": str(STANDIN),
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    "VLLM_API_KEY": "",
    "VLLM_SM70_ANY_DEVICE": "1",
    "VLLM_SM70_DECODE_FUSED": "1",
}


class Turn(NamedTuple):
    """What the engine was asked."""

    prompt: str
    tokens: int
    cached: int
    images: int


class Line(NamedTuple):
    """What it writes, and how fast."""

    text: str
    prefill_seconds: float = 0
    step_seconds: float = 0
    step_tokens: int = 3


def call(name, /, **arguments):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def reply(thought="", answer="", *calls):
    return f"{thought}\n</think>\n\n" + "\n\n".join(filter(None, [answer, "\n".join(calls)]))


def png(size=(64, 64), color="red"):
    file = io.BytesIO()
    Image.new("RGB", size, color).save(file, "PNG")
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def web_server(answer):
    """On loopback. `answer(path, body)` gives the status, headers and body. Yields the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, headers, body = answer(self.path, sent)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"content-length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class ScriptedServer(Server):
    """`script` is a function from a `Turn` to a `Line` or its text."""

    def __init__(self, checkpoint, scratch, arguments=(), environment=None, context=CONTEXT):
        self.turns, self.script, self.context = [], lambda turn: reply("Hm.", "Yes."), context
        self._stack = contextlib.ExitStack()
        port = self._stack.enter_context(web_server(self._next_line))
        command = [str(VLLM), "serve", str(checkpoint), *ARGUMENTS, f"--max-model-len={context}"]
        variables = ENVIRONMENT | {"SCRIPT_URL": f"http://127.0.0.1:{port}"} | (environment or {})
        super().__init__([*command, *arguments], variables, scratch / "log")
        key = variables["VLLM_API_KEY"]
        headers = {"authorization": f"Bearer {key}"} if key else {}
        client = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=120)
        self.web = self._stack.enter_context(client)

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._stack.close()

    def _next_line(self, path, body):
        self.turns.append(turn := Turn(**json.loads(body)))
        line = self.script(turn)
        return (
            200,
            {},
            json.dumps((Line(line) if isinstance(line, str) else line)._asdict()).encode(),
        )

    def say(self, text, **pace):
        """In answer to every request from now on."""
        self.script = lambda turn: Line(text, **pace)

    def submit(self, api, **fields):
        """Returns the HTTP response to a question, with these fields in addition or instead."""
        body = json.dumps({"model": MODEL} | apis.QUESTIONS[api] | fields)
        headers = {"content-type": "application/json"}
        return self.web.post(apis.PATHS[api], content=body, headers=headers)

    def prompt(self, api, **fields):
        """As the model gets it."""
        response = self.submit(api, **fields)
        assert response.status_code == 200, response.text
        return self.turns[-1].prompt

    def ask(self, api, tools=None, **options):
        """Through the API's own Python package. `tools` are schemas, by name."""
        return apis.ask(self.url, MODEL, api, tools or {}, **options)
