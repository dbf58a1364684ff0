import os
import shlex
import socket
import subprocess

import pytest

from inference_patches.cli import main
from inference_patches.errors import SetupError
from inference_patches.runtime import inventory
from inference_patches.serving import arguments, launch

V100, H100 = (7, 0), (9, 0)
ROUTES = {
    "VLLM_SM70_QUANT_LINEAR": "1",
    "VLLM_SM70_GDN_RMSNORM_ONEPASS": "1",
    "VLLM_SM70_GDN_QPN8_BA_SPLIT": "1",
    "VLLM_SM70_ATTENTION": "1",
    "VLLM_SM70_DECODE_FUSED": "1",
}


def flags(gpus):
    return {
        name: value for name, value in launch.variables(gpus, False, {}).items() if "SM70" in name
    }


def compose(*words):
    line, chosen = arguments.read(words), {"tensor_parallel_size": 4}
    return launch.compose(line, [V100], chosen, launch.variables([V100], False, line.options))


def test_on_v100s():
    command = compose("model")
    assert (command.options["dtype"], command.url()) == ("float16", "http://127.0.0.1:8000")
    assert flags([V100]) == ROUTES and command.environment["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize("gpus", [[], [H100]])
def test_elsewhere_it_admits_the_device(gpus):
    assert flags(gpus) == ROUTES | {"VLLM_SM70_ANY_DEVICE": "1"}


@pytest.mark.parametrize(
    "typed", ["-tp 2", "-tp=2", "--tensor-parallel 2", "--tensor_parallel_size=2"]
)
def test_the_users_arguments_win(typed):
    words = [*typed.split(), "--host", "0.0.0.0", "--port=9000", "--max_model_len", "-1"]
    command = compose("model", *words)
    assert command.arguments == ["model", "--dtype", "float16", *words]
    assert command.url() == "http://127.0.0.1:9000"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_files_settings_win(tmp_path, encoding):
    file = tmp_path / "serve.yaml"
    file.write_text("host: '::1'\r\ntensor_parallel_size: 2\r\nmodel: some/model\r\n", encoding)
    command = compose("--config", str(file))
    assert command.arguments[:5] == ["some/model", "--dtype", "float16", "--max-model-len", "auto"]
    assert command.arguments[5:] == ["--config", str(file)] and command.url() == "http://[::1]:8000"


def test_turning_the_norm_off_turns_the_projection_off(monkeypatch):
    monkeypatch.setenv("VLLM_SM70_GDN_RMSNORM_ONEPASS", "off")
    assert flags([V100]) == {
        "VLLM_SM70_QUANT_LINEAR": "1",
        "VLLM_SM70_GDN_RMSNORM_ONEPASS": "0",
        "VLLM_SM70_ATTENTION": "1",
    }


def test_the_printed_line_is_the_command_whatever_the_path_holds(monkeypatch):
    command = compose("my models/a", "-cc", '{"mode": 0}')
    settings = [f"{name}={value}" for name, value in command.environment.items()]
    for path, program in ((os.path.dirname(command.program), "vllm"), ("", command.program)):
        monkeypatch.setenv("PATH", path)
        assert shlex.split(command.shell_line()) == [
            *settings,
            program,
            "serve",
            *command.arguments,
        ]


BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
MIXED = [("GPU-aa", "RTX 3060", (8, 6)), ("GPU-b1", "V100", V100), ("GPU-b2", "V100", V100)]


def choose_cards(monkeypatch, cards, typed):
    monkeypatch.setattr(os, "environ", {} if typed is None else {"CUDA_VISIBLE_DEVICES": typed})
    monkeypatch.setattr(inventory, "installed", lambda: [inventory.Installed(*c) for c in cards])
    return inventory.choose_cards.__wrapped__()


@pytest.mark.parametrize(
    ("cards", "typed", "settings"),
    [
        (MIXED, None, BY_BUS | {"CUDA_VISIBLE_DEVICES": "1,2"}),
        (MIXED, "GPU-b2, GPU-B1", BY_BUS | {"CUDA_VISIBLE_DEVICES": "2,1"}),
        (MIXED, "1,2", BY_BUS),
        (MIXED[1:], "GPU-b2", BY_BUS | {"CUDA_VISIBLE_DEVICES": "1"}),
        (MIXED[1:], None, {}),
        (MIXED[:1], None, {}),
    ],
)
def test_cuda_and_vllm_both_get_the_cards_meant(monkeypatch, cards, typed, settings):
    assert choose_cards(monkeypatch, cards, typed) == settings
    assert settings.items() <= os.environ.items()


@pytest.mark.parametrize("typed", ["GPU-c", "GPU-b"])
def test_a_uuid_of_no_card_or_of_two_is_named(monkeypatch, typed):
    with pytest.raises(SetupError, match=f"names {typed}, which is not one card"):
        choose_cards(monkeypatch, MIXED, typed)


@pytest.mark.parametrize("typed", ["--api-key s3cret", "--api_k=s3cret", "--api-key s3cret s3cret"])
def test_the_printed_line_takes_a_key_from_the_shell_and_does_not_run_without(typed):
    command = compose("model", *typed.split(), "--port", "9000")
    assert "s3cret" not in command.shell_line() + str(command.shown_arguments())
    echo = ["sh", "-c", "echo " + command.shell_line().partition(" serve ")[2]]
    assert subprocess.run(echo, env={}, capture_output=True).returncode != 0
    filled = subprocess.check_output(echo, env={"API_KEY": "s3cret"}, text=True)
    assert filled.split() == command.arguments


def test_a_port_in_use_is_one_message_before_any_check(capsys):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:  # as vLLM listens
        port = taken.getsockname()[1]
        assert main(["serve", "./model", f"--port={port}"]) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith(f"inference-patches: Port {port} is in use.")
