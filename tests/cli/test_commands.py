import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from inference_patches.cli import main
from inference_patches.ops import linear
from inference_patches.suites import headroom, stream
from inference_patches.suites import linear as linear_suite
from inference_patches.suites.support import checks
from tests.oracles import model as oracles
from tests.support import agent
from tests.support.checkpoints import OVERFLOW, altered, with_an_overflow


def test_kernels_have_no_stack_and_no_spills_and_listing_them_needs_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None; "
        "from inference_patches.cli import main; sys.exit(main(['kernels']))"
    )
    table = subprocess.check_output([sys.executable, "-c", script], text=True)
    rows = re.findall(r"^(\w+) +(\d+) +(\d+) +(\d+)$", table, re.MULTILINE)
    assert {row[2:] for row in rows} == {("0", "0")}
    for source in Path(__file__).parents[2].glob("csrc/sm70/*.cuh"):
        assert any(row[0].startswith(source.stem) for row in rows)


def test_verify_on_a_cpu_says_that_no_kernel_ran(no_gpu, capsys, tmp_path):
    assert main(["verify", "--json", str(tmp_path / "checks.json")]) == 0
    printed = capsys.readouterr().out
    assert all(f"{suite}:" in printed for suite in ("linear", "gdn", "attention", "hc", "dsv4"))
    assert " 0 faults" in printed and "no kernel ran" in printed
    document = json.loads((tmp_path / "checks.json").read_text())
    assert list(document) == ["kernel_hash", "ok", "summary", "checks"] and document["ok"]
    for row in document["summary"]:
        assert row["ok"] == len(re.findall(rf"^  ok +{row['suite']}:", printed, re.M)) > 0


@pytest.mark.parametrize("factor", [1.002, 0, torch.nan])
def test_verify_fails_on_a_fault(no_gpu, monkeypatch, capsys, factor):
    reference = linear.reference
    monkeypatch.setattr(linear, "reference", lambda *arguments: reference(*arguments) * factor)
    monkeypatch.setattr(linear_suite, "LAYERS", {})
    assert main(["verify", "linear"]) == 1
    assert "FAULT" in capsys.readouterr().out


@pytest.mark.parametrize("value", [0, torch.nan])
def test_a_self_check_of_nothing_fails(value):
    nothing = torch.full((4, 4), value, dtype=torch.half)
    assert not checks.same_bits("case", [nothing], [nothing]).passed
    assert not checks.close_to_fp64("case", nothing, nothing.double(), 1.5).passed


def test_a_written_guard_spoils_the_result():
    out = checks.GuardedOutput(1, 4, torch.device("cpu"))
    assert out.target().fill_(1).equal(out.result())
    out.target().as_strided((5,), (1,)).fill_(1)
    assert out.result().isnan().all()


@pytest.mark.parametrize(
    ("words", "environment", "message"),
    [
        (["verify", "nope"], {}, "Choose from: attention, decode, dsv4, gdn, hc, linear, moe."),
        (["verify", "stream"], {}, "Name the checkpoint"),
        (["verify", "range"], {}, "Name the checkpoint"),
        (["bench", "linear"], {}, "needs a GPU"),
        (["bench", "token", "model", "-tp", "4", "--json", "x"], {}, "needs a GPU"),
        pytest.param(["verify", "stream", "-tp", "4"], {}, "Name the", marks=pytest.mark.full),
        (["bench", "round", "--speculation", "mtp"], {}, "goes with a MODEL"),
        (["serve", "--vllm", "0.19.1"], {}, "only vLLM 0.35.0 serves. Drop the option"),
        (["bench", "linear", "-tp", "4"], {}, "unrecognized arguments"),
        (["bench", "gdn", "--json", "/no/such/folder/x"], {}, "not a file in an existing folder"),
        (["serve", "./no-such-model"], {}, "it has no config.json"),
        (["serve"], {"VLLM_PLUGINS": "other"}, "Add inference_patches to"),
        (["serve"], {"VLLM_PLUGINS": ""}, "Add inference_patches to"),
        (["serve", "a/b"], {"VLLM_SM70_ANY_DEVICE": "2"}, "VLLM_SM70_ANY_DEVICE='2'"),
    ],
)
def test_a_mistake_gets_one_line(words, environment, message):
    result = subprocess.run(
        [sys.executable, "-m", "inference_patches", *words],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("odd", ["fusions", "speculation", None])
def test_verify_stream_fails_if_one_stream_differs(monkeypatch, capsys, odd):
    made = [
        stream.Request(
            feature, setting, "odd" if (feature, setting) == (odd, "off") else feature, 1
        )
        for feature in ("fusions", "speculation")
        for setting in ("on", "off")
    ]
    monkeypatch.setattr(stream, "requests", lambda arguments: made)
    assert main(["verify", "stream", "model"]) == bool(odd)
    assert re.findall(r"FAULT.* with (\w+)", capsys.readouterr().out) == [odd] * bool(odd)


@pytest.mark.full
def test_verify_stream_on_a_relative_path(checkpoint, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(checkpoint.parent)
    assert main(["verify", "stream", checkpoint.name, "--language-model-only"]) == 0
    out, err = capsys.readouterr()
    requests = re.findall(r"fusions (on|off) +([0-9a-f]{64}) +[\d.]+ tokens/s", out)
    assert requests == [(fusions, requests[0][1]) for fusions in ["on"] * 3 + ["off"] * 3]
    assert "3 fused" in err and "3 unfused (its flag is off)" in err


@pytest.mark.full
def test_verify_stream_passes_on_why_a_server_did_not_start(capsys):
    assert main(["verify", "stream", "./no-such-model"]) == 2
    assert "it has no config.json" in capsys.readouterr().err


@pytest.mark.full
def test_verify_range_gives_the_oracles_peaks_and_names_the_first_overflow(
    checkpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(headroom, "_PROMPTS", ["How warm?"])
    assert main(["verify", "range", str(checkpoint), "--language-model-only"]) == 0
    rows = re.findall(r"^ *(\d+|head) +([\d,.]+) +[\d.]+%  (.*)", capsys.readouterr().out, re.M)
    assert [row[0] for row in rows] == ["0", "1", "2", "3", "head"]

    tokenizer, model = AutoTokenizer.from_pretrained(checkpoint), oracles.load(checkpoint)
    tokens = tokenizer.apply_chat_template(
        [{"role": "user", "content": "How warm?"}], add_generation_prompt=True
    )["input_ids"]
    tokens += tokenizer.convert_tokens_to_ids(agent.SCRIPT[1:-1])
    peaks = [[] for _ in range(4)]
    for own, layer in zip(peaks, model.model.language_model.layers, strict=True):
        for module in layer.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(
                    lambda _, x, out, own=own: own.extend((x[0].abs().max(), out.abs().max()))
                )
    oracles.log_probabilities(model, tokens)
    expected = [max(own).item() for own in peaks]
    assert [float(row[1]) for row in rows[:4]] == pytest.approx(expected, abs=0.1)

    def amplify(tensors, config):
        for layer in ("linear_fc1", "linear_fc2"):
            tensors[f"model.visual.blocks.0.mlp.{layer}.weight"] *= 1000

    folder = altered(checkpoint, tmp_path / "loud tower", amplify)
    assert main(["verify", "range", str(folder)]) == 1
    assert "vision overflows FP16 first, at blocks.0.mlp.linear_fc2" in capsys.readouterr().out

    monkeypatch.setattr(headroom, "_PROMPTS", [OVERFLOW])
    folder = with_an_overflow(checkpoint, tmp_path / "model")
    assert main(["verify", "range", str(folder), "--language-model-only"]) == 1
    assert "layer 0 overflows FP16 first, at mlp.down_proj input" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("suite", ["linear", "gdn", "decode", "attention", "moe", "hc", "dsv4"])
def test_each_bench_that_needs_no_server_runs_to_its_end(suite):
    command = [sys.executable, "-m", "inference_patches", "bench", suite]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0 and "ours_us" in result.stdout, result.stderr


@pytest.mark.gpu
def test_verify_on_a_gpu(capsys):
    assert main(["verify"]) == 0
    assert "0 faults, 0 skipped" in capsys.readouterr().out


@pytest.mark.gpu
def test_bench_writes_its_json(tmp_path):
    assert main(["bench", "gdn", "--json", str(tmp_path / "gdn.json")]) == 0
    document = json.loads((tmp_path / "gdn.json").read_text())
    assert list(document) == ["suite", "device", "kernel_hash", "rows"]
    assert [list(row) for row in document["rows"]] == [
        ["case", "ours_us", "unfused_us", "floor_us"]
    ] * 2
