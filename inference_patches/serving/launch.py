"""The plain `vllm serve` command that `inference-patches serve` amounts to."""

import os
import shlex
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from inference_patches import envs, secret_options
from inference_patches.errors import SetupError
from inference_patches.hosts import vllm as plugin
from inference_patches.runtime import address, native
from inference_patches.runtime.devices import VOLTA
from inference_patches.serving import arguments, environment
from inference_patches.serving.arguments import CommandLine, Options

Capability = tuple[int, int]
HOST = "127.0.0.1"  # vLLM's own default is every interface
SILENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
# Without these, vLLM's ranks meet on the machine's public interface.
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass
class Launch:
    environment: dict[str, str]  # on top of the caller's
    program: str
    arguments: list[str]
    options: Options  # what the arguments amount to

    def shown_arguments(self) -> list[str]:
        """With no secret. An option that lacks its value makes vLLM stop, not serve unguarded."""
        pairs = zip(self.arguments, secret_options.by_word(self.arguments), strict=True)
        kept = [(word, secret) for word, secret in pairs if word.startswith("-") or not secret]
        return [word.partition("=")[0] if secret else word for word, secret in kept]

    def shell_line(self) -> str:
        """A secret stands as a variable, such as API_KEY, which the shell insists on."""
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        program = "vllm" if shutil.which("vllm") == self.program else self.program
        words = [*settings, shlex.quote(program), "serve"]
        for word, secret in zip(
            self.arguments, secret_options.by_word(self.arguments), strict=True
        ):
            option = word.partition("=")[0] + "=" if word.startswith("-") else ""
            words.append(f'{option}"${{{secret.upper()}:?}}"' if secret else shlex.quote(word))
        return " ".join(words)

    def url(self) -> str:
        return address.url(self.options)


def vllm_program() -> str:
    """The `vllm` command, even if its environment is not activated."""
    environment.require_vllm()
    if folder := environment.aside():
        return str(folder / "bin" / "vllm")
    program = shutil.which(
        "vllm", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    )
    if program is None:
        raise SetupError("The `vllm` command is missing. Install this package's `vllm` extra.")
    return program


def require_plugin() -> None:
    """Raise unless the server that we start would run our code."""
    environment.require_vllm()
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


def _route_flags(has_hyper_connections: bool) -> dict[envs.Flag, bool]:
    linear, norm = _chosen(envs.QUANT_LINEAR, True), _chosen(envs.GDN_RMSNORM_ONEPASS, True)
    flags = {
        envs.QUANT_LINEAR: linear,
        envs.GDN_RMSNORM_ONEPASS: norm,
        envs.GDN_QPN8_BA_SPLIT: _chosen(envs.GDN_QPN8_BA_SPLIT, linear and norm),
        envs.ATTENTION: _chosen(envs.ATTENTION, True),
    }
    return flags | {
        envs.DECODE_FUSED: _chosen(envs.DECODE_FUSED, all(flags.values())),
        envs.BATCH_INVARIANT: envs.BATCH_INVARIANT.is_on(),
        envs.HC_FUSED: _chosen(envs.HC_FUSED, has_hyper_connections),
        envs.HOST_EMBEDDING: envs.HOST_EMBEDDING.is_on(),
    }


def feature_flags(has_hyper_connections: bool = False) -> envs.FeatureFlags:
    """Those that the server will take. Raises if the user's flags conflict."""
    return envs.feature_flags(_route_flags(has_hyper_connections).__getitem__)


def admits_any_device(gpus: Sequence[Capability]) -> bool:
    return _chosen(envs.ANY_DEVICE, VOLTA not in gpus)


def variables(
    gpus: Sequence[Capability], has_hyper_connections: bool, given: Options
) -> dict[str, str]:
    """Where the user has set one, with that value."""
    flags = _route_flags(has_hyper_connections) | {envs.ANY_DEVICE: admits_any_device(gpus)}
    settings = SILENT if arguments.spans_machines(given) else SILENT | LOOPBACK
    if folder := environment.aside():
        settings = settings | {"PYTHONPATH": str(folder)}
    ours = {flag.name: str(int(on)) for flag, on in flags.items() if on or flag.is_set()}
    return ours | {name: os.environ.get(name, value) for name, value in settings.items()}


def _defaults(model: str, gpus: Sequence[Capability]) -> dict[str, object]:
    defaults: dict[str, object] = {}
    base_name = os.path.basename(os.path.abspath(model))
    if os.path.isdir(model) and base_name != model:
        defaults["served_model_name"] = [model, base_name]
    defaults |= {"host": HOST, "dtype": "float16", "max_model_len": "auto"}
    if gpus and VOLTA not in gpus:
        defaults["gdn_prefill_backend"] = "triton"  # Hopper's default needs nvcc
    return defaults


def compose(
    line: CommandLine,
    gpus: Sequence[Capability],
    chosen: Options,
    settings: Mapping[str, str],
) -> Launch:
    """The user's `line` wins over the `chosen` options. `settings` are environment variables."""
    model = str(line.model)
    defaults = _defaults(model, gpus) | dict(chosen)
    added = {name: value for name, value in defaults.items() if name not in line.options}
    words, options = [*arguments.words_of(added), *line.words], added | dict(line.options)
    if line.words:
        options = dict(arguments.read(words, is_whole=True).options)
    return Launch(dict(settings), vllm_program(), [model, *words], options)
