"""Checkpoints through vLLM's real layers and loaders, in this process, one rank at a time."""

import dataclasses
import logging
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from inference_patches import envs
from inference_patches.checkpoints import shapes, writer
from inference_patches.errors import CheckpointError, SetupError
from inference_patches.formats.compressed_tensors import quantize
from tests.oracles.model import dequantized_state, stored_tensors
from tests.support.checkpoints import LAYERS, altered, as_modelopt, with_draft_layer

pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() > 0, reason="needs the CPU platform: set CUDA_VISIBLE_DEVICES="
)
ALL_ROUTES = envs.Routes(linear=True, one_pass_norm=True, fused_projection=True)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for flag in (envs.GDN_QPN8_BA_SPLIT, envs.GDN_RMSNORM_ONEPASS, envs.ANY_DEVICE):
            patch.setenv(flag.name, "1")
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.distributed import parallel_state
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        from inference_patches.hosts.vllm.cpu.worker import use_references

        use_references()
        with set_current_vllm_config(VllmConfig()):
            rendezvous = (tmp_path_factory.mktemp("ranks") / "file").as_uri()
            parallel_state.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
            parallel_state.initialize_model_parallel()
        yield parallel_state
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
        torch.compiler.set_stance("default")


@pytest.fixture
def load(host, monkeypatch, caplog):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    logger = logging.getLogger("vllm.inference_patches")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])

    def load(folder, ranks=1, rank=0, adjust=lambda config: None, **arguments):
        monkeypatch.setattr(host.get_tp_group(), "world_size", ranks)
        monkeypatch.setattr(host.get_tp_group(), "rank_in_group", rank)
        config = EngineArgs(
            model=str(folder), tensor_parallel_size=ranks, language_model_only=True, **arguments
        ).create_engine_config()
        model_config = adjust(config) or config.model_config
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config, model_config=model_config)
        report = [line for line in caplog.messages if line.startswith("Routes of rank")][-1]
        return SimpleNamespace(model=model, config=config, report=report)

    yield load
    torch.set_default_dtype(torch.float32)  # vLLM leaves the model's behind when loading raises


def read_back(layer, columns):
    """The matrix that the layer multiplies by."""
    return layer.quant_method.apply(layer, torch.eye(columns, dtype=torch.half)).T.float()


def assert_rank_holds_its_slices(model, folder, ranks, rank):
    state = dequantized_state(folder)
    layers = model.language_model.model.layers

    def stored(name):
        return state[f"{LAYERS}.{name}.weight"]

    def rows(*matrices, among=ranks):
        return torch.cat([matrix.chunk(among)[rank * among // ranks] for matrix in matrices])

    def columns(name):
        return stored(name).chunk(ranks, dim=1)[rank]

    gdn, attention = layers[0].linear_attn, layers[3].self_attn
    qkv = stored("0.linear_attn.in_proj_qkv").split([512, 512, 1024])
    k_and_v = rows(*(stored(f"3.self_attn.{n}_proj") for n in "kv"), among=min(ranks, 2))
    head = torch.nn.functional.pad(state["lm_head.weight"], (0, 0, 0, 24))
    expected = {
        gdn.in_proj_qkvz: rows(*qkv, stored("0.linear_attn.in_proj_z")),
        gdn.in_proj_ba: rows(*(stored(f"0.linear_attn.in_proj_{n}") for n in "ba")),
        gdn.out_proj: columns("0.linear_attn.out_proj"),
        attention.qkv_proj: torch.cat((rows(stored("3.self_attn.q_proj")), k_and_v)),
        attention.o_proj: columns("3.self_attn.o_proj"),
        model.language_model.lm_head: rows(head),
    }
    for index in (0, 3):
        mlp = layers[index].mlp
        expected[mlp.gate_up_proj] = rows(
            *(stored(f"{index}.mlp.{n}_proj") for n in ("gate", "up"))
        )
        expected[mlp.down_proj] = columns(f"{index}.mlp.down_proj")
    for layer, matrix in expected.items():
        torch.testing.assert_close(read_back(layer, matrix.shape[1]), matrix, rtol=6e-4, atol=1e-7)


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1), (4, 0), (4, 3)])
def test_each_shard_keeps_its_own_scale(load, checkpoint, ranks, rank):
    loaded = load(checkpoint, ranks, rank)
    assert_rank_holds_its_slices(loaded.model, checkpoint, ranks, rank)
    assert "linear: 3 fp16, 11 fp8, 6 nvfp4" in re.sub(r", \d+ host \(.*?\)", "", loaded.report)
    assert "gated norm: 3 one-pass | GDN projection: 3 fused" in loaded.report


def requantize_everything(source, format, strategy):
    """Every linear of the text model in one format, b and a too, each with a scale of its own."""

    def change(tensors, config):
        for name, matrix in dequantized_state(source).items():
            if re.search(r"language_model.*_proj|lm_head", name):
                module = name.removesuffix(".weight")
                for old in [key for key in tensors if key.startswith(f"{module}.")]:
                    del tensors[old]
                parts = dict(quantize(matrix, format))
                if strategy == "tensor":
                    scale = matrix.abs().max() / 448
                    parts = {"weight": (matrix / scale).to(torch.float8_e4m3fn)}
                    parts |= {"weight_scale": scale, "input_scale": torch.ones(1)}
                tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        scheme = config["quantization_config"]
        group = scheme["config_groups"]["group_0" if format == "fp8" else "group_1"]
        group["targets"], group["weights"]["strategy"] = ["Linear"], strategy
        scheme |= {"config_groups": {"all": group}, "ignore": ["re:.*visual.*"]}

    return change


@pytest.mark.parametrize(("format", "strategy"), [("nvfp4", "tensor_group"), ("fp8", "tensor")])
def test_a_scale_that_spans_shards_reaches_them_all(load, checkpoint, tmp_path, format, strategy):
    change = requantize_everything(checkpoint, format, strategy)
    folder = altered(checkpoint, tmp_path / "model", change)
    loaded = load(folder, 2, 1)
    assert_rank_holds_its_slices(loaded.model, folder, 2, 1)
    assert f"3 unfused (qkv/z is {format} and b/a {format}, not fp8 and fp16)" in loaded.report


def test_weights_take_the_checkpoints_bytes_and_one_workspace(load, checkpoint):
    loaded = load(checkpoint)
    stored = stored_tensors(checkpoint)
    text_model = sum(tensor.nbytes for name, tensor in stored.items() if "visual" not in name)
    held = sum(p.untyped_storage().nbytes() for p in loaded.model.language_model.parameters())
    assert held == pytest.approx(text_model, rel=0.02)
    assert loaded.report.endswith("workspace 96.0 MiB")


def test_routes_do_not_depend_on_the_name(load, checkpoint, tmp_path):
    renamed = shutil.copytree(checkpoint, tmp_path / "Llama 7B (copy)")
    assert load(renamed, served_model_name="other").report == load(checkpoint).report


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_a_kv_cache_scheme_loads_and_leaves_the_cache_fp16(load, checkpoint, tmp_path, strategy):
    def change(tensors, config):
        config["quantization_config"]["kv_cache_scheme"]["strategy"] = strategy
        for part in "kv" * (strategy == "attn_head"):
            tensors[f"{LAYERS}.3.self_attn.{part}_scale"] = torch.full((2, 1, 1), 0.03)

    loaded = load(altered(checkpoint, tmp_path / "model", change))
    attention = loaded.model.language_model.model.layers[3].self_attn.attn
    assert attention.kv_cache_torch_dtype == torch.float16 == loaded.config.model_config.dtype
    assert attention._k_scale[0].item() == pytest.approx(0.03, rel=0.01)


def test_an_ignored_head_keeps_the_hosts_path(load, tmp_path):
    writer.write_checkpoint(tmp_path, dataclasses.replace(shapes.DEMO, fp8_head=False))
    loaded = load(tmp_path)
    assert loaded.model.language_model.lm_head.weight.dtype == torch.float16
    assert "10 fp8" in loaded.report and "host (not quantised)" in loaded.report


def test_dummy_weights_load(load, checkpoint):
    layer = load(checkpoint, load_format="dummy").model.language_model.model.layers[0].mlp.down_proj
    assert read_back(layer, 512).isfinite().all()


def set_byte(name, byte):
    return lambda tensors, config: tensors[name].view(torch.uint8)[-1].fill_(byte)


def replace(name, convert):
    return lambda tensors, config: tensors.update({name: convert(tensors[name])})


Z = f"{LAYERS}.1.linear_attn.in_proj_z"
UP = f"{LAYERS}.2.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_byte(f"{Z}.weight", 0x7F), "layers.1.linear_attn.in_proj_z.weight holds NaN"),
        (set_byte(f"{UP}.weight_scale", 0xFF), "layers.2.mlp.up_proj.weight_scale holds NaN"),
        (replace("lm_head.weight_scale", lambda t: t * torch.inf), "lm_head.weight_scale holds"),
        (replace(f"{UP}.weight_global_scale", torch.zeros_like), "up_proj.weight_global_scale is"),
        (replace(f"{Z}.weight", torch.Tensor.bfloat16), "in_proj_z.weight is torch.bfloat16"),
        (lambda t, c: t.pop(f"{UP}.weight_packed"), "no .*layers.2.mlp.up_proj.weight_packed"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(load, checkpoint, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        load(altered(checkpoint, tmp_path / "model", change))


def test_a_shard_boundary_inside_a_group_names_the_sizes_that_work(load, tmp_path):
    writer.write_checkpoint(tmp_path, dataclasses.replace(shapes.DEMO, mlp=4 * 232))
    with pytest.raises(CheckpointError, match=r"down_proj: .*232 of 928 .* this layer: 1, 2\."):
        load(tmp_path, 4)


def test_fp8_alone_splits_inside_a_group(load, tmp_path):
    writer.write_checkpoint(tmp_path, dataclasses.replace(shapes.DEMO, mlp=4 * 232, nvfp4_layers=0))
    assert_rank_holds_its_slices(load(tmp_path, 4, 2).model, tmp_path, 4, 2)


def test_another_dtype_is_refused_with_the_cure(load, checkpoint):
    with pytest.raises(SetupError, match="--dtype half"):
        load(checkpoint, dtype="bfloat16")


def test_lora_keeps_the_unfused_route(load, checkpoint):
    assert "GDN projection: 3 unfused (LoRA is on)" in load(checkpoint, enable_lora=True).report


def test_speculation_keeps_the_unfused_route_and_its_draft_loads(
    load, checkpoint, tmp_path, caplog
):
    folder = with_draft_layer(checkpoint, tmp_path / "model")

    def speculating():
        mtp = {"method": "mtp", "num_speculative_tokens": 2}
        return {"speculative_config": mtp, "enable_prefix_caching": True}

    report = load(folder, **speculating()).report
    assert report.count("3 unfused (speculation keeps several states per request)") == 2
    assert "Speculation together with prefix caching" in caplog.text
    draft = load(folder, adjust=lambda c: c.speculative_config.draft_model_config, **speculating())
    assert "linear: 1 fp8, 5 host (not quantised)" in draft.report


class HostFusedNorm(torch.nn.Module):
    pass


@pytest.mark.parametrize(
    ("change", "kind", "route"),
    [
        (
            lambda g: setattr(g, "gqa_interleaved_layout", True),
            "GDN projection",
            "unfused (the row",
        ),
        (
            lambda g: setattr(g.in_proj_ba, "bias", torch.nn.Parameter(torch.ones(16))),
            "GDN projection",
            "unfused (a projection has a bias)",
        ),
        (lambda g: setattr(g, "norm", HostFusedNorm()), "gated norm", "host (the host's HostFused"),
    ],
)
def test_a_layer_outside_a_contract_says_why(load, checkpoint, change, kind, route):
    gdn = load(checkpoint).model.language_model.model.layers[0].linear_attn
    change(gdn)
    gdn.choose_routes(ALL_ROUTES)
    assert gdn.routes_taken[kind].startswith(route)
    assert gdn.fused_projection == (kind != "GDN projection")


@pytest.mark.parametrize(("release", "refused"), [("13.0", True), ("12.8", False)])
def test_an_assembler_without_volta_is_named(host, tmp_path, monkeypatch, release, refused):
    from inference_patches.hosts.vllm.admission import require_volta_assembler

    ptxas = tmp_path / "ptxas"
    ptxas.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.88\n")
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    if refused:
        with pytest.raises(SetupError, match="Unset TRITON_PTXAS_PATH"):
            require_volta_assembler()
    else:
        assert require_volta_assembler() is None


@pytest.mark.parametrize(
    ("algorithm", "separate_file", "linears"),
    [
        ("MIXED_PRECISION", False, "3 fp16, 8 fp8, 9 nvfp4"),
        ("MIXED_PRECISION", True, "3 fp16, 8 fp8, 9 nvfp4"),
        ("NVFP4", False, "3 fp16, 17 nvfp4"),
        ("NVFP4", True, "3 fp16, 17 nvfp4"),
        ("FP8", False, "3 fp16, 17 fp8"),
    ],
)
def test_modelopt_loads_with_each_shards_own_scale(
    load, checkpoint, tmp_path, algorithm, separate_file, linears
):
    folder = as_modelopt(checkpoint, tmp_path / "model", algorithm, separate_file)
    for ranks, rank in ((1, 0), (2, 1)):
        loaded = load(folder, ranks, rank)
        assert_rank_holds_its_slices(loaded.model, folder, ranks, rank)
        assert f"linear: {linears} |" in re.sub(r", \d+ host \(.*?\)", "", loaded.report)
        assert loaded.config.cache_config.cache_dtype == "auto"


MLP = f"{LAYERS}.0.mlp"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors, layers: tensors[f"{MLP}.up_proj.weight_scale_2"].zero_(),
            "up_proj.weight_scale_2 is zero",
        ),
        (lambda tensors, layers: layers.pop(f"{MLP}.up_proj"), "up_proj is not quantised"),
        (lambda tensors, layers: layers.pop(f"{MLP}.down_proj"), "uint8 codes for .*down_proj"),
    ],
)
def test_a_modelopt_checkpoint_at_odds_with_its_config_is_refused(
    load, checkpoint, tmp_path, change, message
):
    whole = as_modelopt(checkpoint, tmp_path / "whole", "MIXED_PRECISION")
    folder = altered(
        whole,
        tmp_path / "model",
        lambda tensors, config: change(tensors, config["quantization_config"]["quantized_layers"]),
    )
    with pytest.raises(CheckpointError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("ignored", "layer"),
    [
        (r"re:.*self_attn\.[qkv]_proj", "qkv_proj"),
        ("re:.*out_proj", "out_proj"),
        ("lm_head", "lm_head"),
    ],
)
def test_codes_in_an_ignored_layer_are_refused(load, checkpoint, tmp_path, ignored, layer):
    def ignore(tensors, config):
        config["quantization_config"]["ignore"].append(ignored)

    with pytest.raises(CheckpointError, match=f"float8_e4m3fn codes for .*{layer}"):
        load(altered(checkpoint, tmp_path / "model", ignore))
