"""Shares a card's memory as vLLM will. docs/design/memory.md gives the figures' sources."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inference_patches.checkpoints.footprint import Footprint

CHUNKS = (4096, 2048)
SEQUENCES = (64, 32, 16, 8)  # up to 64, a step reads each weight once
FEWEST_SEQUENCES = 4
_TOKENS_PER_SEQUENCE = 2048  # that the cache should have room for
_FIXED_BYTES = 768 << 20
_VISION_BYTES = 2560 << 20
_SAMPLER_BYTES_PER_LOGIT = 40
_ACTIVATION_BYTES_PER_WIDTH = 24


@dataclass(frozen=True)
class Budget:
    """One card's memory under one choice of settings."""

    text: Mapping[str, Any]  # the text model's config
    footprint: Footprint
    ranks: int
    granted_bytes: int  # the card's memory times --gpu-memory-utilization
    workspace_bytes: int
    kv_itemsize: int
    prefix_caching: bool
    vision: bool
    chunk: int
    sequences: int

    @property
    def weight_bytes(self) -> int:
        vision = self.footprint.vision_bytes if self.vision else 0
        return self.footprint.text_bytes + vision + self.workspace_bytes

    @property
    def working_bytes(self) -> int:
        width = self.text["hidden_size"] + (self.text.get("intermediate_size") or 0) // self.ranks
        # The streams of hyper-connections, and a copy of a token for each of its experts.
        copies = (self.text.get("hc_count") or 0) + (self.text.get("num_experts_per_tok") or 0) // 8
        width += copies * self.text["hidden_size"]
        step = (
            (_VISION_BYTES if self.vision else 0)
            + _ACTIVATION_BYTES_PER_WIDTH * width * self.chunk
            + _SAMPLER_BYTES_PER_LOGIT * self.text["vocab_size"] * self.sequences
        )
        # A start that compiles peaks about this much higher, probably for Inductor's tuning.
        embeddings = 2 * self.text["vocab_size"] * self.text["hidden_size"] // self.ranks
        return int(_FIXED_BYTES + max(step, embeddings))

    @property
    def cache_bytes(self) -> int:
        return max(0, self.granted_bytes - self.weight_bytes - self.working_bytes)

    @property
    def block_tokens(self) -> int:
        """vLLM makes a block of one attention layer large enough for one GDN layer's state."""
        return 16 * max(1, -(-self.footprint.state_bytes // (16 * self._token_layer_bytes)))

    @property
    def _token_layer_bytes(self) -> int:
        return self.footprint.kv_values * self.kv_itemsize

    def tokens_each(self, sequences: int) -> int:
        """The context that fits when this many sequences share the cache."""
        token_bytes = self._token_layer_bytes + self.footprint.index_bytes
        pages = self.cache_bytes // (self.block_tokens * token_bytes)
        layers = max(1, self.footprint.attention_layers)
        states = self.footprint.gdn_layers * (2 if self.prefix_caching else 1)
        states += self.footprint.other_states * layers
        blocks = ((pages - layers) // sequences - states) // layers  # one block is never handed out
        return max(0, blocks) * self.block_tokens

    @property
    def holds_whole_context(self) -> bool:
        return bool(self.tokens_each(1) >= self.text["max_position_embeddings"])

    @property
    def context(self) -> int:
        return int(min(self.tokens_each(1) // 1024 * 1024, self.text["max_position_embeddings"]))

    @property
    def has_room_for_its_sequences(self) -> bool:
        wanted = min(_TOKENS_PER_SEQUENCE, self.text["max_position_embeddings"])
        return bool(self.tokens_each(self.sequences) >= wanted)
