"""The plan that a server will follow, from the checkpoint's files and the command line."""

from collections.abc import Sequence

from inference_patches.checkpoints import audit
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.selection import Selection
from inference_patches.checkpoints.tensor_parallel import working_sizes
from inference_patches.plan import Cards, EngineConfig, Model, Plan
from inference_patches.runtime.devices import VOLTA
from inference_patches.serving import launch
from inference_patches.serving.arguments import Options


def groups(given: Options) -> int:
    """Of tensor-parallel ranks."""
    return int(given.get("pipeline_parallel_size", 1) * given.get("data_parallel_size", 1))


def ranks(checkpoint: Checkpoint, layout: Layout, given: Options, cards: int) -> int:
    most = max(1, cards * given.get("nnodes", 1) // groups(given))
    sizes = (size for size in working_sizes(checkpoint.text, layout) if size.bit_count() == 1)
    return int(given.get("tensor_parallel_size") or max(size for size in sizes if size <= most))


def plan_of(checkpoint: Checkpoint, given: Options, gpus: Sequence[launch.Capability]) -> Plan:
    layout = audit.loaded_layout(checkpoint, Selection(draft=True))
    model = Model(checkpoint.text, layout, bool(checkpoint.config.get("tie_word_embeddings")))
    cards = Cards.NONE if not gpus else Cards.VOLTA if min(gpus) <= VOLTA else Cards.NEWER
    flags = launch.feature_flags(model.text.has_hyper_connections)
    return Plan(model, EngineConfig.of(flags, cards, given))
