"""Keeps the ranks' rendezvous off the network when they meet on loopback.

Until torch's store listens only on the address that it is given.
"""

import importlib
import socket
from typing import Any

from torch.distributed import TCPStore

from inference_patches.hosts.vllm import patching


def _store(*args: Any, **options: Any) -> TCPStore:
    if options.get("is_master") and options.get("host_name") == "127.0.0.1":
        options["master_listen_fd"] = socket.create_server(("127.0.0.1", options["port"])).detach()
    return TCPStore(*args, **options)


def confine_rendezvous() -> None:
    """torch's store has no authentication."""
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    patching.replace(rendezvous, "TCPStore", _store, __name__)
