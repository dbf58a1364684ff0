"""A Qwen3.5-style mixture of experts through vLLM's real layers and loaders."""

import pytest

from inference_patches.errors import CheckpointError, SetupError
from inference_patches.plan import GdnPath
from inference_patches.synthetic import writer
from tests.oracles import model as oracles
from tests.support import layouts, mixtures, near_ties, served
from tests.support.checkpoints import LAYERS, altered
from tests.support.loaded import assert_experts_add_up
from tests.support.served import Server

EXPERT = f"{LAYERS}.1.mlp.experts.5"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    writer.write_checkpoint(folder, mixtures.QWEN)
    return folder


@pytest.mark.parametrize(
    ("layout", "scheme", "format", "ranks"),
    [
        ("compressed-tensors", "nvfp4", "nvfp4", 4),
        ("modelopt", "nvfp4", "nvfp4", 2),
        ("modelopt", "tensor", "fp8", 2),
        ("compressed-tensors", "channel", "fp8", 2),
        ("fp8", "block", "fp8_block", 1),
        ("fp8", "block", "fp8_block", 4),
    ],
)
def test_the_ranks_shares_add_up_to_transformers_block(
    load, host, monkeypatch, mixture, tmp_path, layout, scheme, format, ranks
):
    """Each expert and shard has a global scale of its own."""
    folder = layouts.write(layout, mixture, tmp_path / "model", {r"\.experts\.": scheme, "": None})
    monkeypatch.setattr(host.get_tp_group(), "all_reduce", lambda share: share)
    assert_experts_add_up(load, folder, ranks, format)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, c: [t.pop(n) for n in list(t) if EXPERT in n], "lacks .*experts.5.gate_proj"),
        (lambda t, c: t[f"{EXPERT}.up_proj.weight_global_scale"].zero_(), "zero or not finite"),
        (lambda t, c: c["text_config"].update(moe_intermediate_size=64), "config.json describes"),
    ],
)
def test_a_broken_expert_is_named(load, mixture, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        load(altered(mixture, tmp_path / "model", change))


def test_its_layers_take_the_dense_models_fusions(load, mixture):
    loaded = load(mixture)
    layers = loaded.model.language_model.model.layers
    assert [layer.linear_attn.path for layer in layers[:3]] == [GdnPath.FUSED_STEP] * 3
    assert "decoder: 4 fused" in loaded.report


def test_the_invariant_mode_refuses_it(load, mixture, monkeypatch):
    monkeypatch.setenv("VLLM_SM70_BATCH_INVARIANT", "1")
    with pytest.raises(SetupError, match="its MLP is a mixture of experts"):
        load(mixture)


def test_expert_parallelism_is_refused_with_the_reason(load, mixture):
    with pytest.raises(SetupError, match="expert or data parallelism is on"):
        load(mixture, 2, enable_expert_parallel=True)


@pytest.mark.full
def test_two_ranks_serve_it_as_transformers_does(mixture, tmp_path):
    mixture = near_ties.with_quiet_routers(mixture, tmp_path / "model")
    command = [*served.SERVE, str(mixture), "-tp=2", "--language-model-only"]
    with Server(command, served.NO_GPU, tmp_path / "log") as server:
        server.wait_until_ready()
        assert near_ties.worst_distance(server, oracles.load(mixture)) <= near_ties.LIMIT
