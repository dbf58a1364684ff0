"""Serves the chat page at `/`, and renders its Markdown."""

from typing import Annotated

from fastapi import Body, Depends, FastAPI, Request
from starlette.responses import FileResponse, Response
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

from inference_patches.hosts.vllm.api import errors
from inference_patches.page import STATIC, renderer

# By name, since a machine's own table of types may call a script plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {f"/page/{file.name}": file for file in STATIC.iterdir() if file.suffix in _TYPES}
_FILES["/"] = _FILES.pop("/page/index.html")
OPEN_PATHS = tuple(_FILES)  # the same for everyone, and needed to ask for the key
_HEADERS = {
    # Should markup ever pass the sanitiser, it still runs nothing and reaches no other site.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
}
_renderer = renderer.Renderer()


async def _file(request: Request) -> Response:
    file = _FILES[request.scope["route"].path]
    return FileResponse(file, headers=_HEADERS, media_type=_TYPES[file.suffix])


async def _render(
    text: Annotated[str, Body(max_length=renderer.LONGEST_TEXT)], whole: Annotated[bool, Body()]
) -> Response:
    try:
        return Response(await _renderer.render(text, whole), media_type="application/json")
    except renderer.RenderingError as error:
        return errors.response("/page/render", 422, str(error), "text")


def add_routes(app: FastAPI) -> None:
    for path in _FILES:
        app.add_api_route(path, _file, methods=["GET", "HEAD"], include_in_schema=False)
    checks = [Depends(validate_json_request)]  # which another site's form cannot pass
    app.post("/page/render", dependencies=checks, include_in_schema=False)(_render)
