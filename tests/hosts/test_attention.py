"""Which layers our attention backend takes, and with which cache."""

import pytest
import torch

from inference_patches.errors import CheckpointError, SetupError
from tests.support import layouts
from tests.support.checkpoints import LAYERS, altered


def attention_of(loaded):
    return loaded.model.language_model.model.layers[3].self_attn.attn


@pytest.mark.parametrize("layout", [None, "modelopt mixed", "fp8 official"])
def test_the_users_cache_type_decides_with_or_without_a_kv_scheme(
    load, checkpoint, tmp_path, layout
):
    folder = layouts.write(layout, checkpoint, tmp_path / "model") if layout else checkpoint
    for typed, name, dtype in (("auto", "FP16", torch.float16), ("fp8_e4m3", "E4M3", torch.uint8)):
        loaded = load(folder, kv_cache_dtype=typed)
        assert f"attention: 1 Volta with an {name} cache" in loaded.report
        assert "GDN recurrence: 3 Volta" in loaded.report
        assert attention_of(loaded).kv_cache_torch_dtype == dtype
        assert attention_of(loaded).query_quant is None
    with pytest.raises(SetupError, match="the cache is fp8_e5m2"):
        load(folder, kv_cache_dtype="fp8_e5m2")


def test_modelopts_k_and_v_scales_reach_the_cache(load, checkpoint, tmp_path):
    scales = {
        f"{LAYERS}.3.self_attn.{n}_proj.{n}_scale": torch.tensor(s)
        for n, s in (("k", 0.25), ("v", 0.5))
    }
    whole = layouts.write("modelopt mixed", checkpoint, tmp_path / "whole")
    folder = altered(whole, tmp_path / "model", lambda tensors, _: tensors.update(scales))
    layer = attention_of(load(folder, kv_cache_dtype="fp8"))
    assert (layer._k_scale.item(), layer._v_scale.item()) == (0.25, 0.5)


@pytest.mark.parametrize("value", [0, torch.nan])
def test_an_unusable_scale_stops_only_an_e4m3_cache(load, checkpoint, tmp_path, value):
    name = f"{LAYERS}.3.self_attn.v_scale"
    folder = altered(checkpoint, tmp_path / "model", lambda tensors, _: tensors[name].fill_(value))
    assert "FP16 cache" in load(folder).report
    with pytest.raises(CheckpointError, match=r"layers\.3\.self_attn.*v_scale is not a positive"):
        load(folder, kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"head_size": 96}, "heads are 96 wide"),
        ({"logits_soft_cap": 50.0}, "a cap on its logits"),
        ({"attn_type": "encoder_only"}, "not a causal decoder's"),
    ],
)
def test_a_layer_outside_the_contract_keeps_tritons_kernel_and_says_why(
    load, checkpoint, change, reason
):
    from vllm.config import set_current_vllm_config

    from inference_patches.hosts.vllm.layers import attention
    from inference_patches.hosts.vllm.planning import plan_of

    loaded = load(checkpoint)
    layer = attention_of(loaded)
    plain = {"num_heads": 4, "head_size": 64, "scale": 1, "num_kv_heads": 2, "alibi_slopes": None}
    plain |= {"sliding_window": None, "kv_cache_dtype": "auto"}
    with set_current_vllm_config(loaded.config):
        layer.impl = attention.VoltaAttention(**plain | change)
        attention.route(layer, plan_of(loaded.config))
        taken = layer.routes_taken["attention"]
        assert not taken.is_ours and reason in taken.reason

        with pytest.raises(SetupError, match="Use --kv-cache-dtype auto"):
            attention.VoltaAttention(**plain | change | {"kv_cache_dtype": "fp8"})
