"""What is refused before a request is read: another site's name, and a body that is too large."""

import ipaddress
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inference_patches import envs
from inference_patches.hosts.vllm.api import errors

# No web site can have these names.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


def _name(host: str) -> str:
    """Without its port."""
    host = host.strip().lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.removesuffix(".")


def _is_an_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class HostCheck:
    """By DNS rebinding a web page reaches a loopback server, but under its own site's name."""

    def __init__(self, app: ASGIApp, names: Collection[str]) -> None:
        self.app, self._names = app, {"", *_LOCAL_NAMES, *map(_name, names)}

    def _admits(self, name: str) -> bool:
        is_named = name in self._names or "*" in self._names
        return is_named or name.endswith(".localhost") or _is_an_address(name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(_name(Headers(scope=scope).get("host", ""))):
            return await self.app(scope, receive, send)
        message = (
            "This server has no key, so it answers only to localhost and to addresses. Behind a "
            f"proxy, set VLLM_API_KEY, or put the proxy's name in {envs.ALLOWED_HOSTS}."
        )
        await errors.response(scope["path"], 403, message, "Host")(scope, receive, send)


class BodyLimit:
    """Starlette's also counts a body that comes in chunks, but its refusal names no cure."""

    def __init__(self, app: ASGIApp, mebibytes: int) -> None:
        self._mebibytes = mebibytes
        self._limited = RequestBodyLimitMiddleware(app, mebibytes << 20)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_refused = False

        async def explaining(message: Message) -> None:
            nonlocal is_refused
            if message["type"] == "http.response.start" and message["status"] == 413:
                is_refused = True
                cause = (
                    f"The request is too large: the limit is {self._mebibytes} MiB. Send fewer or "
                    f"smaller images, or start the server with a higher {envs.MAX_BODY_MIB}."
                )
                await errors.response(scope["path"], 413, cause)(scope, receive, send)
            elif not is_refused:
                await send(message)

        await self._limited(scope, receive, explaining)
