"""Where a server listens, from the options of `vllm serve`."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any

from inference_patches import envs
from inference_patches.errors import SetupError

LOOPBACK = "127.0.0.1"
_PORT = 8000
_CLAIM = "INFERENCE_PATCHES_CLAIMED_PORT"  # hands a claim on through an exec


def url(options: Mapping[str, Any]) -> str:
    """For a client on this machine."""
    host, port = str(options.get("host") or "0.0.0.0"), options.get("port", _PORT)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if options.get("ssl_certfile") else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def _require_free(options: Mapping[str, Any]) -> None:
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


@contextlib.contextmanager
def claimed(options: Mapping[str, Any]) -> Iterator[None]:
    """Holds the port, also through an exec: a server listens only once it has loaded."""
    _require_safe(options)
    _require_free(options)
    host, port = options.get("host"), options.get("port", _PORT)
    host = LOOPBACK if host in (None, "", "0.0.0.0", "::", "localhost") else host
    name = f"inference-patches {host} {port}"
    ours = f"{name} {os.getpid()}"
    if options.get("uds") or options.get("headless") or not port or os.environ.get(_CLAIM) == ours:
        yield
        return
    # A name in Linux's abstract namespace needs no file, and goes with its process.
    with socket.socket(socket.AF_UNIX) as holder:
        try:
            holder.bind("\0" + name)
        except OSError:
            raise SetupError(
                f"Port {port} is taken by another server, which is still loading. Wait for it or "
                "stop it, or give another port with --port."
            ) from None
        holder.set_inheritable(True)
        os.environ[_CLAIM] = ours
        try:
            yield
        finally:
            os.environ.pop(_CLAIM, None)


def has_key(options: Mapping[str, Any]) -> bool:
    return any(options.get("api_key") or [os.environ.get("VLLM_API_KEY")])


def is_local(options: Mapping[str, Any]) -> bool:
    """Whether only this machine can reach it."""
    try:
        found = socket.getaddrinfo(options.get("host") or "0.0.0.0", None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(place[0]).is_loopback for *_, place in found)


def _require_safe(options: Mapping[str, Any]) -> None:
    """Also reads the server's own settings, so that a fault in them shows before the load."""
    envs.max_body_mib()
    is_guarded = options.get("uds") or options.get("headless") or has_key(options)
    if not (envs.NO_KEY.is_on() or is_guarded or is_local(options)):
        raise SetupError(
            f"--host {options.get('host')} lets anyone who reaches this machine use the server. "
            f"Set a key in VLLM_API_KEY, or, on a network that you trust, {envs.NO_KEY.name}=1."
        )
