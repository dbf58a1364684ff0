"""With a key set, only health, version, metrics and the page's own files answer without it."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from inference_patches.hosts.vllm.api import page

_OPEN_PATHS = ("/health", "/version", "/metrics", "/metrics/", *page.OPEN_PATHS)
_REFUSAL = {"error": "Unauthorized"}


class KeyCheck:
    """Takes the key as OpenAI's clients send it, and as Anthropic's do."""

    def __init__(self, app: ASGIApp, tokens: list[str]) -> None:
        self.app, self._keys = app, [token.encode() for token in tokens]

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        # Starlette reads a header's bytes as Latin-1.
        return any(
            secrets.compare_digest(o.encode("latin-1"), k) for o in offered for k in self._keys
        )

    def _admits(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        # A browser asks this before it may send a key, and the CORS layer answers it.
        is_preflight = {"origin", "access-control-request-method"} <= set(headers)
        if scope.get("method") == "OPTIONS" and is_preflight:
            return True
        root = scope.get("root_path", "")
        is_open = any(scope["path"] in (path, root + path) for path in _OPEN_PATHS)
        return is_open or self._has_key(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_admitted = scope["type"] == "lifespan" or self._admits(scope)
        await (self.app if is_admitted else JSONResponse(_REFUSAL, 401))(scope, receive, send)
