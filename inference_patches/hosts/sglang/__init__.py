"""SGLang's entry point, and the call that asserts its route.

SGLang only logs an Exception from a plugin and then runs stock. So imports are late, and whatever
must stop the start leaves as SystemExit.
"""

import contextlib
import logging
import os
from collections.abc import Iterator

from inference_patches import envs
from inference_patches.errors import SetupError

__all__ = ["assert_route"]

PLUGIN_NAME = "inference_patches"
FLAG = envs.DSV4_QUERY_RMS_FIXED_TREE

logger = logging.getLogger("sglang.inference_patches")


@contextlib.contextmanager
def _stopping_the_start() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, SetupError) else repr(error)
        raise SystemExit(f"inference-patches cannot put {FLAG.name} in place: {cause}") from error


def register() -> None:
    """Called in every SGLang process."""
    for warning in envs.stray_flag_warnings():
        logger.warning(warning)
    with _stopping_the_start():
        if not FLAG.is_on():
            return
        from inference_patches.hosts.sglang import hooks

        hooks.install(then=_confirm)


def _confirm() -> None:
    with _stopping_the_start():
        from inference_patches.hosts.sglang import hooks

        hooks.require_in_place()
    # SGLang sets its logging up later than this, and until then only a warning is shown.
    logger.warning(
        "inference-patches: the query RMS takes the fixed tree in process %d.", os.getpid()
    )


def assert_route() -> None:
    """Raise RuntimeError unless SGLang, started from this process, takes the fixed tree."""
    if not FLAG.is_on():
        raise SetupError(
            f"{FLAG.name} is not on in this process, so SGLang would run its stock query norm. "
            "Set it to 1 here: under Ray, in the runtime_env's env_vars."
        )
    allowed = os.environ.get("SGLANG_PLUGINS")
    if allowed and PLUGIN_NAME not in map(str.strip, allowed.split(",")):
        raise SetupError(
            f"SGLANG_PLUGINS={allowed!r} leaves this plugin out. Add {PLUGIN_NAME} to that "
            "comma-separated list, or unset it."
        )
    try:
        from sglang.srt.plugins import load_plugins

        load_plugins()
    except ImportError as error:
        raise SetupError(f"SGLang's plugin loader does not import here: {error}.") from error
    except SystemExit as stop:
        raise SetupError(stop.code) from stop
    from inference_patches.hosts.sglang import hooks

    hooks.require_in_place()
