"""The API server from start to end: a free port, a summary once it answers, and a true status."""

import asyncio
import sys
from typing import Any

from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.releases import adapter
from inference_patches.plan import speculation
from inference_patches.runtime import address

_CLOSING_SECONDS = 5
_crashes: list[bool] = []  # for each call to shut the engine down, whether it had died by then


def _summary(options: Any, vllm_config: Any) -> str:
    names, drafts = options.served_model_name or [options.model], vllm_config.speculative_config
    facts = {
        "address": f"unix:{options.uds}" if options.uds else f"{address.url(vars(options))}/v1",
        "model": min(names, key=len),
        "context": f"{vllm_config.model_config.max_model_len:,} tokens",
        "speculation": speculation.describe(vars(drafts) if drafts else {}),
    }
    if not options.uds and options.host in (None, "0.0.0.0", "::"):
        facts["address"] += ", and on every other address of this machine"
    return "\n".join(["", "Ready.", *(f"  {name:13}{fact}" for name, fact in facts.items()), ""])


async def _watching(watch: Any, server: Any, engine: Any) -> None:
    # Told to stop, vLLM may wait for ever on a stream whose engine is gone.
    server.config.timeout_graceful_shutdown = engine.vllm_config.shutdown_timeout + _CLOSING_SECONDS
    shutdown = engine.shutdown

    def noting_a_crash(*args: Any, **kwargs: Any) -> Any:
        # On a signal vLLM ends the engine first, and on a crash the server.
        _crashes.append(server.should_exit and engine.errored)
        return shutdown(*args, **kwargs)

    engine.shutdown = noting_a_crash
    while not server.started:  # uvicorn has no event for it
        await asyncio.sleep(0.05)
    print(_summary(server.config.app.state.args, engine.vllm_config), flush=True)
    await watch(server, engine)


def _serving(serve: Any, options: Any) -> None:
    try:
        address.require_free(vars(options))
    except SetupError as error:
        sys.exit(str(error))
    serve(options)
    if _crashes[:1] == [True]:  # with vLLM's status of 0, a supervisor would not restart it
        sys.exit("The engine died, so the server stops. The cause is in the log above.")


def install() -> None:
    patching.wrap(sys.modules[adapter().launcher], "watchdog_loop")(_watching)
    if command := sys.modules.get("vllm.entrypoints.cli.serve"):
        patching.wrap(command.ServeSubcommand, "cmd")(_serving)
