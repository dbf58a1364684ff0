"""Checkpoints through vLLM's real layers and loaders, in this process, one rank at a time."""

import dataclasses
import re
import shutil
from unittest import mock

import pytest
import torch

from inference_patches.errors import CheckpointError, SetupError
from inference_patches.plan import GdnPath
from inference_patches.synthetic import shapes, writer
from tests.oracles.model import stored_tensors
from tests.support.checkpoints import LAYERS, altered, text_only, with_draft_layer
from tests.support.loaded import assert_rank_holds_its_slices, read_back


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1), (4, 0), (4, 3)])
def test_each_shard_keeps_its_own_scale(load, checkpoint, ranks, rank):
    loaded = load(checkpoint, ranks, rank)
    assert_rank_holds_its_slices(loaded.model, checkpoint, ranks, rank)
    assert "linear: 3 fp16, 11 fp8, 6 nvfp4" in re.sub(r", \d+ host \(.*?\)", "", loaded.report)
    assert "gated norm: 3 one-pass | GDN projection: 3 fused" in loaded.report


def test_weights_take_the_checkpoints_bytes_and_one_workspace(load, checkpoint):
    loaded = load(checkpoint)
    stored = stored_tensors(checkpoint)
    text_model = sum(tensor.nbytes for name, tensor in stored.items() if "visual" not in name)
    held = sum(p.untyped_storage().nbytes() for p in loaded.model.language_model.parameters())
    assert held == pytest.approx(text_model, rel=0.02)
    assert loaded.report.endswith("workspace 96.0 MiB")


def test_routes_do_not_depend_on_the_name(load, checkpoint, tmp_path):
    renamed = shutil.copytree(checkpoint, tmp_path / "Llama 7B (copy)")
    assert load(renamed, served_model_name="other").report == load(checkpoint).report


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_a_kv_cache_scheme_loads_and_leaves_the_cache_fp16(load, checkpoint, tmp_path, strategy):
    def change(tensors, config):
        config["quantization_config"]["kv_cache_scheme"]["strategy"] = strategy
        for part in "kv" * (strategy == "attn_head"):
            tensors[f"{LAYERS}.3.self_attn.{part}_scale"] = torch.full((2, 1, 1), 0.03)

    loaded = load(altered(checkpoint, tmp_path / "model", change))
    attention = loaded.model.language_model.model.layers[3].self_attn.attn
    assert attention.kv_cache_torch_dtype == torch.float16 == loaded.config.model_config.dtype
    assert attention._k_scale[0].item() == pytest.approx(0.03, rel=0.01)


def test_an_ignored_head_stays_16_bit(load, tmp_path):
    writer.write_checkpoint(tmp_path, dataclasses.replace(shapes.DEMO, fp8_head=False))
    loaded = load(tmp_path)
    assert loaded.model.language_model.lm_head.packed_format == "fp16"
    assert "4 fp16, 10 fp8" in loaded.report


def test_a_text_only_export_loads(load, checkpoint, tmp_path):
    assert "decoder: 4 fused" in load(text_only(checkpoint, tmp_path / "model")).report


def test_dummy_weights_load(load, checkpoint):
    layer = load(checkpoint, load_format="dummy").model.language_model.model.layers[0].mlp.down_proj
    assert read_back(layer, 512).isfinite().all()


def set_byte(name, byte):
    return lambda tensors, config: tensors[name].view(torch.uint8)[-1].fill_(byte)


def replace(name, convert):
    return lambda tensors, config: tensors.update({name: convert(tensors[name])})


Z = f"{LAYERS}.1.linear_attn.in_proj_z"
UP = f"{LAYERS}.2.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_byte(f"{Z}.weight", 0x7F), "layers.1.linear_attn.in_proj_z.weight holds NaN"),
        (set_byte(f"{UP}.weight_scale", 0xFF), "layers.2.mlp.up_proj.weight_scale holds NaN"),
        (replace("lm_head.weight_scale", lambda t: t * torch.inf), "lm_head.weight_scale holds"),
        (replace(f"{UP}.weight_global_scale", torch.zeros_like), "up_proj.weight_global_scale is"),
        (replace(f"{Z}.weight", torch.Tensor.bfloat16), "in_proj_z.weight is torch.bfloat16"),
        (lambda t, c: t.pop(f"{UP}.weight_packed"), "no .*layers.2.mlp.up_proj.weight_packed"),
        (replace(f"{Z}.weight_scale", lambda t: t[:8]), r"in_proj_z.weight_scale has shape \[8, 1"),
        (lambda t, c: t.pop(f"{LAYERS}.1.input_layernorm.weight"), "lacks layers.1.input_layern"),
        (lambda t, c: t.update({f"{UP}.pre_quant_scale": torch.ones(256)}), "pre_quant_scale has"),
        (lambda t, c: t.update({f"{LAYERS}.1.mlp.gain": torch.ones(1)}), "holds layers.1.mlp.gain"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(load, checkpoint, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        load(altered(checkpoint, tmp_path / "model", change))


def test_a_shard_boundary_inside_a_group_names_the_sizes_that_work(load, tmp_path):
    writer.write_checkpoint(tmp_path, dataclasses.replace(shapes.DEMO, mlp=4 * 232))
    with pytest.raises(CheckpointError, match=r"down_proj: .*232 of 928 .* this layer: 1, 2\."):
        load(tmp_path, 4)


def test_fp8_alone_splits_inside_a_group(load, tmp_path):
    writer.write_checkpoint(tmp_path, dataclasses.replace(shapes.DEMO, mlp=4 * 232, nvfp4_layers=0))
    assert_rank_holds_its_slices(load(tmp_path, 4, 2).model, tmp_path, 4, 2)


def test_another_dtype_is_refused_with_the_cure(load, checkpoint):
    with pytest.raises(SetupError, match="--dtype half"):
        load(checkpoint, dtype="bfloat16")


def test_lora_keeps_the_unfused_route(load, checkpoint):
    assert "GDN projection: 3 unfused (LoRA is on)" in load(checkpoint, enable_lora=True).report


def test_speculation_keeps_the_fusions_and_its_draft_loads(load, checkpoint, tmp_path):
    folder = with_draft_layer(checkpoint, tmp_path / "model")

    def speculating():
        mtp = {"method": "mtp", "num_speculative_tokens": 2}
        return {"speculative_config": mtp, "enable_prefix_caching": True}

    report = load(folder, **speculating()).report
    assert "decoder: 4 fused | gated norm: 3 one-pass | GDN projection: 3 fused" in report
    draft = load(folder, adjust=lambda c: c.speculative_config.draft_model_config, **speculating())
    assert "linear: 6 fp8 | decoder: 1 fused" in draft.report


class HostFusedNorm(torch.nn.Module):
    pass


@pytest.mark.parametrize(
    ("change", "kind", "route"),
    [
        (
            lambda g: setattr(g, "gqa_interleaved_layout", True),
            "GDN projection",
            "unfused (the row",
        ),
        (
            lambda g: setattr(g.in_proj_ba, "bias", torch.nn.Parameter(torch.ones(16))),
            "GDN projection",
            "unfused (a projection has a bias)",
        ),
        (lambda g: setattr(g, "norm", HostFusedNorm()), "gated norm", "host (vLLM's HostFused"),
    ],
)
def test_a_layer_outside_a_contract_says_why(load, checkpoint, change, kind, route):
    from inference_patches.hosts.vllm import routing
    from inference_patches.hosts.vllm.planning import plan_of

    with mock.patch.object(routing, "after_load", lambda model, plan, device: plan):
        loaded = load(checkpoint)
    gdn = loaded.model.language_model.model.layers[0].linear_attn
    change(gdn)
    gdn.take(plan_of(loaded.config).knowing(gdn.findings()).gdn(gdn.prefix))
    assert str(gdn.routes_taken[kind]).startswith(route)
    assert gdn.path is (GdnPath.APART if kind == "GDN projection" else GdnPath.FUSED_PROJECTION)
