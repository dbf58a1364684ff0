"""--quantization: it rounds a 16-bit checkpoint, and changes nothing about any other."""

from unittest import mock

import pytest
import torch

from inference_patches.errors import CheckpointError
from inference_patches.runtime.inventory import imagined
from inference_patches.synthetic import writer
from tests.oracles.model import stored_tensors
from tests.support import integers, layouts, mixtures, published
from tests.support.checkpoints import LAYERS, altered, for_online_fp8, unquantized, with_draft_layer
from tests.support.doctor import examine, messages
from tests.support.loaded import assert_experts_add_up, assert_rank_holds_its_slices, held_bytes

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.mark.parametrize(
    ("layout", "option"),
    [
        ("modelopt mixed", "modelopt"),
        ("modelopt NVFP4", "modelopt"),
        ("modelopt FP8", "modelopt_fp4"),
        ("compressed-tensors weight-only", "compressed-tensors"),
        ("compressed-tensors block FP8", "fp8"),
        ("fp8 official", "fp8"),
        ("awq", "awq_marlin"),
        ("gptq", "moe_wna16"),
    ],
)
@pytest.mark.usefixtures("steady_memory")
def test_naming_the_checkpoint_changes_nothing(load, checkpoint, tmp_path, layout, option):
    write = integers.write if layout in integers.LAYOUTS else layouts.write
    folder = write(layout, checkpoint, tmp_path / "plain")
    folder = with_draft_layer(folder, tmp_path / "model")
    plain, plain_options = examine(folder, imagined("2x16"))
    named, options = examine(folder, imagined("2x16"), f"--quantization {option}")
    assert (named.findings, named.model) == (plain.findings, plain.model)
    assert named.options == plain.options and "speculative_config" in plain_options
    assert options["speculative_config"]["method"] == "mtp"
    assert load(folder, quantization=option).report == load(folder).report


def test_naming_another_format_is_a_fault(load, checkpoint):
    refusal = "--quantization is modelopt, .* already quantised, as compressed-tensors. Drop"
    with pytest.raises(CheckpointError, match=refusal):
        load(checkpoint, quantization="modelopt")
    diagnosis, options = examine(checkpoint, imagined("2x16"), "-q modelopt")
    assert "Drop the option" in messages(diagnosis, "fault") and not options


@pytest.fixture(scope="module")
def plain(checkpoint, tmp_path_factory):
    return for_online_fp8(checkpoint, tmp_path_factory.mktemp("16-bit") / "model")


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (4, 3)])
def test_fp8_rounds_each_row_alike_on_any_number_of_ranks(load, plain, ranks, rank):
    loaded = load(plain, ranks, rank, quantization="fp8")
    assert_rank_holds_its_slices(loaded.model, plain, ranks, rank)
    assert "4 fp16, 16 fp8" in loaded.report and "decoder: 4 fused" in loaded.report


def test_the_16_bit_linears_are_never_all_held(load, plain):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    load_weights, sizes = DefaultModelLoader.load_weights, []

    def measuring(loader, model, config):
        load_weights(loader, model, config)
        sizes.append(held_bytes(model.language_model.model.layers))

    with mock.patch.object(DefaultModelLoader, "load_weights", measuring):
        load(plain, quantization="fp8")
    stored = sum(t.nbytes for name, t in stored_tensors(plain).items() if LAYERS in name)
    assert sizes[0] < 0.52 * stored


@pytest.mark.parametrize("is_stacked", [pytest.param(False, marks=pytest.mark.full), True])
def test_fp8_rounds_experts(load, host, monkeypatch, tmp_path, is_stacked):
    writer.write_checkpoint(tmp_path / "mixture", mixtures.QWEN)
    folder = for_online_fp8(tmp_path / "mixture", tmp_path / "model")
    stacked = mixtures.with_stacked_experts(folder, tmp_path / "stacked") if is_stacked else folder
    monkeypatch.setattr(host.get_tp_group(), "all_reduce", lambda share: share)
    assert_experts_add_up(
        lambda _, *share: load(stacked, *share, quantization="fp8"), folder, 2, "fp8"
    )


def test_fp8_names_a_matrix_that_is_not_finite(load, plain, tmp_path):
    name = f"{LAYERS}.2.mlp.up_proj.weight"
    folder = altered(
        plain, tmp_path / "model", lambda tensors, _: tensors[name][5].fill_(torch.inf)
    )
    with pytest.raises(CheckpointError, match=r"layers\.2\.mlp\.up_proj\.weight holds NaN"):
        load(folder, quantization="fp8")


def test_no_other_option_rounds(load, plain):
    with pytest.raises(CheckpointError, match="Only --quantization fp8 rounds"):
        load(plain, quantization="awq")


def test_a_16_bit_checkpoint_that_fits_is_fused_and_speculates(checkpoint, tmp_path):
    folder = with_draft_layer(unquantized(checkpoint, tmp_path / "plain"), tmp_path / "model")
    diagnosis, options = examine(folder, imagined("2x16"))
    assert options["speculative_config"]["method"] == "mtp" and "quantization" not in options
    assert diagnosis.model["routes"]["decoder"] == {"fused": 4}
    assert diagnosis.model["routes"]["linear"]["fp16"] == 20


@pytest.fixture(scope="module")
def bf16_27b(tmp_path_factory):
    return published.write_hollow_27b_in(None, tmp_path_factory.mktemp("27b"))


def test_the_doctor_offers_fp8_where_the_bf16_27b_does_not_fit(bf16_27b):
    diagnosis, options = examine(bf16_27b, imagined("1x32"))
    assert "With --quantization fp8" in messages(diagnosis, "fault") and not options


@pytest.mark.parametrize("cards", [pytest.param("2x32", marks=pytest.mark.full), "4x16"])
def test_the_bf16_27b_gets_its_context_only_if_fp8_is_asked_for(bf16_27b, cards):
    diagnosis, options = examine(bf16_27b, imagined(cards))
    assert "tokens in all with --quantization fp8" in messages(diagnosis, "ok")
    assert "quantization" not in options and "fp8" not in diagnosis.model["routes"]["linear"]
    diagnosis, options = examine(bf16_27b, imagined(cards), "--quantization fp8")
    assert diagnosis.model["routes"]["decoder"] == {"fused": 64}
    assert diagnosis.model["context"] >= 65536 and options["speculative_config"]["method"] == "mtp"
