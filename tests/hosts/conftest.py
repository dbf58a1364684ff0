import logging
from types import SimpleNamespace

import pytest
import torch

from inference_patches import envs
from tests.oracles import model


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return model.load(checkpoint)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """vLLM with the plugin, in this process."""
    if torch.cuda.device_count():
        pytest.skip("needs the CPU platform: set CUDA_VISIBLE_DEVICES=")
    with pytest.MonkeyPatch.context() as patch:
        for flag in (
            envs.DECODE_FUSED,
            envs.ANY_DEVICE,
        ):
            patch.setenv(flag.name, "1")
        for name in ("Stream", "Event"):  # which some layers make as they are built
            patch.setattr(torch.cuda, name, type(name, (), {"__init__": lambda *_, **__: None}))
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.distributed import parallel_state
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        with set_current_vllm_config(VllmConfig()):
            rendezvous = (tmp_path_factory.mktemp("ranks") / "file").as_uri()
            parallel_state.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
            parallel_state.initialize_model_parallel()
        yield parallel_state
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


@pytest.fixture
def load(host, monkeypatch, caplog):
    """Loads one rank of a checkpoint through vLLM's real layers and loaders."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.models import registry

    # To keep CUDA out, vLLM would look at each architecture in a process of its own.
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
    logger = logging.getLogger("vllm.inference_patches")

    def load(folder, ranks=1, rank=0, adjust=lambda config: None, **arguments):
        monkeypatch.setattr(host.get_tp_group(), "world_size", ranks)
        monkeypatch.setattr(host.get_tp_group(), "rank_in_group", rank)
        arguments = {"tensor_parallel_size": ranks, "language_model_only": True} | arguments
        config = EngineArgs(model=str(folder), **arguments).create_engine_config()
        monkeypatch.setattr(logger, "handlers", [caplog.handler])  # vLLM has just reset them
        model_config = adjust(config) or config.model_config
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config, model_config=model_config)
        report = [line for line in caplog.messages if line.startswith("Routes of rank")][-1]
        return SimpleNamespace(model=model, config=config, report=report)

    yield load
    torch.set_default_dtype(torch.float32)  # vLLM leaves the model's behind when loading raises
