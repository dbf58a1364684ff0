"""Shares a card's memory as vLLM will. docs/design/memory.md gives the figures' sources."""

from dataclasses import dataclass

from inference_patches.checkpoints.footprint import DraftFootprint, Footprint
from inference_patches.checkpoints.text_config import TextConfig
from inference_patches.plan import depth
from inference_patches.plan.prefix_cache import state_interval

CHUNKS = (4096, 2048)
SEQUENCES = (64, 32, 16, 8)  # up to 64, a step reads each weight once
FEWEST_SEQUENCES = 4
QWENS_IMAGE_PIXELS = 1 << 24
_TOKENS_PER_SEQUENCE = 2048  # that the cache should have room for
_FIXED_BYTES = 768 << 20
_VISION_BYTES_PER_PIXEL = 160
_SAMPLER_BYTES_PER_LOGIT = 40
_ACTIVATION_BYTES_PER_WIDTH = 24
_CHUNKS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Drafts:
    """What speculation costs."""

    count: int = 0
    footprint: DraftFootprint = DraftFootprint()  # noqa: RUF009
    head_bytes: int = 0
    schedule: tuple[tuple[int, int, int], ...] = ()  # ranges of clients, and their drafts
    states: int = 0  # that a sequence keeps for them, where our recurrence does not replay them
    adaptive: depth.Drafter | None = None

    @property
    def deepest(self) -> int:
        """Of the drafter's own."""
        return (self.adaptive.block or depth.DEEPEST) if self.adaptive else self.count

    def most_rows(self, sequences: int) -> int:
        """Of one step's logits."""
        if self.adaptive:
            return max(sequences, depth.most_rows(sequences))
        ranges = self.schedule or [(1, sequences, self.count)]
        *earlier, (first, _, last_drafts) = ranges  # the last range has no end
        reached = [*earlier, (first, sequences, last_drafts)]
        return max(min(b, sequences) * (1 + drafts) for a, b, drafts in reached if a <= sequences)


@dataclass(frozen=True)
class Budget:
    """One card's memory under one choice of settings."""

    text: TextConfig
    footprint: Footprint
    ranks: int
    granted_bytes: int  # --gpu-memory-utilization of the card; with a given cache, all that is free
    workspace_bytes: int
    kv_itemsize: int
    prefix_caching: bool
    image_pixels: int  # of the largest; 0: no images
    chunk: int
    sequences: int
    drafts: Drafts
    host_embedding: bool
    given_cache_bytes: int | None = None
    given_blocks: int | None = None  # which win over the bytes
    block_multiple: int = 16

    @property
    def weight_bytes(self) -> int:
        held = self.footprint.text_bytes + self.workspace_bytes
        held += self.drafts.footprint.weight_bytes + self.drafts.head_bytes
        if self.drafts.adaptive:  # the tokens in which drafts are looked up
            held += 4 * self.sequences * self.text.max_position_embeddings
        held += self.footprint.vision_bytes if self.image_pixels else 0
        return held - (self.footprint.embedding_bytes if self.host_embedding else 0)

    @property
    def working_bytes(self) -> int:
        width = self.text.hidden_size + self.text.intermediate_size // self.ranks
        # The streams of hyper-connections, and a copy of a token for each of its experts.
        copies = self.text.hc_count + self.text.num_experts_per_tok // 8
        width += copies * self.text.hidden_size
        logits = self.text.vocab_size * self.drafts.most_rows(self.sequences)
        step = (
            _VISION_BYTES_PER_PIXEL * self.image_pixels
            + _ACTIVATION_BYTES_PER_WIDTH * width * self.chunk
            + _SAMPLER_BYTES_PER_LOGIT * logits
        )
        return int(_FIXED_BYTES + step)

    @property
    def cache_bytes(self) -> int:
        left = max(0, self.granted_bytes - self.weight_bytes - self.working_bytes)
        given = (
            self.given_blocks * self._block_bytes if self.given_blocks else self.given_cache_bytes
        )
        if given is None:
            return left
        return given if given <= left else 0

    @property
    def block_tokens(self) -> int:
        """vLLM makes a block of one attention layer large enough for one GDN layer's state."""
        state = self.footprint.state_bytes + self.drafts.count * self.footprint.history_bytes
        return self.block_multiple * max(
            1, -(-state // (self.block_multiple * self._token_layer_bytes))
        )

    @property
    def _block_bytes(self) -> int:
        token_bytes = self._token_layer_bytes + self.footprint.index_bytes
        return self.block_tokens * token_bytes * self._layers

    @property
    def _token_layer_bytes(self) -> int:
        return self.footprint.kv_values * self.kv_itemsize

    @property
    def _layers(self) -> int:
        """A block has a page in each. Other layers take whole blocks, in groups of so many."""
        return max(1, self.footprint.attention_layers + self.drafts.footprint.attention_layers)

    def _window_blocks(self, tokens: int) -> int:
        """That a drafter takes for so many tokens."""
        values = self.drafts.footprint.window_values
        groups = -(-values // (self.footprint.kv_values * self._layers))
        return groups * -(-tokens // self.block_tokens)

    def tokens_each(self, sequences: int) -> int:
        """The context that fits when this many sequences share the cache."""
        blocks = self.cache_bytes // self._block_bytes
        blocks -= 1 + self._window_blocks(_CHUNKS_IN_FLIGHT * self.chunk)  # one is never handed out
        states = (2 if self.prefix_caching else 1) + self.drafts.states
        held = states * -(-self.footprint.gdn_layers // self._layers)
        if self.footprint.other_states:
            held += self.footprint.other_states + self.drafts.states
        held += self._window_blocks(self.drafts.footprint.window + self.block_tokens)
        return max(0, blocks // sequences - held) * self.block_tokens

    def host_tokens(self, host_bytes: int) -> int:
        """That so much host memory holds for all ranks, with the states kept along them."""
        apart = state_interval(self.block_tokens)
        states = -(-self.footprint.gdn_layers // self._layers) + self.footprint.other_states
        states += self._window_blocks(self.drafts.footprint.window)
        blocks = host_bytes // (self.ranks * self._block_bytes)
        return blocks // (apart // self.block_tokens + states) * apart

    def holds(self, tokens: int) -> bool:
        return self.tokens_each(1) >= min(tokens, self.text.max_position_embeddings)

    @property
    def holds_whole_context(self) -> bool:
        return self.holds(self.text.max_position_embeddings)

    @property
    def context(self) -> int:
        return min(self.tokens_each(1) // 1024 * 1024, self.text.max_position_embeddings)

    @property
    def has_room_for_its_sequences(self) -> bool:
        wanted = min(_TOKENS_PER_SEQUENCE, self.text.max_position_embeddings)
        return self.tokens_each(self.sequences) >= wanted
