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

    def loads(self, name: str) -> bool:
        if names.is_draft(name):
            return self.draft
        return self.vision or not names.is_vision(name)


def _takes_images(arguments: Any) -> bool:
    limits = [(arguments.limit_mm_per_prompt or {}).get(kind) for kind in ("image", "video")]
    counts = [limit.get("count") if isinstance(limit, dict) else limit for limit in limits]
    return not arguments.language_model_only and counts != [0, 0]


def _takes_own_draft(arguments: Any) -> bool:
    speculation = arguments.speculative_config or {}
    is_own = speculation.get("model") in (None, arguments.model)
    return is_own and str(speculation.get("method")).endswith("mtp")


def of_arguments(arguments: Any) -> Selection:
    """From those of `vllm serve`, as its parser leaves them."""
    return Selection(
        weights=arguments.load_format in SAFETENSORS_LOADERS,
        vision=_takes_images(arguments),
        draft=_takes_own_draft(arguments),
        tokenizer=arguments.tokenizer in (None, arguments.model)
        and not arguments.skip_tokenizer_init,
        overrides=arguments.hf_overrides if isinstance(arguments.hf_overrides, dict) else {},
    )
