"""What a start takes from a checkpoint. The rest of it is not judged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from inference_patches.checkpoints import names

# As --load-format names them.
SAFETENSORS_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")


@dataclass(frozen=True)
class Selection:
    weights: bool = True  # from safetensors
    vision: bool = True
    draft: bool = False
    tokenizer: bool = True
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of config.json
    quantization: str | None = None  # as --quantization gives it
    download_dir: str | None = None  # in place of the hub's cache

    def loads(self, name: str) -> bool:
        if names.is_draft(name):
            return self.draft
        return self.vision or not names.is_vision(name)


def _takes_images(options: Mapping[str, Any]) -> bool:
    limits = [(options.get("limit_mm_per_prompt") or {}).get(kind) for kind in ("image", "video")]
    counts = [limit.get("count") if isinstance(limit, dict) else limit for limit in limits]
    return not options.get("language_model_only") and counts != [0, 0]


def speculation_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """--speculative-config, with what vLLM's shorthands for it give."""
    shorthands = {"method": "method", "model": "model", "num_speculative_tokens": "tokens"}
    short = {key: options.get(f"spec_{name}") for key, name in shorthands.items()}
    given = {k.replace("-", "_"): v for k, v in (options.get("speculative_config") or {}).items()}
    return given | {key: value for key, value in short.items() if value is not None}


def of_options(model: str, options: Mapping[str, Any]) -> Selection:
    """From those of `vllm serve`, as its parser names them."""
    speculation, overrides = speculation_of(options), options.get("hf_overrides")
    is_mtp = str(speculation.get("method")).endswith("mtp")
    return Selection(
        weights=options.get("load_format", "auto") in SAFETENSORS_LOADERS,
        vision=_takes_images(options),
        draft=is_mtp and speculation.get("model") in (None, model),
        tokenizer=options.get("tokenizer") in (None, model)
        and not options.get("skip_tokenizer_init"),
        overrides=overrides if isinstance(overrides, dict) else {},
        quantization=options.get("quantization"),
        download_dir=options.get("download_dir"),
    )
