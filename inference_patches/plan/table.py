"""A plan's routes, counted by kind of layer, as the route report counts those of a loaded model."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from inference_patches.checkpoints import names
from inference_patches.plan.routes import GdnRoutes, Plan, Route

Taken = tuple[str, Route]  # one layer's kind, and its route
Table = dict[str, dict[str, int]]  # by kind and route

_ORDER = (
    *("linear", "embedding", "drafter", "small collectives", "decoder", "all-reduce"),
    *("gated norm", "GDN projection", "GDN recurrence", "sparse attention", "attention"),
    *("experts", "experts' sum", "hyper-connection"),
)
# Stored matrices that are no linear of their own in vLLM's model.
_PARTS = re.compile(r"\.experts\b|block_inject_weight$|\.ple\.value_proj$")
_ROUTER = re.compile(r".*\.mlp\.(shared_expert_)?gate")


def count(taken: Iterable[Taken], plan: Plan) -> Table:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, route in taken:
        counts[kind][str(route)] += 1
    if plan.engine.flags.hyper_connection and "hyper-connection" not in counts:
        counts["hyper-connection"]["in this model"] = 0
    return {kind: dict(sorted(counts[kind].items())) for kind in _ORDER if kind in counts}


def describe(table: Table) -> str:
    return " | ".join(
        f"{kind}: " + ", ".join(f"{number} {route}" for route, number in routes.items())
        for kind, routes in table.items()
    )


def of_gdn(routes: GdnRoutes) -> dict[str, Route]:
    return {
        "gated norm": routes.norm,
        "GDN projection": routes.projection,
        "GDN recurrence": routes.recurrence,
    }


def of_decoder_layer(plan: Plan) -> dict[str, Route]:
    if plan.decoder.is_ours and plan.engine.ranks > 1:
        return {"decoder": plan.decoder, "all-reduce": plan.all_reduce}
    return {"decoder": plan.decoder}


def of_experts(plan: Plan, block: str) -> dict[str, Route]:
    sums = {"experts' sum": plan.peer_memory} if plan.engine.ranks > 1 else {}
    return {"experts": plan.experts(block)} | sums


def _joins_qkv(plan: Plan, layer: str) -> bool:
    """vLLM's own sparse attention runs the indexer's projection as rows of a qkv of its format."""
    block, _, leaf = layer.partition(".indexer.")
    if leaf != "index_qk_proj" or plan.engine.flags.in_fp16 or plan.engine.has_lora:
        return False
    return plan.model.layout.layer_scheme(layer) == plan.model.layout.layer_scheme(
        f"{block}.qkv_proj"
    )


def _linears(plan: Plan, layers: list[str]) -> Iterator[Route]:
    for layer in layers:
        is_our_router = plan.has_experts and _ROUTER.fullmatch(layer)
        if _PARTS.search(layer) or is_our_router or _joins_qkv(plan, layer):
            continue
        yield plan.linear(layer, plan.model.layout.layer_scheme(layer))


def _taken(plan: Plan, root: str, layer_types: list[str], linears: list[str]) -> Iterator[Taken]:
    model, engine = plan.model, plan.engine
    yield from (("linear", route) for route in _linears(plan, linears))
    if plan.replaces_small_collectives:
        yield "small collectives", plan.peer_memory
    if plan.has_hyper_connections:  # one before each block, and one after the last
        yield from [("hyper-connection", plan.hyper_connections)] * (2 * len(layer_types) + 1)
    if summing := plan.all_reduce_in_hyper_connections:
        yield from [("all-reduce", summing)] * len(layer_types)
    if not engine.flags.in_fp16:
        return
    for _ in range(len(layer_types) if model.text.has_plain_gdn_stack else 1):
        yield from of_decoder_layer(plan).items()
    for number, layer_type in enumerate(layer_types):
        layer = f"{root}.layers.{number}"
        if plan.has_experts:
            yield from of_experts(plan, f"{layer}.mlp").items()
        if layer_type == "linear_attention" and model.text.has_gdn_layers:
            yield from of_gdn(plan.gdn(f"{layer}.linear_attn")).items()
        elif "attention" in layer_type and model.text.num_attention_heads:
            yield "attention", plan.attention(model.heads(engine))
            if model.text.has_hyper_connections:
                yield "sparse attention", Route("Volta")


def _stored(plan: Plan, is_draft: bool, has_vision: bool) -> list[str]:
    """With the head, which a draft has too, and a checkpoint with a tied one does not store."""
    if not (stored := plan.model.layout.linears()):
        return []
    own = (layer for layer in stored if names.is_draft(layer) == is_draft)
    loaded = (layer for layer in own if has_vision or not names.is_vision(layer))
    return ["lm_head", *(layer for layer in loaded if names.bare(layer) != "lm_head")]


def of_model(plan: Plan, has_vision: bool) -> Table:
    taken = list(
        _taken(plan, "model", plan.model.text.layer_types, _stored(plan, False, has_vision))
    )
    if plan.engine.flags.host_embedding:
        taken.append(("embedding", plan.embedding))
    return count(taken, plan)


def of_draft(plan: Plan) -> Table:
    layer_types = ["full_attention"] * plan.model.text.mtp_num_hidden_layers
    return count(_taken(plan, "mtp", layer_types, _stored(plan, True, False)), plan)


def of_drafter(plan: Plan) -> Table:
    """`plan` is that of a DFlash2."""
    attention = "attention", plan.attention(plan.model.heads(plan.engine))
    return count([("drafter", plan.drafter), *[attention] * len(plan.model.text.layer_types)], plan)
