"""Where a server listens, from the options of `vllm serve`."""

import errno
import socket
from collections.abc import Mapping
from typing import Any

from inference_patches.errors import SetupError

_PORT = 8000


def url(options: Mapping[str, Any]) -> str:
    """For a client on this machine."""
    host, port = str(options.get("host") or "0.0.0.0"), options.get("port", _PORT)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if options.get("ssl_certfile") else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def require_free(options: Mapping[str, Any]) -> None:
    """vLLM finds out a minute later, or shares the port with another vLLM without a word."""
    if options.get("uds") or options.get("headless"):
        return
    host, port = str(options.get("host") or ""), options.get("port", _PORT)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OverflowError:
        raise SetupError(f"--port {port} is not a port. Take one from 1024 to 65535.") from None
    except OSError as error:
        cures = {
            errno.EADDRINUSE: f"Port {port} is in use. Stop what `ss -ltnp` shows there, or give "
            "another with --port.",
            errno.EACCES: f"This user may not listen on port {port}. Take one from 1024 up.",
        }
        other = f"{host} is not an address of this machine. Give --host 127.0.0.1, or 0.0.0.0."
        raise SetupError(cures.get(error.errno or 0, other)) from None
