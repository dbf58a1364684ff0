"""Keeps a request's URLs away from this machine and its network.

Each address is checked as it is connected to, so neither a redirect nor a name that changes its
answer gets past.
"""

import contextvars
import functools
import ipaddress
from collections.abc import Collection
from typing import Any

import aiohttp
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_IPV4_COMPATIBLE = ipaddress.ip_network("::/96")
_is_proxied = contextvars.ContextVar("is_proxied", default=False)


class PrivateAddress(VLLMValidationError):
    def __init__(self, host: str) -> None:
        super().__init__(
            f"{host[:100]} is a private address, from which the server fetches nothing. Send a "
            "data URL, or start the server with that host in --allowed-media-domains.",
            parameter="image_url",
        )


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64 or address in _IPV4_COMPATIBLE:
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address.is_site_local:
            return False
        else:
            address = address.ipv4_mapped or address.sixtofour or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


class _Connector(aiohttp.TCPConnector):
    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__()
        self._allowed = allowed

    async def connect(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        """A proxy is the owner's choice, and may be private. What it is asked for may not."""
        _is_proxied.set(False)
        if req.proxy:
            await self._resolve_host(req.url.raw_host, req.port)
            _is_proxied.set(True)
        return await super().connect(req, *args, **kwargs)

    async def _resolve_host(self, host: str, *args: Any, **kwargs: Any) -> Any:
        found = await super()._resolve_host(host, *args, **kwargs)
        is_allowed = _is_proxied.get() or host in self._allowed
        if not is_allowed and not all(is_public(each["host"]) for each in found):
            raise PrivateAddress(host)
        return found


class _Connection(HTTPConnection):
    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__()
        self._allowed = allowed
        self._session: aiohttp.ClientSession | None = None

    async def get_async_client(self) -> aiohttp.ClientSession:
        # With no cookies, which one client's fetch would leave for another's.
        self._session = self._session or aiohttp.ClientSession(
            connector=_Connector(self._allowed), trust_env=True, cookie_jar=aiohttp.DummyCookieJar()
        )
        return self._session


@functools.cache
def connection(allowed: tuple[str, ...]) -> HTTPConnection:
    return _Connection({host.strip("[]") for host in allowed})
