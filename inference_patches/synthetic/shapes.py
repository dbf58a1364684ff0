"""The Qwen3.8-shaped models that the writer makes."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Mixture:
    """NVFP4 experts of the MLP's width, and a shared one."""

    experts: int
    choices: int
    # With one, the model is a Flash-Next, whose other linears are 16-bit.
    indexer_budget: int | None = None


@dataclass(frozen=True)
class ModelShape:
    layers: int  # every fourth is attention, the others GDN
    hidden: int
    mlp: int
    query_heads: int
    kv_heads: int
    gdn_key_heads: int
    gdn_value_heads: int
    vocabulary: int
    context: int
    nvfp4_layers: int  # the MLPs of these first layers are NVFP4, and later ones FP8
    fp8_head: bool
    kv_cache_scheme: bool
    mixture: Mixture | None = None
    has_draft_layer: bool = False
    nvfp4_head: bool = False  # unless it is FP8


@dataclass(frozen=True)
class DrafterShape:
    """A DFlash2. Its hidden size and vocabulary are its target's."""

    layers: int
    mlp: int
    query_heads: int
    kv_heads: int
    window: int
    selector_rank: int
    target_layers: tuple[int, ...]  # whose outputs it reads


# Everything that the published mixed checkpoint has, at a size that splits over four ranks.
DEMO = ModelShape(
    layers=4,
    hidden=256,
    mlp=512,
    query_heads=4,
    kv_heads=2,
    gdn_key_heads=4,
    gdn_value_heads=8,
    vocabulary=1000,
    context=4096,
    nvfp4_layers=3,
    fp8_head=True,
    kv_cache_scheme=True,
)

# One TP4 rank's work of Qwen3.8-27B. Stock vLLM, its peer, needs a 16-bit head and KV cache.
RANK_PROXY = ModelShape(
    layers=64,
    hidden=5120,
    mlp=4352,
    query_heads=6,
    kv_heads=1,
    gdn_key_heads=4,
    gdn_value_heads=12,
    vocabulary=62080,
    context=262144,
    nvfp4_layers=56,
    fp8_head=False,
    kv_cache_scheme=False,
)

DRAFTER_PROXY = DrafterShape(
    layers=5,
    mlp=4352,
    query_heads=8,
    kv_heads=2,
    window=2048,
    selector_rank=256,
    target_layers=(5, 19, 33, 47, 61),
)

# One TP4 rank's work of Flash-Next, with a small n-gram table.
FLASH_NEXT_PROXY = replace(
    RANK_PROXY, layers=48, hidden=2560, mlp=160, mixture=Mixture(512, 10, indexer_budget=2048)
)
