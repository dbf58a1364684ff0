"""Checkpoints that the real quantisers write, against the weights that those tools read back."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from inference_patches.synthetic import chat_demo, writer
from tests.oracles import model as oracles
from tests.support import agent, mixtures, near_ties, served
from tests.support.checkpoints import for_online_fp8, unquantized, with_draft_layer
from tests.support.loaded import assert_rank_holds_its_slices
from tests.support.quantizers import RECIPES
from tests.support.served import Server

pytestmark = pytest.mark.full
PYTHON = Path(sys.prefix, "quantizers", "bin", "python")
SETTINGS = {"TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2", "HF_HUB_OFFLINE": "1"}
# The model, the recipe and the ranks.
SERVED = [
    ("dense", "llmcompressor", 1),
    ("dense", "gptqmodel act-order", 1),
    ("dense", "auto-round", 2),
    ("mixture", "llmcompressor zeros", 1),
    ("mixture", "autoawq", 2),
]


@pytest.fixture(scope="module")
def source(checkpoint, tmp_path_factory):
    @functools.cache
    def source(model):
        folder, quantized = tmp_path_factory.mktemp(model), checkpoint
        if model == "mixture":
            writer.write_checkpoint(folder / "loud", mixtures.QWEN)
            quantized = near_ties.with_quiet_routers(folder / "loud", folder / "quiet")
        return with_draft_layer(unquantized(quantized, folder / "plain"), folder / "model")

    return source


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def written(source, recipe):
        folder = tmp_path_factory.mktemp("tool") / "model"
        command = [PYTHON, "-m", "tests.support.quantizers", source, folder, recipe]
        paths = {"PYTHONPATH": str(Path(__file__).parents[2])}
        environment = os.environ | served.NO_GPU | SETTINGS | paths
        subprocess.run(command, env=environment, cwd=folder.parent, check=True)
        return folder

    return written


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def start(request, tmp_path):
    def start(folder, ranks, *arguments):
        command = [*served.SERVE, str(folder), f"-tp={ranks}", *arguments]
        if request.param == "cpu":
            return Server([*command, *served.TINY], served.NO_GPU, tmp_path / "log")
        command += [*served.SMALL, "--language-model-only", "--distributed-executor-backend=mp"]
        return Server(command, served.as_v100s(ranks, tmp_path / "caches"), tmp_path / "log")

    return start


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_ranks_hold_what_the_tool_reads(load, source, written, recipe):
    folder = written(source("dense"), recipe)
    for ranks in (1,) if "act-order" in recipe else (1, 2):
        assert_rank_holds_its_slices(load(folder, ranks, ranks - 1).model, folder, ranks, ranks - 1)


def assert_agrees_and_speculates(server, folder, is_mixture):
    assert all("decoder: 4 fused" in r or "decoder: 1 fused" in r for r in server.route_reports())
    if is_mixture:
        assert near_ties.worst_distance(server, oracles.load(folder)) <= near_ties.LIMIT
    else:
        assert served.worst_distance(server, oracles.load(folder)) <= served.TOLERANCE
    assert sum(server.metric("spec_decode_num_accepted_tokens_total")) > 0


@pytest.mark.parametrize(("model", "recipe", "ranks"), SERVED)
def test_it_is_served_as_transformers_does(start, source, written, model, recipe, ranks):
    folder = written(source(model), recipe)
    with start(folder, ranks, "--speculation=mtp") as server:
        assert_agrees_and_speculates(server.wait_until_ready(), folder, model == "mixture")


@pytest.mark.parametrize("options", [[], ["--quantization=fp8"]], ids=["as stored", "fp8"])
def test_a_16_bit_checkpoint_is_served(start, source, tmp_path, options):
    folder = for_online_fp8(source("dense"), tmp_path / "model") if options else source("dense")
    with start(folder, 2, "--speculation=mtp", *options) as server:
        assert_agrees_and_speculates(server.wait_until_ready(), folder, is_mixture=False)


def errors_beside_fp16(model, completions):
    """The server's errors, and those of transformers in FP16 on the same tokens."""
    rounded, ours, stock = oracles.in_fp16(model), [], []
    for tokens, tops in completions:
        exact, theirs = (oracles.log_probabilities(each, tokens[:-1]) for each in (model, rounded))
        ours.append(served.errors(tops, exact))
        stock += [row[list(top)] for top, row in zip(tops, theirs - exact, strict=True)]
    return torch.cat(ours).abs(), torch.cat(stock).abs()


def test_real_weights(start, written, request):
    from huggingface_hub import snapshot_download

    source = snapshot_download(chat_demo.SOURCE, allow_patterns=["*.json", "model.safetensors"])
    folder = written(source, "llmcompressor zeros")
    with start(folder, 1) as server:
        assert "120 int4" in server.wait_until_ready().route_reports()[0]
        agent.assert_knows_a_capital(server)
        ours, stock = errors_beside_fp16(oracles.load(folder), served.completions(server))
    for name, errors in (("ours", ours), ("transformers in FP16", stock)):
        print(f"{name}: median {errors.median():.4f}, largest {errors.max():.4f}")
    assert all(ours.quantile(q) <= 1.2 * stock.quantile(q) for q in (0.5, 0.99))
    if request.node.get_closest_marker("gpu"):
        reason = "0.073 on an H200, from FP16 itself: see docs/checkpoints.md"
        request.applymarker(pytest.mark.xfail(reason=reason))
    assert ours.max() <= served.TOLERANCE
