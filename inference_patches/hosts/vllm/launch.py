"""The plain `vllm serve` command that `inference-patches serve` amounts to."""

import os
import shlex
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field

from inference_patches import envs
from inference_patches.checkpoints.tensor_parallel import read_config, working_sizes
from inference_patches.errors import SetupError
from inference_patches.hosts import vllm as plugin
from inference_patches.hosts.vllm.arguments import given_options
from inference_patches.runtime import native
from inference_patches.runtime.devices import VOLTA

Capability = tuple[int, int]
SILENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
# Without these, vLLM's ranks meet on the machine's public interface.
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass
class Launch:
    environment: dict[str, str]  # on top of the caller's
    arguments: list[str]
    notes: list[str] = field(default_factory=list)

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


def _flags(gpus: Sequence[Capability]) -> dict[str, str]:
    def chosen(flag: envs.Flag, default: bool) -> bool:
        return flag.is_on() if flag.is_set() else default

    linear, norm = chosen(envs.QUANT_LINEAR, True), chosen(envs.GDN_RMSNORM_ONEPASS, True)
    values = {
        envs.QUANT_LINEAR: linear,
        envs.GDN_RMSNORM_ONEPASS: norm,
        envs.GDN_QPN8_BA_SPLIT: chosen(envs.GDN_QPN8_BA_SPLIT, linear and norm),
        envs.ANY_DEVICE: chosen(envs.ANY_DEVICE, VOLTA not in gpus),
    }
    return {flag.name: str(int(on)) for flag, on in values.items() if on or flag.is_set()}


def _tensor_parallel_size(model: str, options: dict[str, str], gpus: Sequence[Capability]) -> int:
    if len(set(gpus)) > 1:
        raise SetupError(
            "The GPUs are of different kinds. Choose the V100s with CUDA_VISIBLE_DEVICES, or give "
            "--tensor-parallel-size."
        )
    cards = len(gpus)
    for other in ("--pipeline-parallel-size", "--data-parallel-size"):
        if (count := options.get(other, "")).isdigit():  # vLLM explains any other value
            cards //= max(1, int(count))
    if cards <= 1:
        return 1
    return working_sizes(read_config(model, options.get("--revision")), cards)[-1]


def plan(model: str, arguments: Sequence[str], gpus: Sequence[Capability]) -> Launch:
    """Whatever the user set, in `arguments` or the environment, wins over our defaults."""
    if gpus and max(gpus) < VOLTA:
        raise SetupError("The kernels need a V100 or newer, and every visible GPU is older.")
    options = given_options(arguments)
    defaults = {"--host": "127.0.0.1", "--dtype": "float16", "--max-model-len": "auto"}
    if "--tensor-parallel-size" not in options:
        defaults["--tensor-parallel-size"] = str(_tensor_parallel_size(model, options, gpus))

    notes = []
    if not gpus:
        notes.append(
            "No GPU found: the same server, hooks and packed weights run on the PyTorch "
            "references, slowly. No kernel runs."
        )
    elif VOLTA not in gpus:
        notes.append("These GPUs are not V100s. The Volta kernels work here, but batches are slow.")
        defaults["--gdn-prefill-backend"] = "triton"  # Hopper's default needs nvcc

    several_machines = options.get("--distributed-executor-backend") == "ray" or any(
        option in options for option in ("--nnodes", "--data-parallel-address")
    )
    settings = SILENT | ({} if several_machines else LOOPBACK)
    environment = _flags(gpus) | {name: os.environ.get(name, v) for name, v in settings.items()}
    added = [word for option in defaults.items() if option[0] not in options for word in option]
    return Launch(environment, [model, *added, *arguments], notes)
