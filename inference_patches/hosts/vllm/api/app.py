"""Adds our guards, normalization and route to vLLM's FastAPI app."""

import logging
import socket
from typing import Any

from fastapi import Depends, FastAPI, Request
from starlette.responses import JSONResponse
from vllm.entrypoints.launchers import app as vllm_app
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.middleware import authenticate
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.logging_utils import UvicornAccessLogFilter
from vllm.renderers.params import TokenizeParams, apply_max_tokenize_tokens

from inference_patches import envs
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.api import errors, guards, key, page, status, streams
from inference_patches.hosts.vllm.api.requests import body
from inference_patches.runtime import address


async def _count_input_tokens(request: ResponsesRequest, raw_request: Request) -> JSONResponse:
    """Counts the prompt that `/v1/responses` would make, also where it is beyond the context."""
    state = raw_request.app.state
    serving, most = state.openai_serving_responses, state.serving_tokenization.max_tokenize_tokens
    limits = apply_max_tokenize_tokens(TokenizeParams(max_total_tokens=None), most)
    vars(request)["build_tok_params"] = lambda model_config: limits
    result, earlier = await serving._check_model(request), None
    if result is None and request.previous_response_id:
        earlier = await serving.retrieve_responses(request.previous_response_id, None, False)
        result = earlier if isinstance(earlier, ErrorResponse) else None
    if result is None:
        result = await serving._render_resolved_response_inputs(
            request, earlier, skip_mm_cache=True
        )
    if isinstance(result, ErrorResponse):
        return JSONResponse(result.model_dump(), result.error.code)
    count = len(result.engine_input["prompt_token_ids"])
    return JSONResponse({"object": "response.input_tokens", "input_tokens": count})


def _adding_routes(register: Any, options: Any, app: FastAPI, tasks: Any, *rest: Any) -> None:
    """Until vLLM takes all that clients send, and counts for the responses API."""
    app.router.dependencies.append(Depends(body.normalize))
    register(options, app, tasks, *rest)
    if "generate" in tasks:
        route = app.post(
            "/v1/responses/input_tokens", dependencies=[Depends(validate_json_request)]
        )
        route(_count_input_tokens)
        app.get("/status")(status.status)
        page.add_routes(app)
        # These come many times a second, and would bury the rest of the log.
        logging.getLogger("uvicorn.access").addFilter(
            UvicornAccessLogFilter(["/status", "/page/render"])
        )


def _adding_guards(add: Any, options: Any, app: FastAPI, *rest: Any) -> None:
    """Until vLLM checks the Host header, limits a body, and has these defaults."""
    options.enable_prompt_tokens_details = True  # which holds the count of cached tokens
    streams.keep_alive(options)
    errors.add_handlers(app)
    # The last that is added sees a request first.
    app.add_middleware(guards.BodyLimit, mebibytes=envs.max_body_mib())
    add(options, app, *rest)
    if not options.uds and not address.has_key(vars(options)) and address.is_local(vars(options)):
        names = [options.host, socket.gethostname(), *envs.allowed_hosts()]
        app.add_middleware(guards.HostCheck, names=names)


def install() -> None:
    # Until vLLM's own check guards every route, and takes Anthropic's header.
    patching.replace(authenticate, "AuthenticationMiddleware", key.KeyCheck, __name__)
    patching.wrap(vllm_app, "register_api_routers")(_adding_routes)
    patching.wrap(vllm_app, "init_entrypoints_middleware")(_adding_guards)
