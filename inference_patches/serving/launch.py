"""The plain `vllm serve` command that `inference-patches serve` amounts to."""

import os
import shlex
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.hosts import vllm as plugin
from inference_patches.runtime import native
from inference_patches.runtime.devices import VOLTA
from inference_patches.serving.arguments import given_options, spans_machines

Capability = tuple[int, int]
SILENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
# Without these, vLLM's ranks meet on the machine's public interface.
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass
class Launch:
    environment: dict[str, str]  # on top of the caller's
    arguments: list[str]

    def shell_line(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*settings, "vllm serve", shlex.join(self.arguments)])

    def url(self) -> str:
        options = given_options(self.arguments)
        host = options.get("--host", "")
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        scheme = "https" if "--ssl-keyfile" in options else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{options.get('--port', 8000)}"


def vllm_serve() -> list[str]:
    """This environment's `vllm serve`, even if the environment is not activated."""
    program = shutil.which(
        "vllm", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    )
    if program is None:
        raise SetupError("The `vllm` command is missing. Install this package's `vllm` extra.")
    return [program, "serve"]


def require_plugin() -> None:
    """Raise unless the server that we start would run our code."""
    plugin.require_tested_version()
    native.bindings()
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and plugin.PLUGIN_NAME not in allowed.split(","):
        raise SetupError(
            f"VLLM_PLUGINS={allowed!r} leaves this plugin out. Add {plugin.PLUGIN_NAME} to that "
            "comma-separated list, or unset it."
        )
    if notice := plugin.fork_notice():
        raise SetupError(notice)


def _chosen(flag: envs.Flag, default: bool) -> bool:
    return flag.is_on() if flag.is_set() else default


def _route_flags() -> dict[envs.Flag, bool]:
    linear, norm = _chosen(envs.QUANT_LINEAR, True), _chosen(envs.GDN_RMSNORM_ONEPASS, True)
    flags = {
        envs.QUANT_LINEAR: linear,
        envs.GDN_RMSNORM_ONEPASS: norm,
        envs.GDN_QPN8_BA_SPLIT: _chosen(envs.GDN_QPN8_BA_SPLIT, linear and norm),
        envs.ATTENTION: _chosen(envs.ATTENTION, True),
    }
    return flags | {envs.DECODE_FUSED: _chosen(envs.DECODE_FUSED, all(flags.values()))}


def routes() -> envs.Routes:
    """Those that the server will take. Raises if the user's flags conflict."""
    flags = _route_flags()
    return envs.requested_routes(lambda flag: flags.get(flag, flag.is_on()))


def _flags(gpus: Sequence[Capability]) -> dict[str, str]:
    values = _route_flags() | {envs.ANY_DEVICE: _chosen(envs.ANY_DEVICE, VOLTA not in gpus)}
    return {flag.name: str(int(on)) for flag, on in values.items() if on or flag.is_set()}


def plan(
    model: str,
    arguments: Sequence[str],
    gpus: Sequence[Capability],
    chosen: Mapping[str, str],
    settings: Mapping[str, str],
) -> Launch:
    """`chosen` holds options, with "" for a switch, and `settings` environment variables.

    Whatever the user set, in `arguments` or the environment, wins over both.
    """
    options = given_options(arguments)
    defaults = {"--host": "127.0.0.1", "--dtype": "float16", "--max-model-len": "auto", **chosen}
    if gpus and VOLTA not in gpus:
        defaults["--gdn-prefill-backend"] = "triton"  # Hopper's default needs nvcc
        if routes().attention:
            defaults["--attention-backend"] = "TRITON_ATTN"  # the one that ours replaces
    settings = SILENT | ({} if spans_machines(options) else LOOPBACK) | dict(settings)
    environment = _flags(gpus) | {name: os.environ.get(name, v) for name, v in settings.items()}
    added = [word for pair in defaults.items() if pair[0] not in options for word in pair if word]
    base_name = os.path.basename(os.path.abspath(model))
    if os.path.isdir(model) and base_name != model and "--served-model-name" not in options:
        added = ["--served-model-name", model, base_name, *added]
    return Launch(environment, [model, *added, *arguments])
