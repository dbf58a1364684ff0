"""The routes that the server will take, from its plan."""

import re
from collections import Counter

from inference_patches.checkpoints import names
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import scheme_name
from inference_patches.checkpoints.selection import Selection
from inference_patches.plan import Plan, refusals, table
from inference_patches.serving.doctor.diagnosis import Diagnosis

_OF_EXPERTS = re.compile(r".*\.mlp\.(experts\b.*|(shared_expert_)?gate)")


def _kind(layer: str) -> str:
    if names.is_vision(layer) or names.is_draft(layer):
        return "vision" if names.is_vision(layer) else "draft"
    return re.sub(r"^.*?\.\d+\.|(?<=experts\.)\d+\.", "", names.bare(layer))


def _layers(plan: Plan) -> list[dict[str, object]]:
    """The stored linears, counted by kind."""
    layout = plan.model.layout

    def runner(layer: str, module: str) -> str | None:
        if names.is_draft(layer):
            return "loaded only for MTP"
        if plan.has_experts and _OF_EXPERTS.fullmatch(layer):
            return "Volta experts"
        if plan.has_hyper_connections and "hyper_connection" in layer:
            return "hyper-connection" if plan.hyper_connections.is_ours else None
        parent, _, leaf = layer.rpartition(".")
        if leaf in ("in_proj_qkvz", "in_proj_ba") and not plan.gdn(parent).projection.reason:
            return "fused GDN projection"
        return "Volta linear" if plan.linear(layer, layout.scheme(module)).is_ours else None

    kinds = Counter(
        (_kind(layer), scheme_name(layout.scheme(module)), runner(layer, module) or "vLLM's own")
        for layer, (module, *_) in layout.linears().items()
    )
    return [
        {"kind": kind, "count": count, "stored": stored, "route": route}
        for (kind, stored, route), count in sorted(kinds.items())
    ]


def _check_attention(diagnosis: Diagnosis, plan: Plan) -> None:
    if not plan.engine.flags.attention or not plan.model.text.num_attention_heads:
        return
    if reason := plan.attention_refusal:
        message = f"vLLM's own, as {reason}. It is slow on a V100, so keep the context short."
        diagnosis.note("attention", "warning", message)
    else:
        diagnosis.note("attention", "ok", "Volta; --kv-cache-dtype fp8_e4m3 halves its cache")


def check(diagnosis: Diagnosis, plan: Plan, checkpoint: Checkpoint, chosen: Selection) -> None:
    engine, declared = plan.engine, checkpoint.declaration
    if declared.is_quantized and not engine.has_newer_kernels:
        refusals.check_quantization(declared.method, declared.is_packed, engine.flags)
    refusals.check(plan)
    diagnosis.model["layers"] = _layers(plan)
    _check_attention(diagnosis, plan)
    diagnosis.model["routes"] = table.of_model(plan, chosen.vision)
    diagnosis.note("routes", "ok", table.describe(diagnosis.model["routes"]) or "all vLLM's own")
