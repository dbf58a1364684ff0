"""Requests to a running server, whose failures come with a cause and a cure."""

import contextlib
import json
import os
from collections.abc import Generator
from typing import Any
from urllib.parse import urlsplit

import requests

from inference_patches.errors import SetupError

_CONNECT_SECONDS = 0.7
_STATUS_SECONDS = 3
_SILENT_SECONDS = 120  # a stream has a keep-alive every few seconds


def base_url(typed: str) -> str:
    """From a port, `host:port`, or any address that `Ready.` prints."""
    text = typed.strip()
    text = f"127.0.0.1:{text}" if text.isdecimal() else text
    with contextlib.suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.username is not None:
            raise SetupError("The URL holds a user's name. Give the key in VLLM_API_KEY instead.")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            port = "" if parts.port or "://" in text else ":8000"
            path = parts.path.rstrip("/").removesuffix("/v1")
            return f"{parts.scheme}://{parts.netloc}{port}{path}"
    raise SetupError(f"{typed} is neither a port nor a URL such as http://127.0.0.1:8000.")


def _message(reply: requests.Response) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(reply.json()["error"]["message"])
    return f"The server answered {reply.status_code} {reply.reason}."


class Connection:
    def __init__(self, url: str | None, key: str | None = None) -> None:
        self.url = base_url("127.0.0.1" if url is None else url)
        self.host = str(urlsplit(self.url).hostname)
        self.key = (key or os.environ.get("VLLM_API_KEY", "")).strip()
        if not self.key.isprintable():
            raise SetupError("The key holds a line break or a tab. Set VLLM_API_KEY again.")

    def _with_key(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """As `auth`, or a password in ~/.netrc would take its place."""
        if self.key:
            request.headers["Authorization"] = f"Bearer {self.key}".encode().decode("latin-1")
        return request

    def _send(self, path: str, body: Any, seconds: float) -> requests.Response:
        try:
            reply = requests.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                auth=self._with_key,
                proxies={"no_proxy": self.host},
                timeout=(_CONNECT_SECONDS, seconds),
                stream=body is not None,
                allow_redirects=False,
            )
        except requests.exceptions.SSLError:
            raise SetupError(
                f"No trusted TLS connection to {self.url}. If its certificate is your own, name "
                "the file in REQUESTS_CA_BUNDLE. If it has none, write http://."
            ) from None
        except requests.ReadTimeout:
            raise SetupError(f"The server at {self.url} does not answer. See its log.") from None
        except (requests.RequestException, ValueError):
            raise SetupError(
                f"No server answers at {self.url}. Start one with `inference-patches serve MODEL` "
                'and wait for "Ready.", or give its --port or --url.'
            ) from None
        if reply.status_code == 401:
            cause = "does not take this key" if self.key else "needs a key"
            raise SetupError(f"The server at {self.url} {cause}. Put its key in VLLM_API_KEY.")
        return reply

    def status(self) -> dict[str, Any]:
        """What hosts/vllm/api/status.py sends."""
        reply = self._send("/status", None, _STATUS_SECONDS)
        if reply.status_code == 403 or reply.status_code >= 500:
            raise SetupError(_message(reply))
        with contextlib.suppress(ValueError, TypeError):
            if {"model", "context", "totals"} <= (status := dict(reply.json())).keys():
                return status
        raise SetupError(
            f"What answers at {self.url} is not a server of this release of inference-patches. "
            "Check the --port or --url, or restart the server if you have upgraded."
        )

    def chat(self, **body: Any) -> Generator[dict[str, Any], None, None]:
        """Streams the chunks of an answer. Closing the iterator hangs up, which cancels it."""
        with self._send("/v1/chat/completions", body | {"stream": True}, _SILENT_SECONDS) as reply:
            if reply.status_code != 200:
                raise SetupError(_message(reply))
            with contextlib.suppress(requests.RequestException):
                for line in reply.iter_lines():
                    if line == b"data: [DONE]":
                        return
                    if line.startswith(b"data: "):
                        if error := (chunk := json.loads(line[6:])).get("error"):
                            raise SetupError(error["message"])
                        yield chunk
        raise SetupError("The server went away during the answer. Its log has the cause.")
