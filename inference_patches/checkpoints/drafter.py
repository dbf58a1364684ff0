"""A DFlash2 drafter: a checkpoint of its own, which borrows its target's embedding and head."""

from collections.abc import Mapping
from typing import Any

from inference_patches.checkpoints import files
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.selection import Selection
from inference_patches.checkpoints.text_config import TextConfig
from inference_patches.errors import CheckpointError

ARCHITECTURE = "DFlash2DraftModel"
_CURE = "Take the DFlash2 that was made for this model, or --speculation mtp."


def sizes(config: Mapping[str, Any]) -> dict[str, list[int]]:
    """Of the tensors that its config describes."""
    own, hidden, mlp = config["dflash_config"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    taps, groups = own["conv_kernel_size"], hidden // own["conv_group_size"]
    layer = {
        **{f"self_attn.{part}_proj.weight": [keys, hidden] for part in "kv"},
        **{f"self_attn.{part}_norm.weight": [head] for part in "qk"},
        "self_attn.q_proj.weight": [queries, hidden],
        "self_attn.o_proj.weight": [hidden, queries],
        **{f"mlp.{part}_proj.weight": [mlp, hidden] for part in ("gate", "up")},
        "mlp.down_proj.weight": [hidden, mlp],
        **{f"{norm}_layernorm.weight": [hidden] for norm in ("input", "post_attention")},
    }
    for block in ("attention", "mlp"):
        layer[f"{block}_conv.base_kernel"] = [2, taps, hidden]
        layer[f"{block}_conv.kernel_projection.weight"] = [2 * taps * groups, hidden]
    codebook = [config["vocab_size"], own["selector_rank"]]
    return {
        **{
            f"layers.{n}.{k}": v
            for n in range(config["num_hidden_layers"])
            for k, v in layer.items()
        },
        "fc.weight": [hidden, hidden * len(own["target_layer_ids"])],
        "hidden_norm.weight": [hidden],
        "norm.weight": [hidden],
        "candidate_selector.predecessor_codebook": codebook,
        "candidate_selector.successor_codebook": codebook,
        "candidate_selector.hidden_projection.weight": [own["selector_rank"], hidden],
    }


def _check_target(name: str, config: Mapping[str, Any], target: TextConfig) -> None:
    layers = target.num_hidden_layers
    made_for = {
        "hidden size": (config["hidden_size"], target.hidden_size),
        "vocabulary": (config["vocab_size"], target.vocab_size),
        "number of layers": (config.get("num_target_layers", layers), layers),
    }
    for what, (wanted, found) in made_for.items():
        if wanted != found:
            raise CheckpointError(
                f"{name} drafts for a model whose {what} is {wanted}, not {found}. {_CURE}"
            )
    if (last := max(config["dflash_config"]["target_layer_ids"])) >= layers:
        raise CheckpointError(f"{name} reads layer {last}, and the model has {layers}. {_CURE}")


def _check_tensors(name: str, drafter: Checkpoint) -> None:
    """vLLM would leave a missing one uninitialised, and no draft would ever be accepted."""
    if drafter.declaration.is_quantized:
        raise CheckpointError(
            f"{name} is quantised. Take the 16-bit DFlash2, which is rounded to FP8 as it loads."
        )
    stored = {tensor: header.shape for tensor, header in drafter.headers.items()}
    expected = sizes(drafter.config)
    for tensor in sorted(stored.keys() | expected) if stored else ():
        if stored.get(tensor) != expected.get(tensor):
            raise CheckpointError(
                f"In {name}, {tensor} is {stored.get(tensor, 'missing')}, and config.json "
                f"describes {expected.get(tensor, 'none')}. Download it again."
            )


def read(speculation: Mapping[str, Any], of_target: Selection) -> Checkpoint | None:
    """The drafter that a --speculative-config names, if that is a DFlash2."""
    name = speculation.get("model")
    if not name or speculation.get("method") not in ("dflash", None) or not files.is_readable(name):
        return None
    revision, cache = speculation.get("revision"), of_target.download_dir
    if not files.read(name, revision, Selection(False, download_dir=cache)).text.is_dflash2:
        return None
    return files.read(name, revision, Selection(of_target.weights, download_dir=cache))


def check(name: str, drafter: Checkpoint, target: Checkpoint) -> None:
    try:
        _check_target(name, drafter.config, target.text)
        _check_tensors(name, drafter)
    except (*files.CONFIG_ERRORS, ValueError) as error:
        raise CheckpointError(
            f"The config.json of {name} lacks a value or has a wrong one ({error!r}). "
            "Download it again."
        ) from error
