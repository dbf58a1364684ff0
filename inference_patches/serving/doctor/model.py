"""The checkpoint: its layout and routes, how it splits, and the settings that its family needs."""

import re
from collections import Counter
from collections.abc import Sequence

import torch

from inference_patches import envs
from inference_patches.checkpoints import audit, companions, names
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout, scheme_name
from inference_patches.checkpoints.selection import Selection
from inference_patches.checkpoints.tensor_parallel import splits_vision, working_sizes
from inference_patches.errors import SetupError
from inference_patches.formats.schemes import Scheme
from inference_patches.hosts import vllm as plugin
from inference_patches.hosts.vllm import release
from inference_patches.ops import attention, gdn_projection
from inference_patches.runtime.devices import VOLTA
from inference_patches.runtime.inventory import Gpu
from inference_patches.serving import arguments, launch
from inference_patches.serving.doctor import sizing
from inference_patches.serving.doctor.diagnosis import Diagnosis

_HOST = "vLLM's own"


def _has_gdn(checkpoint: Checkpoint) -> bool:
    return "linear_num_key_heads" in checkpoint.text_config


def _format(layout: Layout, modules: Sequence[str]) -> str:
    scheme = layout.scheme(modules[0])
    return scheme.format if isinstance(scheme, Scheme) else "fp16"


def _route(
    layout: Layout,
    layer: str,
    linears: dict[str, list[str]],
    routes: envs.Routes,
    our_decoder: bool,
) -> str:
    if names.is_draft(layer):
        return "loaded only for MTP"
    format = _format(layout, linears[layer])
    if not routes.linear:
        return _HOST
    if ".experts." in layer:
        return "Volta experts" if format != "fp16" or not release.keeps_its_kernels() else _HOST
    if re.search(r"hyper_connection|\.ple\.", layer) and format == "fp16":
        return _HOST if ".ple." in layer else "hyper-connection"
    if layer.endswith(("in_proj_qkvz", "in_proj_ba")):
        pair = (f"{layer.rpartition('.')[0]}.in_proj_{part}" for part in ("qkvz", "ba"))
        qkvz, ba = (_format(layout, linears.get(name, [name])) for name in pair)
        is_ours = routes.fused_projection and (qkvz != "fp16" or our_decoder)
        if is_ours and not gdn_projection.format_refusal(qkvz, ba):
            return "fused GDN projection"
        format = qkvz if format == "fp16" else format  # 16-bit b/a follows qkv/z
    is_adopted = our_decoder and not names.is_vision(layer)
    return "Volta linear" if format != "fp16" or is_adopted else _HOST


def _kind(layer: str) -> str:
    if names.is_vision(layer) or names.is_draft(layer):
        return "vision" if names.is_vision(layer) else "draft"
    return re.sub(r"^.*?\.\d+\.|(?<=experts\.)\d+\.", "", names.bare(layer))


def check_layout(
    diagnosis: Diagnosis, checkpoint: Checkpoint, selection: Selection, gpus: Sequence[Gpu]
) -> Layout:
    declared, on_volta = checkpoint.declaration, all(gpu.capability <= VOLTA for gpu in gpus)
    is_packed = declared.is_packed
    loaded = audit.check(checkpoint, selection, on_volta or not release.keeps_its_kernels())
    if on_volta and is_packed and not launch.routes().linear:
        raise SetupError("This checkpoint needs VLLM_SM70_QUANT_LINEAR, which is set to 0.")

    layout = Layout(declared, checkpoint.headers)
    linears, routes = layout.linears(), launch.routes()
    is_dense_gdn = _has_gdn(checkpoint) and not checkpoint.text_config.get("num_experts")
    is_adopted = (is_packed and is_dense_gdn) or release.is_newer_only(checkpoint.config)
    our_decoder = routes.decoder and is_adopted
    kinds = Counter(
        (
            _kind(layer),
            scheme_name(layout.scheme(modules[0])),
            _route(layout, layer, linears, routes, our_decoder),
        )
        for layer, modules in linears.items()
    )
    diagnosis.model |= {
        "layout": declared.method,
        "layers": [
            {"kind": kind, "count": count, "stored": stored, "route": route}
            for (kind, stored, route), count in sorted(kinds.items())
        ],
    }
    architecture = (checkpoint.config.get("architectures") or ["unnamed architecture"])[0]
    diagnosis.note("checkpoint", "ok", f"{architecture}, {declared.method}")
    return loaded


def check_host(diagnosis: Diagnosis, checkpoint: Checkpoint, gpus: Sequence[Gpu]) -> None:
    installed = plugin.installed_version()
    host = plugin.NEWER_VERSION if release.is_newer_only(checkpoint.config) else installed
    diagnosis.model["vllm"] = host
    if host != installed:
        cure = "`scripts/serve MODEL` installs it in an environment of its own."
        diagnosis.note("host", "fault", f"This model needs vLLM {host}, not {installed}. {cure}")
    elif host == plugin.NEWER_VERSION and not (gpus or envs.ANY_DEVICE.is_on()):
        diagnosis.note("host", "fault", f"vLLM {host} needs a GPU, and none is visible.")
    else:
        diagnosis.note("host", "ok", f"vLLM {host}")
    if "hc_count" in checkpoint.text_config:
        diagnosis.environment[envs.HC_FUSED.name] = "1"


def check_attention(diagnosis: Diagnosis, checkpoint: Checkpoint) -> None:
    text = checkpoint.text_config
    if not launch.routes().attention or "num_attention_heads" not in text:
        return
    reason = attention.refusal(torch.float16, checkpoint.head_size, kv_heads=1)
    if text.get("sliding_window") and text.get("use_sliding_window", True):
        reason = reason or "layers have a sliding window"
    if reason:
        message = f"vLLM's own, as {reason}. It is slow on a V100, so keep the context short."
        diagnosis.note("attention", "warning", message)
    else:
        diagnosis.note("attention", "ok", "Volta; --kv-cache-dtype fp8_e4m3 halves its cache")


def choose_ranks(diagnosis: Diagnosis, checkpoint: Checkpoint, layout: Layout, cards: int) -> int:
    sizes = working_sizes(checkpoint.config, layout)
    listed = ", ".join(map(str, sizes))
    for other in ("--pipeline-parallel-size", "--data-parallel-size"):
        cards //= arguments.count(diagnosis.given, other) or 1
    largest = max(size for size in sizes if size <= max(1, cards) and size.bit_count() == 1)
    ranks = arguments.count(diagnosis.given, "--tensor-parallel-size") or largest
    diagnosis.options["--tensor-parallel-size"] = str(ranks)
    diagnosis.model |= {"tensor_parallel_sizes": sizes, "tensor_parallel_size": ranks}
    if ranks in sizes:
        diagnosis.note("ranks", "ok", f"TP{ranks}; the sizes that work are {listed}")
    else:
        diagnosis.note(
            "ranks", "fault", f"The model does not split {ranks} ways. These do: {listed}."
        )
    if not splits_vision(checkpoint.config, layout, ranks):
        diagnosis.options["--mm-encoder-tp-mode"] = "data"
    return ranks


def choose_qwen_settings(diagnosis: Diagnosis, checkpoint: Checkpoint) -> None:
    """The parsers go by the chat template, since Qwen's models differ in how they call tools."""
    given, options, template = (
        diagnosis.given,
        diagnosis.options,
        companions.chat_template(checkpoint.folder),
    )
    if not str(checkpoint.config.get("model_type")).startswith("qwen"):
        return
    # Templates of models that do not think mention <think> too, but have no switch for it.
    if "<think>" in template and ("enable_thinking" in template or "<think>\\n' }}" in template):
        options["--reasoning-parser"] = "qwen3"
    if "<tool_call>" in template:
        options["--enable-auto-tool-choice"] = ""
        options["--tool-call-parser"] = "qwen3_coder" if "<function=" in template else "hermes"

    # A GDN model's state is cached at the ends of whole blocks, so a chunk must hold one.
    chunk = arguments.count(given, "--max-num-batched-tokens") or sizing.CHUNKS[-1]
    is_chunked = arguments.is_on(given, "--enable-chunked-prefill", True)
    if is_chunked and chunk >= sizing.CHUNKS[-1] and "--speculative-config" not in given:
        options["--enable-prefix-caching"] = ""
    elif release.caches_gdn_prefixes_by_default() and "--enable-prefix-caching" not in given:
        options["--no-enable-prefix-caching"] = ""
    is_speculating = "--speculative-config" in given
    if (
        is_speculating
        and arguments.is_on(given, "--enable-prefix-caching")
        and _has_gdn(checkpoint)
    ):
        message = "With prefix caching, it has corrupted GDN models' output in vLLM. "
        diagnosis.note("speculation", "warning", message + "Turn one of the two off.")
