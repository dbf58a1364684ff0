import json
import shutil

import pytest
import torch

from inference_patches.checkpoints import files, footprint
from inference_patches.checkpoints.layout import Layout
from inference_patches.cli import main
from inference_patches.errors import SetupError
from inference_patches.formats.quantize import quantize
from inference_patches.runtime import toolchain
from inference_patches.runtime.inventory import Gpu, imagined
from inference_patches.serving import doctor
from tests.support import integers, layouts
from tests.support.checkpoints import altered, small_mistral
from tests.support.doctor import examine, messages
from tests.support.published import write_hollow_27b, write_hollow_flash_next

GIB = 2**30
pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.fixture(scope="module")
def qwen_27b(tmp_path_factory):
    return write_hollow_27b(tmp_path_factory.mktemp("27b"))


def in_fp8(module):
    return {f"{module}.{part}": t for part, t in quantize(torch.randn(1000, 256), "fp8").items()}


def test_the_report_ends_with_the_command_and_its_json_holds_the_same(qwen_27b, capsys):
    assert main(["doctor", str(qwen_27b), "--gpus", "4x16"]) == 0
    text = capsys.readouterr().out
    assert main(["doctor", str(qwen_27b), "--gpus", "4x16", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert list(document) == ["ok", "checks", "model", "launch"] and document["ok"]
    assert text.splitlines()[-1] == document["launch"]["command"]
    assert document["model"]["tensor_parallel_sizes"] == [1, 2, 4, 8]
    row = {"kind": "mlp.down_proj", "count": 56, "stored": "NVFP4", "route": "Volta linear"}
    assert row in document["model"]["layers"]


def test_a_model_that_cannot_fit_is_a_fault(qwen_27b):
    diagnosis, command = examine(qwen_27b, imagined("1x16"))
    assert command is None and "does not fit at TP1" in messages(diagnosis, "fault")
    assert "It fits 2 such cards" in messages(diagnosis, "fault")
    assert examine(qwen_27b, imagined("2x16"))[1]
    diagnosis, _ = examine(qwen_27b, imagined("16x4"))
    assert "splits 8 ways at most, and fits no number" in messages(diagnosis, "fault")


def test_a_size_that_does_not_split_the_model_is_a_fault(checkpoint):
    assert "These do: 1, 2, 4." in messages(
        examine(checkpoint, imagined("4x16"), "-tp 3")[0], "fault"
    )


def test_a_vision_tower_that_does_not_split_is_whole_on_each_rank(checkpoint, tmp_path):
    folder = altered(
        checkpoint, tmp_path / "model", lambda _, c: c["vision_config"].update(num_heads=2)
    )
    options = examine(folder, imagined("4x16"))[1]
    assert (options["tensor_parallel_size"], options["mm_encoder_tp_mode"]) == (4, "data")
    assert "mm_encoder_tp_mode" not in examine(folder, imagined("2x16"))[1]


def test_with_no_tokenizer_at_all_only_a_plan_for_other_cards_passes(checkpoint, tmp_path):
    folder = shutil.copytree(
        checkpoint, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    diagnosis, options = examine(folder, imagined("1x16"))
    assert options and "needs tokenizer.json" in messages(diagnosis, "warning")
    assert "tokenizer.json is missing" in messages(examine(folder, [])[0], "fault")


def test_a_card_in_use_gets_a_smaller_share(qwen_27b):
    diagnosis, options = examine(qwen_27b, [Gpu("V100", (7, 0), 32 * GIB, 17 * GIB)] * 2)
    assert options["gpu_memory_utilization"] == 0.5 and diagnosis.model["context"] < 200_000


def test_the_users_arguments_win_and_are_counted(qwen_27b):
    typed = "-tp 2 --max-num-seqs=3 --no-enable-prefix-caching --max_model_len 200k"
    diagnosis, command = doctor.examine(str(qwen_27b), typed.split(), imagined("4x16"))
    added = command.arguments[: -len(typed.split())]
    ours = {
        "--tensor-parallel-size",
        "--max-num-seqs",
        "--enable-prefix-caching",
        "--max-model-len",
    }
    assert not ours & set(added) and command.arguments[len(added) :] == typed.split()
    assert "may refuse 200,000" in messages(diagnosis, "warning")


@pytest.mark.parametrize(
    ("template", "reasoning", "tools"),
    [
        ("{% if enable_thinking %}<think>{% endif %}<tool_call><function=", "qwen3", "qwen3_coder"),
        ("<tool_call>{{ '<think>\\n' }}", "qwen3", "hermes"),
        ("<tool_call>{{ content.split('<think>')[-1] }}", None, "hermes"),
        ("", None, None),
    ],
)
def test_the_parsers_follow_the_chat_template(checkpoint, tmp_path, template, reasoning, tools):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    _, options = examine(folder, imagined("1x16"))
    assert (options.get("reasoning_parser"), options.get("tool_call_parser")) == (
        reasoning,
        tools,
    )


@pytest.mark.parametrize("layout", ["fp8 official", "modelopt mixed"])
@pytest.mark.parametrize("ranks", [1, 4])
def test_the_counted_weights_and_routes_are_the_loaded_ones(
    load, checkpoint, tmp_path, layout, ranks
):
    folder = layouts.write(layout, checkpoint, tmp_path / "model")
    read = files.read(str(folder))
    counted = footprint.of_rank(read, Layout(read.declaration, read.headers), ranks).text_bytes
    loaded = load(folder, ranks, video_pruning_rate=0.5)  # with which the RoPE table is longest
    tensors = [*loaded.model.language_model.parameters(), *loaded.model.language_model.buffers()]
    assert counted == pytest.approx(sum(tensor.nbytes for tensor in tensors), rel=0.01)
    kinds = examine(folder, imagined("1x16"))[0].model["layers"]
    fused = sum(kind["count"] for kind in kinds if kind["route"] == "fused GDN projection")
    assert f"GDN projection: {fused // 2} fused" in loaded.report
    assert {kind["route"] for kind in kinds if kind["kind"] == "lm_head"} == {"Volta linear"}
    assert loaded.model.language_model.lm_head.packed_format


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, c: c.update(quantization_config={"quant_method": "hqq"}), "hqq, which has no"),
        (lambda t, c: c["quantization_config"].update(ignore=["re:("]), "is malformed"),
        (lambda t, c: c["text_config"].update(num_attention_heads="4"), "has a wrong one"),
        (lambda t, c: c.update(quantization_config=[1]), "is malformed"),
        (lambda t, c: c.pop("quantization_config"), "not declare quantised"),
        (lambda t, c: t.update(in_fp8("model.layers.0.moe.experts.0.w1")), "mixture of experts"),
        (lambda t, c: t.update(in_fp8("model.language_model.embed_tokens")), "tokens is quantised"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_one_fault(checkpoint, tmp_path, change, message):
    diagnosis, command = examine(altered(checkpoint, tmp_path / "model", change), imagined("1x16"))
    assert command is None and [message in fault.message for fault in diagnosis.faults()] == [True]


def test_attention_that_stays_slow_gets_a_warning(tmp_path):
    diagnosis, options = examine(small_mistral(tmp_path, head_dim=96), imagined("1x16"))
    assert options and "96 wide" in messages(diagnosis, "warning")


def test_integer_layers_are_listed_by_their_scheme(checkpoint, tmp_path):
    folder = integers.write("gptq", checkpoint, tmp_path / "model")
    diagnosis, options = examine(folder, imagined("1x16"))
    stored = "GPTQ INT4 in groups of 128"
    row = {"kind": "mlp.down_proj", "count": 4, "stored": stored, "route": "Volta linear"}
    assert options and row in diagnosis.model["layers"]


@pytest.mark.parametrize(
    ("name", "value", "status", "message"),
    [
        ("VLLM_PLUGINS", "other", "FAULT", "Add inference_patches to"),
        ("VLLM_SM70_QUANT_LINEAR", "2", "FAULT", "neither on nor off"),
        ("VLLM_SM70_QUANT_LINAER", "1", "warning", "The nearest is VLLM_SM70_QUANT_LINEAR"),
        ("TRITON_PTXAS_PATH", "./ptxas", "FAULT", "Unset TRITON_PTXAS_PATH"),
    ],
)
def test_a_mistake_in_the_environment(monkeypatch, capsys, tmp_path, name, value, status, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ptxas").write_text("#!/bin/sh\necho Cuda compilation tools, release 13.0, V13\n")
    (tmp_path / "ptxas").chmod(0o755)
    monkeypatch.setenv(name, value)
    assert main(["doctor", "--gpus", "1x16"]) == (status == "FAULT")
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith(status) and message in line for line in lines)


def test_a_torch_without_volta_code_is_named(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_75 sm_90")
    with pytest.raises(SetupError, match="has no sm_70 code"):
        toolchain.require_volta_torch()


@pytest.mark.parametrize(
    ("capabilities", "message"),
    [([(7, 0), (6, 1)], "CUDA_VISIBLE_DEVICES"), ([(6, 0)], "V100 or newer")],
)
def test_older_cards_are_a_fault(checkpoint, capabilities, message):
    gpus = [Gpu("card", capability, 16 * GIB, 16 * GIB) for capability in capabilities]
    assert message in messages(examine(checkpoint, gpus)[0], "fault")


@pytest.mark.parametrize(
    "typed", ["4x16", " 4 X 16GB", "4\N{MULTIPLICATION SIGN}16 GiB", "4*16g", "4x16 : NVLink"]
)
def test_cards_as_people_type_them(typed):
    assert imagined(typed) == imagined("4x16") and len(imagined(typed)) == 4


@pytest.mark.parametrize("typed", ["4", "0x16", "4x", "", "4x16:sli"])
def test_cards_that_cannot_be_read(typed, capsys):
    assert main(["doctor", "--gpus", typed]) == 2 and "such as 4x16" in capsys.readouterr().err


@pytest.mark.full
def test_published_flash_next_fits_four_cards_of_32_gb_with_its_table_in_host_memory(
    tmp_path,
):
    diagnosis, options = examine(write_hollow_flash_next(tmp_path), imagined("4x32"))
    assert options["tensor_parallel_size"] == 4 and diagnosis.model["context"] == 262144
    assert 19 * GIB < diagnosis.model["weight_bytes_per_card"] < 22 * GIB
    assert diagnosis.model["host_bytes"] == 76 * GIB
    assert diagnosis.model["v100_estimate"]["token_ms"] == pytest.approx(1000 / 93, rel=0.2)
    assert diagnosis.model["routes"]["hyper-connection"] == {"fused, sharded over 4 ranks": 97}
    experts = {"kind": "mlp.experts.down_proj", "count": 48 * 512, "stored": "NVFP4"}
    assert experts | {"route": "Volta experts"} in diagnosis.model["layers"]
