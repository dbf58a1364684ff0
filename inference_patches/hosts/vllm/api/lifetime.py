"""The API server from start to end: a port, a summary once it answers, and a true status."""

import asyncio
import signal
import sys
import time
from typing import Any

from vllm.entrypoints.launchers import launcher
from vllm.entrypoints.launchers.api_server import entry
from vllm.exceptions import RetryableRequestError

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.api import status
from inference_patches.hosts.vllm.log import logger
from inference_patches.runtime import address, signals

_DRAINING_SECONDS = 45  # with the engine's own end, within the 60 of docs/service.md's unit
_CLOSING_SECONDS = 5
_POLL_SECONDS = 0.05
_crashes: list[bool] = []  # for each call to shut the engine down, whether it had died by then


def _summary(options: Any, vllm_config: Any) -> str:
    url, facts = address.url(vars(options)), status.facts(options, vllm_config)
    places = {"chat": f"{url}/", "address": f"{url}/v1"}
    if options.uds:
        places = {"address": f"unix:{options.uds}"}
    elif options.host in (None, "0.0.0.0", "::"):
        places["address"] += ", and on every other address of this machine"
    facts = places | facts | {"context": f"{facts['context']:,} tokens"}
    return "\n".join(["", "Ready.", *(f"  {name:13}{fact}" for name, fact in facts.items()), ""])


async def _drain(server: Any, engine: Any) -> None:
    """Takes no more requests, and lets the open ones end while the engine still runs."""
    for listener in server.servers:
        listener.close()
    for connection in list(server.server_state.connections):
        connection.shutdown()  # now if it is idle, and otherwise after its response
    requests, is_urgent = server.server_state.tasks, asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, is_urgent.set)

    async def wait(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (
            requests and time.monotonic() < deadline and not (is_urgent.is_set() or engine.errored)
        ):
            await asyncio.sleep(_POLL_SECONDS)

    seconds = engine.vllm_config.shutdown_timeout or _DRAINING_SECONDS
    if requests:
        logger.info("Open requests have %d s to end. A second signal ends them now.", seconds)
    await wait(seconds)
    # vLLM would abort them, which two of the APIs report as a finished reply.
    engine.output_processor.propagate_error(RetryableRequestError("The server is stopping."))
    is_urgent.clear()
    await wait(1)


async def _watching(watch: Any, server: Any, engine: Any) -> None:
    """Until vLLM drains before it stops its engine, and exits with an error after a crash."""
    # Told to stop, vLLM may wait for ever on a stream whose engine is gone.
    server.config.timeout_graceful_shutdown = _CLOSING_SECONDS
    shutdown, loop = engine.shutdown, asyncio.get_running_loop()

    def stopping(*args: Any, **kwargs: Any) -> Any:
        # On a signal vLLM ends the engine first, from a thread. On a crash it ends the server.
        _crashes.append(server.should_exit and engine.errored)
        if server.started and not server.should_exit:
            asyncio.run_coroutine_threadsafe(_drain(server, engine), loop).result()
        return shutdown(*args, **kwargs)

    engine.shutdown = stopping
    while not server.started:  # uvicorn has no event for it
        await asyncio.sleep(_POLL_SECONDS)
    print(_summary(server.config.app.state.args, engine.vllm_config), flush=True)
    await watch(server, engine)


def _setting_up(set_up: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM has just set a handler of its own. Until that ends a start with status 0."""
    signals.interrupt_on_stop()
    return set_up(*args, **kwargs)


def _serving(serve: Any, options: Any) -> None:
    """Until vLLM listens on loopback by default, and finds a taken port before it loads."""
    if not address.has_key(vars(options)) and not envs.NO_KEY.is_on():
        options.host = options.host or address.LOOPBACK
    try:
        with address.claimed(vars(options)):
            serve(options)
    except SetupError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except (Exception, KeyboardInterrupt):  # which vLLM may have turned into another
        if not signals.received:
            raise
        logger.info("Stopped during the start.")
    if _crashes[:1] == [True]:  # with vLLM's status of 0, a supervisor would not restart it
        sys.exit("The engine died, so the server stops. The cause is in the log above.")


def install() -> None:
    patching.wrap(launcher, "watchdog_loop")(_watching)
    if command := sys.modules.get("vllm.entrypoints.cli.serve"):
        patching.wrap(entry, "setup_server")(_setting_up)
        patching.wrap(command.ServeSubcommand, "cmd")(_serving)
