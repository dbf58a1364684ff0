"""The plan: which route each layer takes, and where that is not ours, why."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from inference_patches import envs
from inference_patches.checkpoints import names
from inference_patches.checkpoints.declaration import Declared
from inference_patches.errors import SetupError
from inference_patches.formats.schemes import UNQUANTIZED, Scheme
from inference_patches.ops import gdn_projection
from inference_patches.plan import contracts
from inference_patches.plan.facts import Cards, EngineConfig, Heads, Model
from inference_patches.runtime.ranks import peer_channel

_FLAG_OFF = "its flag is off"
FOREIGN_LAYERS = "its layers are not Qwen3.5's"
DRAFT_FORMAT = "fp8"  # to which a draft's 16-bit linears are rounded. The model checks each draft.


class Route(NamedTuple):
    name: str
    reason: str | None = None  # why it is not the best one

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name

    @property
    def is_ours(self) -> bool:
        return self.name != "host"


def _choose(best: str, reason: str | None, otherwise: str = "host") -> Route:
    return Route(otherwise, reason) if reason else Route(best)


class GdnPath(Enum):
    APART = auto()  # each projection, the recurrence and the norm by itself
    FUSED_PROJECTION = auto()  # the projections in one launch
    FUSED_STEP = auto()  # and all the rest up to the output projection in a second


class GdnRoutes(NamedTuple):
    path: GdnPath
    norm: Route
    projection: Route
    recurrence: Route
    keeps_order: bool  # the norm gives a row the same bits in any batch


@dataclass(frozen=True)
class Plan:
    """A method raises where its layer has no route at all. Names are vLLM's or the files'.

    `found` holds the refusals that no config foretells, by the kind of route: a link that drops
    writes, or a loaded module that is not built as its family's are.
    """

    model: Model
    engine: EngineConfig
    found: Mapping[str, str | None] = field(default_factory=dict)

    def knowing(self, found: Mapping[str, str | None]) -> "Plan":
        return replace(self, found={**self.found, **found})

    @property
    def is_packed(self) -> bool:
        return self.engine.flags.linear and self.model.layout.declaration.is_packed

    def _format(self, layer: str) -> str | None:
        """As it is packed while it loads."""
        scheme = self.model.layout.layer_scheme(layer) if self.is_packed else None
        return scheme.format if isinstance(scheme, Scheme) else None

    def packs_beside_qkv(self, layer: str) -> bool:
        """16-bit b and a follow a quantised qkv, so that both are ours, fused or not."""
        parent, _, leaf = layer.rpartition(".")
        return leaf == "in_proj_ba" and bool(self._format(f"{parent}.in_proj_qkvz"))

    def _adopts(self, layer: str) -> bool:
        """Whether a 16-bit linear runs on our kernels, so that its bits are not cuBLAS's."""
        if names.is_vision(layer):
            return False
        if self.decoder.is_ours:
            return bool(re.search(r"\blayers\.\d|(^|\.)(fc|lm_head)$", layer))
        if ".shared_expert." in layer:
            return self.has_experts
        if self.model.text.has_hyper_connections and self.engine.flags.in_fp16:
            return bool(re.search(r"\.(linear|self)_attn\.|(^|\.)lm_head$", layer))
        return self.packs_beside_qkv(layer)

    def linear(self, layer: str, scheme: Declared | None) -> Route:
        if scheme is None:
            format = DRAFT_FORMAT if names.is_draft(layer) and self.decoder.is_ours else "fp16"
            return _choose(format, None if self._adopts(layer) else "not quantised")
        if not self.engine.flags.linear:
            return Route("host", _FLAG_OFF)
        return Route(scheme.format) if isinstance(scheme, Scheme) else Route("host", scheme)

    def attention(self, heads: Heads) -> Route:
        engine, backend = self.engine, self.engine.attention_backend
        reason = contracts.of_attention(heads, engine)
        # A CPU takes our reference, flag or not, since it can only interpret vLLM's kernel.
        if not engine.flags.attention and engine.cards is not Cards.NONE:
            reason = _FLAG_OFF
        elif backend not in (None, "TRITON_ATTN"):
            reason = f"the backend is {backend}"
        if reason and heads.cache_type.startswith("fp8") and not engine.has_newer_kernels:
            raise SetupError(
                "On a V100 only our attention reads an FP8 KV cache, an E4M3 one, and here "
                f"{reason}. Use --kv-cache-dtype auto."
            )
        return _choose(f"Volta with an {contracts.CACHE_TYPES.get(heads.cache_type)} cache", reason)

    @property
    def attention_refusal(self) -> str | None:
        """Why the model's attention layers stay vLLM's."""
        if set(self.model.text.layer_types) <= {"linear_attention"}:
            return None
        return self.attention(self.model.heads(self.engine)).reason

    def _norm_refusal(self) -> str | None:
        return self.found.get("gated norm") or contracts.of_gated_norm(self.model, self.engine)

    def _recurrence_refusal(self) -> str | None:
        return self.found.get("GDN recurrence") or contracts.of_recurrence(self.model, self.engine)

    def _row_refusal(self) -> str | None:
        if self.engine.has_lora:
            return "LoRA is on"
        if self.model.text.interleaves_qkvz:
            return "the rows are not ordered q, k, v, z"
        return self.found.get("GDN projection")

    def _projection_refusal(self, block: str) -> str | None:
        layers = f"{block}.in_proj_qkvz", f"{block}.in_proj_ba"
        qkvz, ba = (self.linear(layer, self.model.layout.layer_scheme(layer)) for layer in layers)
        if not (qkvz.is_ours and ba.is_ours):
            return self._row_refusal() or "the projections are not packed"
        return self._row_refusal() or gdn_projection.format_refusal(qkvz.name, ba.name)

    @property
    def recurrence(self) -> Route:
        """Of every GDN layer."""
        return _choose(
            "Volta",
            self._recurrence_refusal() if self.engine.flags.attention else _FLAG_OFF,
            "reference" if self.engine.cards is Cards.NONE else "host",
        )

    def gdn(self, block: str) -> GdnRoutes:
        flags = self.engine.flags
        norm = _choose(
            "one-pass",
            self.found.get("gated norm")
            or (self._norm_refusal() if flags.one_pass_norm else _FLAG_OFF),
            "host" if self.found.get("gated norm") else "unfused",
        )
        projection = _choose(
            "fused",
            self._projection_refusal(block) if flags.fused_projection else _FLAG_OFF,
            "unfused",
        )
        recurrence = self.recurrence
        keeps_order = self.decoder.is_ours or (flags.decoder and self.has_experts)
        if projection.reason:
            path = GdnPath.APART
        elif flags.fused_decode and keeps_order and not (norm.reason or recurrence.reason):
            path = GdnPath.FUSED_STEP
        else:
            path = GdnPath.FUSED_PROJECTION
        return GdnRoutes(path, norm, projection, recurrence, keeps_order)

    def _decoder_refusal(self) -> str | None:
        model, engine, flags = self.model, self.engine, self.engine.flags
        if not model.text.has_plain_gdn_stack:
            return FOREIGN_LAYERS
        variants = {
            f"it needs {envs.QUANT_LINEAR.name} and {envs.ATTENTION.name}": not flags.decoder,
            "LoRA is on": engine.has_lora,
            "weights are offloaded": engine.offloads_weights,
        }
        if reason := contracts.first(variants) or contracts.of_decoder_layer(model, engine):
            return reason
        if reason := self._row_refusal() or self._recurrence_refusal() or self._norm_refusal():
            return reason
        if not self.attention(model.heads(engine)).is_ours:
            return "attention is vLLM's"
        return self.found.get("decoder")

    @cached_property
    def decoder(self) -> Route:
        """Of all the layers: ours stands for all of a model's, or for none."""
        flags, reason = self.engine.flags, self._decoder_refusal()
        if reason and flags.batch_invariant:
            flag = envs.BATCH_INVARIANT.name
            raise SetupError(
                f"{flag}=1 needs our decoder layers, and here {reason}. Unset the flag."
            )
        if reason:
            return Route("host", reason)
        mode = " and batch-invariant" if flags.batch_invariant else ""
        return Route(f"fused{mode}") if flags.fused_decode else Route(f"unfused{mode}", _FLAG_OFF)

    @property
    def drafter(self) -> Route:
        """Of a DFlash2, whose stream would overflow FP16 in vLLM's own layers."""
        needed = f"it needs {envs.QUANT_LINEAR.name} and {envs.ATTENTION.name}"
        reason = None if self.engine.flags.decoder else needed
        if reason := reason or contracts.of_dflash2(self.model, self.engine):
            raise SetupError(
                f"On a V100 only our layers run DFlash2, and here {reason}. Take --speculation mtp."
            )
        return Route(f"DFlash2 in {DRAFT_FORMAT}")

    @property
    def embedding(self) -> Route:
        reason = "the head reads all of it" if self.model.has_tied_head else None
        return _choose("pinned host memory", reason, "on the card")

    @property
    def has_experts(self) -> bool:
        """Whether it has blocks of experts on our kernels."""
        return self.model.text.has_gdn_experts and self.engine.flags.linear

    def experts_scheme(self, block: str) -> Declared:
        return self.model.layout.stack_scheme(f"{block}.experts", "gate_proj") or UNQUANTIZED

    def experts(self, block: str) -> Route:
        scheme, engine = self.experts_scheme(block), self.engine
        if isinstance(scheme, str):
            reason = f"they are {scheme}"
        elif not (reason := contracts.of_experts(self.model, engine, scheme) or ""):
            return Route(scheme.format)
        raise SetupError(f"On a V100 only our kernels run these experts, and here {reason}.")

    def _peer_refusal(self) -> str | None:
        if self.engine.cards is Cards.NONE:
            return "a CPU has no peer memory"
        return peer_channel.size_refusal(self.engine.ranks) or self.found.get("peer memory")

    @property
    def peer_memory(self) -> Route:
        """Of a sum over several ranks."""
        return _choose("peer memory", self._peer_refusal())

    @property
    def deferral_refusal(self) -> str | None:
        """Why each block must sum its own output over the ranks, and not leave that to a norm."""
        if self.engine.stages > 1:
            return "a pipeline stage hands on whole outputs"
        if self.engine.speculation in ("eagle3", "extract_hidden_states"):
            return f"{self.engine.speculation} reads the layers' outputs"
        return None

    @property
    def all_reduce(self) -> Route:
        """Of our decoder layers, on several ranks."""
        name = "peer memory, with the norm" if self.engine.flags.fused_decode else "peer memory"
        return _choose(name, self.deferral_refusal or self._peer_refusal())

    @property
    def replaces_small_collectives(self) -> bool:
        """vLLM's own are compiled."""
        return self.engine.ranks > 1 and self.engine.flags.in_fp16

    @property
    def has_hyper_connections(self) -> bool:
        return self.model.text.has_hyper_connections and self.engine.flags.hyper_connection

    @property
    def hyper_connections(self) -> Route:
        model, engine = self.model, self.engine
        if (reason := contracts.of_hyper_connections(model, engine)) or engine.ranks == 1:
            return _choose("fused", reason)
        reason = contracts.of_sharded_hyper_connections(model, engine) or self._peer_refusal()
        return _choose(f"fused, sharded over {engine.ranks} ranks", reason, "fused, unsharded")

    @property
    def all_reduce_in_hyper_connections(self) -> Route | None:
        """Where each module also does that of the block before it."""
        model, engine = self.model, self.engine
        if not (self.has_hyper_connections and engine.ranks > 1 and engine.flags.fused_decode):
            return None
        if self.hyper_connections.reason or contracts.of_summing_hyper_connections(model, engine):
            return None
        return Route("peer memory, with the hyper-connection") if self.has_experts else None

    @property
    def uses_peer_memory(self) -> bool:
        if self.engine.ranks == 1 or self._peer_refusal():
            return False
        is_sharded = self.has_hyper_connections and not self.hyper_connections.reason
        return self.replaces_small_collectives or is_sharded
