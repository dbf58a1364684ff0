"""One typed description of a text model, read once from its config."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class TextConfig:
    """Fields have the config's own names. A size that the model lacks is 0."""

    settings: Mapping[str, Any]  # all of it, for what only one family has
    model_type: str = ""
    num_hidden_layers: int = 0
    mtp_num_hidden_layers: int = 1
    hidden_size: int = 0
    hidden_act: str = "silu"
    intermediate_size: int = 0
    vocab_size: int = 0
    max_position_embeddings: int = 0
    # Attention
    num_attention_heads: int = 0
    sliding_window: int = 0
    indexer_budget: int = 0
    indexer_head_dim: int = 0
    indexer_compress_ratio: int = 1
    # GDN
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0
    linear_conv_kernel_dim: int = 4
    full_attention_interval: int = 4
    output_gate_type: str = "silu"
    mamba_ssm_dtype: str = "auto"
    # Experts
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0
    # Hyper-connections
    hc_count: int = 0
    hc_lowrank: int = 0

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "TextConfig":
        """From a whole config.json, or from its text model's part."""
        text = {**(config.get("text_config") or config)}
        known = (field.name for field in fields(cls)[1:])
        return cls(text, **{name: text[name] for name in known if text.get(name) is not None})

    @property
    def head_size(self) -> int:
        return int(self.settings.get("head_dim") or self.hidden_size // self.num_attention_heads)

    @property
    def kv_heads(self) -> int:
        return int(self.settings.get("num_key_value_heads") or self.num_attention_heads)

    @property
    def layer_types(self) -> list[str]:
        if listed := self.settings.get("layer_types"):
            return list(listed)
        every = self.full_attention_interval if self.has_gdn_layers else 1
        numbers = range(1, self.num_hidden_layers + 1)
        return ["linear_attention" if number % every else "full_attention" for number in numbers]

    @property
    def has_gdn_layers(self) -> bool:
        return bool(self.linear_num_key_heads)

    @property
    def has_gdn_experts(self) -> bool:
        return self.has_gdn_layers and bool(self.num_experts)

    @property
    def has_hyper_connections(self) -> bool:
        return bool(self.hc_count)

    @property
    def interleaves_qkvz(self) -> bool:
        """Qwen3-Next orders those rows by head, and no setting says so."""
        return self.model_type == "qwen3_next"

    @property
    def has_plain_gdn_stack(self) -> bool:
        """Whether its layers are built as Qwen3.5's."""
        return self.has_gdn_layers and not (self.has_hyper_connections or self.interleaves_qkvz)

    @property
    def is_dflash2(self) -> bool:
        return "selector_rank" in (self.settings.get("dflash_config") or {})

    def state_type(self, asked: str) -> str:
        """Of a GDN state. `asked` is --mamba-ssm-cache-dtype."""
        return self.mamba_ssm_dtype if asked == "auto" else asked
