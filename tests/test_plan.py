"""Routes and reasons from facts alone. The served tests hold them to loaded models."""

import dataclasses

import pytest
import torch

from inference_patches.checkpoints import files
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.text_config import TextConfig
from inference_patches.envs import FeatureFlags
from inference_patches.plan import Cards, EngineConfig, GdnPath, Model, Plan

ALL = FeatureFlags(True, True, True, attention=True, hyper_connection=True, fused_decode=True)
HYPER_CONNECTIONS = {"hc_count": 4, "hc_lowrank": 32}


@pytest.fixture
def plan(checkpoint):
    read = files.read(str(checkpoint))

    def plan(text=(), flags=(), **engine):
        model = Model(
            TextConfig.read(read.text.settings | dict(text)), Layout(read.declaration, read.headers)
        )
        features = dataclasses.replace(ALL, **dict(flags))
        return Plan(model, EngineConfig(features, Cards.VOLTA, **engine))

    return plan


@pytest.mark.parametrize(
    ("facts", "path"),
    [
        ({}, GdnPath.FUSED_STEP),
        ({"flags": {"fused_decode": False}}, GdnPath.FUSED_PROJECTION),
        ({"text": {"hidden_act": "gelu"}}, GdnPath.FUSED_PROJECTION),
        ({"flags": {"fused_decode": False, "fused_projection": False}}, GdnPath.APART),
        ({"text": {"model_type": "qwen3_next"}}, GdnPath.APART),
        ({"has_lora": True}, GdnPath.APART),
    ],
)
def test_the_plan_names_a_gdn_layers_path(plan, facts, path):
    assert plan(**facts).gdn("model.layers.0.linear_attn").path is path


@pytest.mark.parametrize(
    ("text", "engine", "found", "route"),
    [
        ({}, {"ranks": 4}, None, "fused, sharded over 4 ranks"),
        ({}, {"ranks": 4}, "no NVLink", "fused, unsharded (no NVLink)"),
        ({}, {"ranks": 8}, None, "fused, unsharded (the kernels shard over 2 or 4 ranks, not 8)"),
        ({}, {"has_lora": True}, None, "host (LoRA is on)"),
        ({}, {"dtype": torch.bfloat16}, None, "fused"),
        ({"hc_count": 2}, {}, None, "host (the kernels take 4 streams, not 2)"),
        ({"hc_lowrank": 12}, {}, None, "host (the low rank is 12, not a multiple of 8 up to 320)"),
    ],
)
def test_hyper_connections_get_a_route_and_its_reason(plan, text, engine, found, route):
    made = plan(HYPER_CONNECTIONS | text, **engine).knowing({"peer memory": found})
    assert str(made.hyper_connections) == route


@pytest.mark.parametrize(
    ("engine", "route"),
    [
        ({}, "peer memory, with the norm"),
        ({"stages": 2}, "host (a pipeline stage hands on whole outputs)"),
        ({"speculation": "eagle3"}, "host (eagle3 reads the layers' outputs)"),
    ],
)
def test_the_all_reduce_is_left_to_a_norm_only_where_nothing_reads_it_first(plan, engine, route):
    made = plan(flags={"hyper_connection": False}, ranks=2, **engine)
    assert str(made.all_reduce) == route
