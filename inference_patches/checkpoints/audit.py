"""All that can be known of a checkpoint before its weights load. `doctor` and the loader ask."""

from collections.abc import Callable

from inference_patches.checkpoints import architecture, documents, names, tokenizer_files
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.selection import Selection
from inference_patches.errors import CheckpointError


def loaded_layout(checkpoint: Checkpoint, selection: Selection) -> Layout:
    is_tied = checkpoint.config.get("tie_word_embeddings")
    headers = {
        name: header
        for name, header in checkpoint.headers.items()
        if selection.loads(name) and not (is_tied and names.bare(name).startswith("lm_head."))
    }
    return Layout(checkpoint.declaration, headers)


def has_draft_layer(checkpoint: Checkpoint) -> bool:
    return checkpoint.text.has_gdn_layers and any(map(names.is_draft, checkpoint.headers))


def check(checkpoint: Checkpoint, selection: Selection, warn: Callable[[str], object]) -> Layout:
    """Returns the layout of what is loaded. `warn` hears of each check that cannot be made."""
    lacks_draft = checkpoint.headers and not has_draft_layer(checkpoint)
    if selection.draft and checkpoint.text.has_gdn_layers and lacks_draft:
        raise CheckpointError(
            "MTP needs a draft layer, and this checkpoint was saved without its mtp.* tensors. "
            "Serve it with no MTP, or take a checkpoint that has them."
        )
    layout = loaded_layout(checkpoint, selection)
    layout.check()
    layout.require_volta_kernels(checkpoint.text.has_gdn_layers)
    if reason := architecture.check(checkpoint, selection, layout.sizes()):
        warn(f"Its tensors were not compared with config.json, since {reason}.")

    documents.read_object(checkpoint.folder / "generation_config.json")
    if selection.tokenizer:
        tokenizer_files.check_tokenizer(checkpoint.folder, warn)
    if selection.vision and checkpoint.text.has_gdn_layers and "vision_config" in checkpoint.config:
        tokenizer_files.check_processors(checkpoint.folder)
    return layout
