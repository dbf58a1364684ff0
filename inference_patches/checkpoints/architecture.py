"""The model that a config describes, as transformers builds it, held against the stored tensors."""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from inference_patches.checkpoints import names, shards
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.selection import Selection
from inference_patches.errors import CheckpointError

Sizes = dict[str, list[int] | None]  # by the tensor's bare name; None: its packing is not ours
_BELONG = "Check that config.json and the weights are of the same checkpoint."


def class_of(config: Mapping[str, Any]) -> Any:
    """None if transformers lacks the architecture."""
    import transformers  # comes with vLLM, and takes seconds

    named = (getattr(transformers, str(name), None) for name in config.get("architectures") or ())
    return next((each for each in named if getattr(each, "config_class", None)), None)


def empty_model(config: Mapping[str, Any]) -> Any:
    """With no memory behind its tensors. None if transformers lacks the architecture."""
    if (model_class := class_of(config)) is None:
        return None
    settings = copy.deepcopy({k: v for k, v in config.items() if k != "quantization_config"})
    with torch.device("meta"):
        return model_class(model_class.config_class(**settings))


def by_expert(name: str, size: torch.Size) -> Iterator[tuple[str, torch.Size]]:
    """transformers stacks a layer's experts, and most checkpoints store each by itself."""
    experts, _, leaf = name.rpartition(".")
    if not experts.endswith(".experts") or len(size) != 3:
        yield name, size
        return
    parts, (count, rows, columns) = names.FUSED.get(leaf, [leaf]), size
    for number, part in itertools.product(range(count), parts):
        yield f"{experts}.{number}.{part}.weight", torch.Size((rows // len(parts), columns))


def draft_sizes(target: Mapping[str, torch.Size], text: Any) -> dict[str, torch.Size]:
    """transformers has no draft layer. Qwen's is an attention layer between a join and a norm."""
    hidden, streams = text.hidden_size, getattr(text, "hc_count", 1)
    attention = next(name for name in target if ".self_attn." in name).partition("self_attn.")[0]
    sizes = {
        f"layers.{layer}.{name.removeprefix(attention)}": size
        for layer in range(getattr(text, "mtp_num_hidden_layers", 1))
        for name, size in target.items()
        if name.startswith(attention) and ".ple." not in name
    }
    sizes |= {n: s for n, s in target.items() if n.startswith(("norm.", "hyper_connection_mixer."))}
    joins = {"pre_fc_norm_embedding": [hidden], "pre_fc_norm_hidden": [streams * hidden]}
    if streams == 1:
        joins["fc"] = [hidden, 2 * hidden]
    else:
        joins |= {"fc_embedding": [hidden, hidden], "fc_hidden": [hidden, hidden]}
    sizes |= {f"{module}.weight": torch.Size(size) for module, size in joins.items()}
    return {f"mtp.{name}": size for name, size in sizes.items()}


def _expected(model: Any, checkpoint: Checkpoint, selection: Selection, stored: Sizes) -> Sizes:
    sizes = {names.bare(name): tensor.shape for name, tensor in model.named_parameters()}
    if checkpoint.text.has_gdn_layers and selection.draft:
        sizes |= draft_sizes(sizes, model.config.get_text_config())
    return {
        each: list(size)
        for name, whole in sizes.items()
        if selection.loads(name)
        for each, size in ([(name, whole)] if name in stored else by_expert(name, whole))
    }


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", name)


def _listed(tensors: list[str]) -> str:
    return tensors[0] + (f" and {len(tensors) - 1:,} more tensors" if tensors[1:] else "")


def _compare(checkpoint: Checkpoint, stored: Sizes, expected: Sizes, optional: set[str]) -> None:
    for name, size in stored.items():
        if size and (wanted := expected.get(name, size)) != size:
            raise CheckpointError(
                f"{name} is {size} in the checkpoint, and config.json describes {wanted}. {_BELONG}"
            )
    missing = [name for name in expected if name not in stored]
    spare = [name for name in stored if name not in expected and name not in optional]
    if not checkpoint.text.has_gdn_layers:
        # Other families may spell a tensor otherwise than transformers, or keep a draft as a layer.
        stored_kinds, expected_kinds = set(map(_kind, stored)), set(map(_kind, expected))
        if any(_kind(name) not in expected_kinds for name in spare):
            missing = [name for name in missing if _kind(name) in stored_kinds]
        has_drafts = checkpoint.text.settings.get("num_nextn_predict_layers")
        spare = [name for name in spare if _kind(name) in expected_kinds and not has_drafts]
    if missing:
        cure = "Download it again."
        if all(map(names.is_vision, missing)):
            cure = "Serve it with --language-model-only, or download it again."
        if unlisted := shards.unlisted(checkpoint.folder):
            cure = f"{shards.INDEX} leaves out {', '.join(unlisted)}: download the index again."
        raise CheckpointError(f"The checkpoint lacks {_listed(missing)}. {cure}")
    if spare:
        raise CheckpointError(
            f"The checkpoint holds {_listed(spare)}, for which the model has no place. {_BELONG}"
        )


def check(checkpoint: Checkpoint, selection: Selection, stored: Sizes) -> str | None:
    """Returns why the tensors were not compared, if so. Even then it tries to build the model."""
    try:
        model = empty_model(checkpoint.config)
    except Exception as error:  # a wrong value can end in any kind
        if checkpoint.config.get("auto_map") and not checkpoint.text.has_gdn_layers:
            return "only its own code reads this config"
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{checkpoint.folder / 'config.json'} lacks a value or has a wrong one ({reason}). "
            "Download it again."
        ) from error
    if model is None:
        return "transformers lacks its architecture"
    if not stored:
        return "they are not loaded from safetensors"
    # Buffers, and the second name of a tied weight.
    optional = set(map(names.bare, [*model.state_dict(), *dict(model.named_buffers())]))
    _compare(checkpoint, stored, _expected(model, checkpoint, selection, stored), optional)
    return None
