"""Each published layout through vLLM's real layers and loaders, and what is refused."""

import dataclasses
import re
import shutil

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Phi3Config, Phi3ForCausalLM

from inference_patches.errors import CheckpointError
from inference_patches.synthetic import shapes, writer
from inference_patches.synthetic.tokenizer import write_tokenizer
from tests.oracles.model import dequantized_state
from tests.support import layouts
from tests.support.checkpoints import LAYERS, altered
from tests.support.loaded import assert_rank_holds_its_slices, read_back

LINEARS = {
    "compressed-tensors all NVFP4": "1 fp16, 19 nvfp4",
    "compressed-tensors weight-only": "3 fp16, 9 fp8, 8 nvfp4",
    "compressed-tensors per-tensor FP8": "1 fp16, 19 fp8",
    "compressed-tensors block FP8": "3 fp16, 17 fp8_block",
    "modelopt NVFP4": "3 fp16, 17 nvfp4",
    "modelopt FP8": "4 fp16, 16 fp8",
    "modelopt mixed": "3 fp16, 8 fp8, 9 nvfp4",
    "fp8 official": "4 fp16, 16 fp8_block",
}
MLP = f"{LAYERS}.0.mlp"


def packed_linears(loaded):
    return (
        re.sub(r"(, )?\d+ host \(.*?\)", "", loaded.report)
        .split("linear: ")[1]
        .split(" |")[0]
        .strip(", ")
    )


def with_config(source, folder, **settings):
    return altered(source, folder, lambda _, config: config["quantization_config"].update(settings))


@pytest.mark.parametrize("layout", layouts.PUBLISHED)
def test_each_shard_keeps_its_own_scale_and_the_projection_is_fused(
    load, checkpoint, tmp_path, layout
):
    folder = layouts.write(layout, checkpoint, tmp_path / "model")
    for ranks, rank in ((1, 0), (2, 1), (4, 2)):
        loaded = load(folder, ranks, rank)
        assert_rank_holds_its_slices(loaded.model, folder, ranks, rank)
        assert packed_linears(loaded) == LINEARS[layout]
        assert "GDN projection: 3 fused" in loaded.report
        assert loaded.config.cache_config.cache_dtype == "auto"


@pytest.mark.parametrize("layout", ["modelopt NVFP4", "modelopt FP8", "modelopt mixed"])
def test_modelopt_described_in_its_own_file(load, checkpoint, tmp_path, layout):
    folder = layouts.write(layout, checkpoint, tmp_path / "model")
    layouts.move_to_hf_quant_config(folder)
    loaded = load(folder)
    assert_rank_holds_its_slices(loaded.model, folder, 1, 0)
    assert loaded.config.cache_config.cache_dtype == "auto"


@pytest.fixture(scope="module")
def with_96_b_and_a_rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    wide = {"layers": 1, "hidden": 64, "query_heads": 8, "gdn_key_heads": 8, "gdn_value_heads": 48}
    writer.write_checkpoint(folder / "mixed", dataclasses.replace(shapes.DEMO, **wide))
    layouts.write("compressed-tensors all NVFP4", folder / "mixed", folder / "nvfp4")
    return altered(
        folder / "nvfp4", folder / "model", lambda _, c: c["vision_config"].update(num_heads=8)
    )


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_a_quantised_b_and_a_of_96_rows(load, with_96_b_and_a_rows, ranks):
    state = dequantized_state(with_96_b_and_a_rows)
    loaded = load(with_96_b_and_a_rows, ranks, ranks - 1)
    layer = loaded.model.language_model.model.layers[0].linear_attn.in_proj_ba
    shares = [state[f"{LAYERS}.0.linear_attn.in_proj_{n}.weight"].chunk(ranks)[-1] for n in "ba"]
    torch.testing.assert_close(read_back(layer, 64), torch.cat(shares), rtol=6e-4, atol=1e-7)
    assert "GDN projection: 1 fused" in loaded.report


@pytest.mark.parametrize(
    ("config_class", "model_class", "layout"),
    [
        (LlamaConfig, LlamaForCausalLM, "modelopt mixed"),
        (LlamaConfig, LlamaForCausalLM, "fp8 official"),
        # Stored fused.
        pytest.param(
            Phi3Config, Phi3ForCausalLM, "compressed-tensors block FP8", marks=pytest.mark.full
        ),
    ],
)
def test_other_dense_architectures(load, tmp_path, config_class, model_class, layout):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1}
    config = config_class(**sizes, num_attention_heads=4, vocab_size=300, pad_token_id=0)
    model_class(config).save_pretrained(tmp_path / "plain")
    write_tokenizer(tmp_path / "plain", 300)
    folder = layouts.write(layout, tmp_path / "plain", tmp_path / "model")
    state, mlp = dequantized_state(folder), load(folder, 2, 1).model.model.layers[0].mlp
    names = [name for name in sorted(state) if re.search("gate_|up_proj", name)]
    # Where the ranks gather their outputs, the second holds all of up, and else half of each.
    shares = 1 if mlp.gate_up_proj.gather_output else 2
    gate_up = (
        torch.cat([state[name] for name in names]).view(shares, 2, -1, 256)[:, 1].flatten(0, 1)
    )
    down = state["model.layers.0.mlp.down_proj.weight"][:, 384:]
    for layer, matrix in ((mlp.gate_up_proj, gate_up), (mlp.down_proj, down)):
        torch.testing.assert_close(read_back(layer, matrix.shape[1]), matrix, rtol=6e-4, atol=1e-7)


@pytest.mark.parametrize("layout", ["compressed-tensors block FP8", "modelopt FP8", "fp8 official"])
def test_ignore_lists_in_any_spelling_give_the_same_layers(load, checkpoint, tmp_path, layout):
    """With dummy weights, so that the list alone decides."""
    folder = layouts.write(layout, checkpoint, tmp_path / "model")
    key = "modules_to_not_convert" if layout == "fp8 official" else "ignore"
    spellings = [
        [f"{MLP}.gate_proj", f"{MLP}.up_proj"],
        ["model.layers.0.mlp.gate_up_proj"],
        [r"re:.*layers\.0\.mlp\.(gate|up)_proj$"],
    ]
    for at, ignored in enumerate(spellings):
        copy = with_config(folder, tmp_path / str(at), **{key: [*ignored, "*visual*"]})
        layers = load(copy, load_format="dummy").model.language_model.model.layers
        packed = [layer.mlp.gate_up_proj.packed_format != "fp16" for layer in layers]
        assert packed == [False, True, True, True]


GDN_PARENTS = [f"{LAYERS}.{layer}.linear_attn" for layer in range(3)]


@pytest.mark.parametrize(
    "ignored",
    [
        GDN_PARENTS,
        [r"re:.*self_attn\.[qkv]_proj", "lm_head"],
        [f"{MLP}.up_proj", r"re:(\w+\.?)+_gate$"],
    ],
)
def test_the_tensors_decide_whatever_the_ignore_list_says(load, checkpoint, tmp_path, ignored):
    loaded = load(with_config(checkpoint, tmp_path / "model", ignore=ignored), 2, 1)
    assert_rank_holds_its_slices(loaded.model, checkpoint, 2, 1)
    assert packed_linears(loaded) == "3 fp16, 11 fp8, 6 nvfp4"


@pytest.mark.parametrize("stored", ["fp8 official", "compressed-tensors weight-only"])
@pytest.mark.parametrize("declared", ["modelopt mixed", "compressed-tensors all NVFP4"])
def test_the_tensors_decide_whatever_the_scheme_is_called(
    load, checkpoint, tmp_path, stored, declared
):
    folder = layouts.write(stored, checkpoint, tmp_path / "model")
    shutil.copy(layouts.write(declared, checkpoint, tmp_path / "other") / "config.json", folder)
    loaded = load(folder, 2, 1)
    assert_rank_holds_its_slices(loaded.model, folder, 2, 1)
    assert packed_linears(loaded) == LINEARS[stored]


def test_with_dummy_weights_a_parent_in_compressed_tensors_list_ignores_nothing(
    load, checkpoint, tmp_path
):
    folder = with_config(checkpoint, tmp_path / "model", ignore=GDN_PARENTS)
    assert packed_linears(load(folder, load_format="dummy")) == "3 fp16, 11 fp8, 6 nvfp4"


def test_a_fused_layer_needs_one_format(load, checkpoint, tmp_path):
    folder = layouts.write(
        "modelopt mixed", checkpoint, tmp_path / "model", {"up_proj": "nvfp4", "": "tensor"}
    )
    with pytest.raises(CheckpointError, match=r"need one format: .*gate_proj is per-tensor FP8"):
        load(folder)


def test_a_zero_multiplier_is_refused_by_name(load, checkpoint, tmp_path):
    whole = layouts.write("modelopt mixed", checkpoint, tmp_path / "whole")
    name = f"{MLP}.up_proj.weight_scale_2"
    with pytest.raises(CheckpointError, match=r"up_proj\.weight_scale_2 is zero"):
        load(altered(whole, tmp_path / "model", lambda tensors, _: tensors[name].zero_()))


@pytest.mark.parametrize("rank", [1, 3])
def test_a_split_inside_a_block_is_exact(load, tmp_path, rank):
    writer.write_checkpoint(tmp_path / "mixed", dataclasses.replace(shapes.DEMO, mlp=640))
    folder = layouts.write("fp8 official", tmp_path / "mixed", tmp_path / "model")
    assert_rank_holds_its_slices(load(folder, 4, rank).model, folder, 4, rank)


INT2 = {"targets": ["Linear"], "weights": {"num_bits": 2, "strategy": "group", "group_size": 128}}
CODES = torch.ones(256, 512).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("declared", "down_proj", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, None, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, None, "ModelOpt MXFP8"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, None, "transforms"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"all": INT2}},
            {"weight_packed": torch.ones(256, 32).int(), "weight_scale": torch.ones(256, 4)},
            "INT2 in groups of 128",
        ),
        (
            {"quant_method": "fp8", "weight_block_size": [1, 32]},
            {"weight": CODES, "weight_scale_inv": torch.ones(256, 16)},
            r"FP8 in blocks of \[1, 32\]",
        ),
        (  # scales of the shape that blocks of 128 have
            {"quant_method": "fp8", "weight_block_size": [160, 160]},
            {"weight": CODES, "weight_scale_inv": torch.ones(2, 4)},
            r"FP8 in blocks of \[160, 160\]",
        ),
    ],
)
def test_another_format_is_refused_before_loading(
    load, checkpoint, tmp_path, declared, down_proj, name
):
    def declare(tensors, config):
        config["quantization_config"] = declared
        for stored in [n for n in tensors if down_proj and n.startswith(f"{MLP}.down_proj")]:
            del tensors[stored]
        tensors |= {f"{MLP}.down_proj.{part}": tensor for part, tensor in (down_proj or {}).items()}

    with pytest.raises(CheckpointError, match=f"{name}.* no kernel for a V100. These work: "):
        load(altered(checkpoint, tmp_path / "model", declare))
