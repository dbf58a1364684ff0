import shlex

import pytest

from inference_patches.serving import launch
from inference_patches.serving.arguments import given_options, split_model

V100, H100 = (7, 0), (9, 0)
ROUTES = {
    "VLLM_SM70_QUANT_LINEAR": "1",
    "VLLM_SM70_GDN_RMSNORM_ONEPASS": "1",
    "VLLM_SM70_GDN_QPN8_BA_SPLIT": "1",
    "VLLM_SM70_ATTENTION": "1",
    "VLLM_SM70_DECODE_FUSED": "1",
}


def flags(command):
    return {name: value for name, value in command.environment.items() if "SM70" in name}


def plan(model, arguments, gpus):
    return launch.plan(model, arguments, gpus, {"--tensor-parallel-size": "4"}, {})


def test_on_v100s():
    command = plan("model", [], [V100] * 4)
    options = given_options(command.arguments)
    assert (options["--dtype"], options["--host"]) == ("float16", "127.0.0.1")
    assert flags(command) == ROUTES and command.environment["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize("gpus", [[], [H100]])
def test_elsewhere_it_admits_the_device(gpus):
    assert flags(plan("model", [], gpus)) == ROUTES | {"VLLM_SM70_ANY_DEVICE": "1"}


@pytest.mark.parametrize(
    "typed", ["-tp 2", "-tp=2", "--tensor-parallel-size 2", "--tensor_parallel_size=2"]
)
def test_the_users_arguments_win(typed):
    arguments = [*typed.split(), "--host", "0.0.0.0", "--port=9000", "--max_model_len", "-1"]
    command = plan("model", arguments, [V100] * 4)
    assert command.arguments == ["model", "--dtype", "float16", *arguments]
    assert command.url() == "http://127.0.0.1:9000"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_files_settings_win(tmp_path, encoding):
    file = tmp_path / "serve.yaml"
    file.write_text("host: '::1'\r\ntensor_parallel_size: 2\r\nmodel: some/model\r\n", encoding)
    model, arguments = split_model(["--config", str(file)])
    command = plan(model, arguments, [V100] * 4)
    assert command.arguments[:5] == ["some/model", "--dtype", "float16", "--max-model-len", "auto"]
    assert command.arguments[5:] == arguments and command.url() == "http://[::1]:8000"


@pytest.mark.parametrize("typed", ["m --port 1", "--model m --port 1", "--port 1 --model=m"])
def test_the_model_is_found(typed):
    assert split_model(typed.split()) == ("m", ["--port", "1"])


def test_turning_the_norm_off_turns_the_projection_off(monkeypatch):
    monkeypatch.setenv("VLLM_SM70_GDN_RMSNORM_ONEPASS", "off")
    assert flags(plan("model", [], [V100])) == {
        "VLLM_SM70_QUANT_LINEAR": "1",
        "VLLM_SM70_GDN_RMSNORM_ONEPASS": "0",
        "VLLM_SM70_ATTENTION": "1",
    }


def test_the_printed_line_is_the_command():
    command = plan("my models/a", ["-cc", '{"mode": 0}'], [V100])
    settings = [f"{name}={value}" for name, value in command.environment.items()]
    assert shlex.split(command.shell_line()) == [*settings, "vllm", "serve", *command.arguments]
