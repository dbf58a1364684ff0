"""Integer checkpoints through vLLM's real layers and loaders, and what is refused."""

import dataclasses
import functools
import re

import pytest
import torch

from inference_patches.checkpoints import audit, files, footprint
from inference_patches.checkpoints.selection import Selection
from inference_patches.errors import CheckpointError
from inference_patches.runtime.inventory import imagined
from inference_patches.synthetic import shapes, writer
from tests.oracles import model as oracles
from tests.support import integers, mixtures, published
from tests.support.checkpoints import LAYERS, altered, small_mistral, with_draft_layer
from tests.support.doctor import examine, messages
from tests.support.integers import Int
from tests.support.loaded import (
    assert_experts_add_up,
    assert_rank_holds_its_slices,
    held_bytes,
    read_back,
)

pytestmark = pytest.mark.usefixtures("no_gpu")
LINEARS = {
    "compressed-tensors": "4 fp16, 16 int4",
    "compressed-tensors zeros": "20 int4",
    "compressed-tensors mixed": "15 int4, 5 int8",
    "compressed-tensors act-order": "4 fp16, 16 int4",
    "compressed-tensors bytes": "20 int8",
    "awq": "4 fp16, 16 int4",
    "gptq": "4 fp16, 10 int4, 6 int8",
    "gptq act-order": "20 int4",
    "gptq v2": "4 fp16, 8 int4, 8 int8",
    "auto-round": "3 fp16, 14 int4, 3 int8",
    "auto-round zeros": "4 fp16, 16 int4",
    "auto-round as AWQ": "4 fp16, 16 int4",
}
DOWN = f"{LAYERS}.1.mlp.down_proj"


@pytest.fixture(scope="module")
def written(checkpoint, tmp_path_factory):
    @functools.cache
    def written(layout):
        return integers.write(layout, checkpoint, tmp_path_factory.mktemp("integers") / "model")

    return written


@pytest.mark.parametrize("layout", integers.LAYOUTS)
@pytest.mark.parametrize(("ranks", "rank"), [pytest.param(1, 0, marks=pytest.mark.full), (4, 2)])
def test_each_rank_holds_its_share_exactly(load, written, layout, ranks, rank):
    loaded = load(written(layout), ranks, rank)
    assert_rank_holds_its_slices(loaded.model, written(layout), ranks, rank)
    assert f"linear: {LINEARS[layout]} |" in loaded.report and "decoder: 4 fused" in loaded.report


@pytest.mark.parametrize("layout", ["compressed-tensors mixed", "gptq act-order", "awq"])
def test_the_doctor_counts_what_is_loaded(load, written, layout):
    checkpoint = files.read(str(written(layout)))
    stored = audit.loaded_layout(checkpoint, Selection(vision=False))
    modules = [module for module in stored.modules if module.startswith(LAYERS)]
    counted = sum(footprint.module_bytes(m, stored, checkpoint.text, 2) for m in modules)
    layers = load(written(layout), 2, 1).model.language_model.model.layers
    assert held_bytes(layers) == pytest.approx(counted, rel=0.01)


@pytest.mark.parametrize("layout", ["compressed-tensors mixed", "gptq", "auto-round", "awq"])
def test_with_dummy_weights_the_config_gives_the_same_layers(load, written, layout):
    loaded = load(written(layout), load_format="dummy")
    assert f"linear: {LINEARS[layout]}" in loaded.report
    assert (
        read_back(loaded.model.language_model.model.layers[0].mlp.down_proj, 512).isfinite().all()
    )


@pytest.mark.parametrize(
    ("layout", "wrong"),
    [
        ("gptq", {"bits": 4, "group_size": 64, "dynamic": {}}),
        ("gptq act-order", {"desc_act": False}),
        ("awq", {"modules_to_not_convert": ["mlp"], "group_size": 32}),
        ("auto-round", {"extra_config": {}}),
        ("compressed-tensors", {"ignore": [f"{LAYERS}.0.linear_attn", "re:.*mlp.*"]}),
    ],
)
def test_the_tensors_decide(load, written, tmp_path, layout, wrong):
    folder = altered(
        written(layout), tmp_path / "model", lambda _, c: c["quantization_config"].update(wrong)
    )
    assert_rank_holds_its_slices(load(folder, 2, 1).model, folder, 2, 1)


def test_symmetric_gptq_may_store_the_middle_code_itself(load, written, tmp_path):
    def as_qwen_does(tensors, _):
        for name in [name for name in tensors if name.endswith("qzeros") and ".mlp." in name]:
            tensors[name] += 0x11111111

    folder = altered(written("gptq"), tmp_path / "model", as_qwen_does)
    assert_rank_holds_its_slices(load(folder).model, folder, 1, 0)


def test_the_zero_biases_of_autogptq_have_no_effect(load, tmp_path):
    def add_biases(tensors, _):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors[name.replace(".scales", ".bias")] = torch.zeros_like(tensors[name][0])

    folder = integers.write("gptq", small_mistral(tmp_path / "plain"), tmp_path / "integers")
    layers = load(altered(folder, tmp_path / "model", add_biases)).model.model.layers
    stored = oracles.dequantized_state(folder)["model.layers.1.mlp.down_proj.weight"]
    torch.testing.assert_close(read_back(layers[1].mlp.down_proj, 256), stored, rtol=6e-4, atol=0)


def test_the_vision_tower_stays_16_bit(load, written):
    loaded = load(written("awq"), language_model_only=False)
    stored = oracles.dequantized_state(written("awq"))["model.visual.blocks.0.attn.qkv.weight"]
    assert torch.equal(loaded.model.visual.blocks[0].attn.qkv.weight, stored.half())


def test_a_split_inside_a_group_is_exact(load, tmp_path):
    writer.write_checkpoint(tmp_path / "mixed", dataclasses.replace(shapes.DEMO, mlp=640))
    folder = integers.write("awq", tmp_path / "mixed", tmp_path / "model")
    assert_rank_holds_its_slices(load(folder, 4, 3).model, folder, 4, 3)


def test_act_order_across_ranks_is_refused_with_the_sizes_that_work(load, checkpoint, tmp_path):
    folder = integers.write("gptq", checkpoint, tmp_path / "model", {"": Int(order=2, group=32)})
    diagnosis, options = examine(folder, imagined("4x16"))
    assert options["tensor_parallel_size"] == 2
    diagnosis, options = examine(folder, imagined("4x16"), "-tp 4")
    assert re.search(r"4 ways.*act-order.* do: 1, 2\.", messages(diagnosis, "fault"))
    with pytest.raises(CheckpointError, match=r"has act-order.* for this layer: 1, 2\."):
        load(folder, 4)


def changed(part, convert, module=DOWN):
    def change(tensors, _):
        tensors[f"{module}.{part}"] = convert(tensors[f"{module}.{part}"])

    return change


def first_is(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(0), value).view_as(tensor)


def without(part):
    return lambda tensors, _: tensors.pop(f"{DOWN}.{part}")


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("awq", changed("scales", first_is(torch.nan)), "scales holds NaN"),
        ("awq", changed("scales", first_is(60000)), "scales holds a scale .* beyond FP16"),
        ("awq", changed("scales", torch.zeros_like), "scales is all zeros"),
        ("awq", changed("scales", lambda t: t[:, :128]), r"scales has shape \[4, 128\]"),
        ("awq", changed("qzeros", lambda t: t[:3]), r"qzeros has shape \[3, 32\]"),
        ("awq", changed("qweight", torch.Tensor.float), "qweight is torch.float32"),
        ("awq", without("qzeros"), "qzeros, which AWQ INT4"),
        ("awq", without("qweight"), "qweight, which AWQ INT4"),
        ("gptq", changed("qzeros", first_is(0)), "qzeros holds zero points from 0 to 7"),
        ("gptq", changed("g_idx", first_is(9)), "g_idx does not put 512 inputs in groups"),
        ("gptq", changed("g_idx", lambda t: t[:8]), r"g_idx has shape \[8\]"),
        ("gptq act-order", without("g_idx"), "g_idx, which GPTQ INT4"),
        ("compressed-tensors", changed("weight_scale", lambda t: t[:, :1]), "weight_scale has sha"),
        ("compressed-tensors", changed("weight_shape", first_is(7)), "weight_shape holds"),
        ("compressed-tensors", without("weight_scale"), "weight_scale, which"),
        ("compressed-tensors", without("weight_packed"), "weight_packed, which"),
        ("compressed-tensors zeros", without("weight_zero_point"), "weight_zero_point, which"),
        ("compressed-tensors act-order", without("weight_g_idx"), "weight_g_idx, which"),
    ],
)
def test_a_bad_tensor_is_a_fault_that_names_it(load, written, tmp_path, layout, change, message):
    with pytest.raises(CheckpointError, match=rf"layers\.1\.mlp\.down_proj\.{message}"):
        load(altered(written(layout), tmp_path / "model", change))


def test_the_parts_of_a_fused_layer_need_one_order(load, written, tmp_path):
    change = changed("g_idx", lambda index: index.flip(0), f"{LAYERS}.1.mlp.up_proj")
    with pytest.raises(CheckpointError, match=r"gate_proj and .*up_proj as one layer"):
        load(altered(written("gptq act-order"), tmp_path / "model", change))


@pytest.mark.parametrize(
    ("layout", "settings", "name"),
    [
        ("gptq", {"bits": 3}, "GPTQ INT3 in groups of 128"),
        ("gptq", {"checkpoint_format": "marlin"}, "gptq in the marlin layout"),
        ("awq", {"version": "GEMV"}, "awq in the gemv layout"),
        ("auto-round zeros", {"data_type": "mx_fp"}, "AutoRound mx_fp"),
    ],
)
def test_other_integers_are_refused_by_name(written, tmp_path, layout, settings, name):
    def declare(_, config):
        config["quantization_config"] |= settings

    diagnosis, _ = examine(altered(written(layout), tmp_path / "model", declare), imagined("1x16"))
    assert re.search(f"{name}.* no kernel for a V100", messages(diagnosis, "fault"))


@pytest.mark.parametrize(
    ("layout", "rules", "linears"),
    [
        ("awq", {"mtp|lm_head": None, "": Int(4, 128, True)}, "5 fp8"),
        ("auto-round", {"mtp.fc": None, "": Int()}, "1 fp8, 5 int4"),
        ("compressed-tensors", {"": Int(8)}, "6 int8"),
    ],
)
def test_a_draft_layer_loads_in_its_own_format(load, checkpoint, tmp_path, layout, rules, linears):
    folder = with_draft_layer(checkpoint, tmp_path / "drafting")
    folder = integers.write(layout, folder, tmp_path / "model", rules)
    assert examine(folder, imagined("2x16"))[1]["speculative_config"]["method"] == "mtp"
    mtp = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    draft = load(folder, 2, 1, lambda c: c.speculative_config.draft_model_config, **mtp)
    assert linears in draft.report and "decoder: 1 fused" in draft.report
    stored = oracles.dequantized_state(folder)["mtp.layers.0.mlp.down_proj.weight"][:, 256:]
    held = read_back(draft.model.model.layers[0].mlp.down_proj, 256)
    assert (held - stored).norm() <= (0.04 if layout == "awq" else 6e-4) * stored.norm()


def test_the_int4_27b_is_planned_for_two_small_cards(tmp_path):
    diagnosis, options = examine(published.write_hollow_27b_in("int4", tmp_path), imagined("2x16"))
    assert diagnosis.model["routes"]["decoder"] == {"fused": 64}
    assert diagnosis.model["routes"]["linear"]["int4"] == 256
    assert diagnosis.model["context"] >= 32768 and options["speculative_config"]["method"] == "mtp"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    writer.write_checkpoint(folder := tmp_path_factory.mktemp("mixture"), mixtures.QWEN)
    return folder


@pytest.mark.parametrize(
    ("layout", "rules", "format", "ranks"),
    [
        ("gptq", {r"\.experts\.": Int(), "": None}, "int4", 2),  # as Qwen publishes it
        pytest.param("awq", None, "int4", 4, marks=pytest.mark.full),
        ("gptq", {"mlp": Int(4, 32, True, order=2), "": None}, "int4", 2),
        ("compressed-tensors", {r"experts\.3\.": Int(8, 32, True), "": Int()}, "int8", 2),
    ],
)
def test_experts(load, host, monkeypatch, mixture, tmp_path, layout, rules, format, ranks):
    folder = integers.write(layout, mixture, tmp_path / "model", rules)
    monkeypatch.setattr(host.get_tp_group(), "all_reduce", lambda share: share)
    assert_experts_add_up(load, folder, ranks, format)


@pytest.mark.full
def test_flash_nexts_experts(load, tmp_path):
    writer.write_checkpoint(tmp_path / "nvfp4", mixtures.TINY)
    rules = {r"\.experts\.": Int(), "": None}
    folder = integers.write("gptq", tmp_path / "nvfp4", tmp_path / "model", rules)
    assert_experts_add_up(load, folder, 1, "int4")
