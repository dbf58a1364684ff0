"""Which release serves, and what is said when it is the older."""

import sys

import pytest

from inference_patches.errors import SetupError
from inference_patches.releases import V0_19, V0_35
from inference_patches.runtime.inventory import imagined
from inference_patches.serving import choice, doctor, environment
from inference_patches.synthetic import writer
from tests.support import layouts, mixtures, newer_host
from tests.support.checkpoints import small_mistral, unquantized, with_draft_layer

pytestmark = newer_host.NEEDED
CARDS = imagined("2x32")
MODELS = {
    "dense": lambda checkpoint, folder: checkpoint,
    "drafting": with_draft_layer,
    "16-bit": unquantized,
    "gptq": layouts.as_gptq,
    "mixture": lambda _, folder: writer.write_checkpoint(folder, mixtures.QWEN) or folder,
    "flash-next": lambda _, folder: writer.write_checkpoint(folder, mixtures.TINY) or folder,
    "mistral": lambda _, folder: small_mistral(folder),
    "windowed": lambda _, folder: small_mistral(folder, sliding_window=32),
    "odd heads": lambda _, folder: small_mistral(folder, head_dim=96),
    "gelu": lambda _, folder: small_mistral(folder, hidden_act="gelu"),
}


@pytest.fixture
def examine(checkpoint, tmp_path):
    def examine(model="dense", typed="", cards=CARDS, asked=None):
        folder = MODELS[model](checkpoint, tmp_path / "model")
        diagnosis, command = doctor.examine(str(folder), typed.split(), cards, asked)
        (said,) = (finding.message for finding in diagnosis.findings if finding.check == "host")
        return said, command, diagnosis

    return examine


@pytest.mark.parametrize(
    ("model", "typed"),
    [
        *((model, "") for model in ("dense", "16-bit", "mixture", "mistral")),
        ("drafting", "-sc.method mtp --enable-prefix-caching"),
        ("dense", "-sc.method suffix"),
        ("dense", "-cc.mode 0 --kv-cache-dtype fp8"),
        ("flash-next", "--engram-config.disk_offload true"),
    ],
)
def test_a_gpu_gets_the_newer(examine, model, typed):
    said, command, diagnosis = examine(model, typed)
    assert said == "vLLM 0.35.0" and diagnosis.model["vllm"] == "0.35.0"
    assert f" {newer_host.PYTHON.with_name('vllm')} serve " in command.shell_line()
    assert ("VLLM_SM70_HC_FUSED" in command.environment) == (model == "flash-next")


@pytest.mark.parametrize(
    ("model", "typed", "reason"),
    [
        ("gptq", "", "the checkpoint is gptq"),
        ("odd heads", "", "96 wide"),
        ("gelu", "", "do not cover this architecture"),
        ("dense", "--enable-lora", "LoRA is on"),
        ("dense", "--cpu-offload-gb 1", "--cpu-offload-gb needs"),
        ("dense", "-cc.mode 3", "torch.compile"),
        ("dense", "-sc.method ngram", "not MTP, DFlash2 or suffix"),
        ("dense", "--calculate-kv-scales", "does not know --calculate-kv-scales"),
    ],
)
def test_a_command_that_needs_the_older_gets_it_and_hears_why(examine, model, typed, reason):
    said, command, _ = examine(model, typed)
    assert said.startswith("vLLM 0.19.1, since") and reason in said
    assert "0.35.0" not in command.program


def test_so_does_a_machine_with_no_gpu(examine):
    assert examine(cards=[])[0] == "vLLM 0.19.1, since there is no GPU"


def test_so_does_python_3_10_where_flash_next_is_a_fault(examine, monkeypatch):
    monkeypatch.setattr(environment, "sys", type("", (), vars(sys) | {"version_info": (3, 10)}))
    assert examine()[0] == "vLLM 0.19.1, since vLLM 0.35.0 needs Python 3.11 or later"
    said, command, _ = examine("flash-next")
    assert command is None and "PYTHON=python3.12" in said


def test_so_does_a_machine_that_cannot_install_unless_the_newer_was_asked_for(examine, monkeypatch):
    def fail(*_):
        raise SetupError("pip could not install it.")

    monkeypatch.setattr(environment, "prepare", fail)
    said, command, _ = examine()
    assert command and said == "vLLM 0.19.1, since pip could not install it"
    assert examine(asked=V0_35)[:2] == ("pip could not install it.", None)


@pytest.mark.parametrize(
    ("model", "asked", "fault"),
    [("flash-next", V0_19, "needs vLLM 0.35.0"), ("gptq", V0_35, "has no kernel for gptq")],
)
def test_a_release_that_cannot_run_the_model_is_a_fault(examine, model, asked, fault):
    assert [fault in each.message for each in examine(model, asked=asked)[2].faults()] == [True]


def test_the_users_choice_wins(examine):
    assert examine(asked=V0_19)[0] == "vLLM 0.19.1"


def test_suites_choose_alike():
    assert choice.for_suite(None, 1, None).release is V0_35
    assert str(choice.for_suite(None, 0, None)) == "vLLM 0.19.1, since there is no GPU"
    assert str(choice.for_suite(None, 1, "it has Marlin")) == "vLLM 0.19.1, since it has Marlin"
    assert choice.for_suite(V0_35, 1, "it has Marlin").release is V0_35
