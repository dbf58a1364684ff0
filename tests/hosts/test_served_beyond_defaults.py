"""What leaves part of the work to vLLM's own layers: with no GPU, and on the kernels."""

import contextlib

import pytest

from inference_patches.errors import SetupError
from tests.oracles import model as oracles
from tests.support import lora, served
from tests.support.checkpoints import small_decoder, text_only, unquantized
from tests.support.served import Server

full = pytest.mark.full
ADAPTERS = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, full])])
def start(request, tmp_path):
    @contextlib.contextmanager
    def start(folder, *arguments, flags=(), ranks=1, serve=served.SERVE):
        command = [*serve, str(folder), *served.TINY, *arguments]
        environment = served.NO_GPU | {"VLLM_SM70_ANY_DEVICE": "1"}
        if request.param == "gpu":
            command += ["--gpu-memory-utilization=0.02"]
            environment = served.as_v100s(ranks, tmp_path / "caches")
        with Server(command, environment | dict(flags), tmp_path / "log") as server:
            yield server.wait_until_ready()

    return start


def distance(server, model, **request):
    completions = (served.complete(server, length, **request) for length in (7, 70))
    return max(max(served.distances(model, each)) for each in completions)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=full)])
def test_a_lora_adapter_changes_the_model_or_is_refused(start, checkpoint, oracle, tmp_path, ranks):
    roots = {"whole": lora.WHOLE, "text": lora.TEXT_ONLY, "foreign": "transformer"}
    merged, *_ = (lora.write(checkpoint, tmp_path / name, root) for name, root in roots.items())
    given = "--enable-lora", "--lora-modules", f"whole={tmp_path}/whole", f"text={tmp_path}/text"
    split = ["-tp=2", "--distributed-executor-backend=mp"] if ranks > 1 else []
    with start(checkpoint, *given, *split, flags=ADAPTERS, ranks=ranks) as server:
        assert "GDN projection: 3 unfused (LoRA is on)" in server.route_reports()[0]
        assert distance(server, merged, model_name="whole") <= served.TOLERANCE
        assert distance(server, merged, model_name="text") <= served.TOLERANCE
        foreign = {"lora_name": "foreign", "lora_path": str(tmp_path / "foreign")}
        with pytest.raises(SetupError, match="would change nothing"):
            server.send("/v1/load_lora_adapter", **foreign)
        plain = served.complete(server, 20)
        assert max(served.distances(oracle, plain)) <= served.TOLERANCE
        assert min(served.distances(merged, plain)) > 10 * served.TOLERANCE


FAMILIES = {
    "Gemma": ({"head_dim": 64, "tie_word_embeddings": False}, "2 Volta"),  # a gated GELU
    "Phi3": ({"hidden_size": 384, "pad_token_id": 0, "eos_token_id": 1}, "heads are 96 wide"),
    "Phi": ({"num_key_value_heads": 4}, "2 Volta"),  # biases, LayerNorm and a plain GELU
}


@full
@pytest.mark.parametrize("family", FAMILIES)
def test_another_dense_architecture_agrees_with_transformers(start, tmp_path, family):
    settings, attention = FAMILIES[family]
    with start(folder := small_decoder(tmp_path / "model", family, **settings)) as server:
        assert attention in server.route_reports()[0]
        assert distance(server, oracles.load(folder)) <= served.TOLERANCE


@full
@pytest.mark.parametrize("flag", ["QUANT_LINEAR", "GDN_RMSNORM_ONEPASS", "ATTENTION"])
def test_one_flag_alone_serves_on_a_plain_vllm_serve(start, checkpoint, oracle, tmp_path, flag):
    folder = checkpoint if flag == "QUANT_LINEAR" else unquantized(checkpoint, tmp_path / "model")
    with start(folder, flags={f"VLLM_SM70_{flag}": "1"}, serve=served.plain_vllm_serve()) as server:
        assert ("3 one-pass" in server.route_reports()[0]) == (flag == "GDN_RMSNORM_ONEPASS")
        assert distance(server, oracle) <= served.TOLERANCE


@full
def test_offloaded_weights_and_ngram_drafts_agree_with_transformers(start, checkpoint, oracle):
    drafts = "-sc.method=ngram", "-sc.num_speculative_tokens=3"
    with start(checkpoint, "--cpu-offload-gb=0.002", *drafts) as server:
        assert "weights are offloaded" in server.route_reports()[0]
        assert distance(server, oracle) <= served.TOLERANCE


@full
def test_a_text_only_export_is_served(start, checkpoint, oracle, tmp_path):
    with start(text_only(checkpoint, tmp_path / "model")) as server:
        assert "decoder: 4 fused" in server.route_reports()[0]
        assert distance(server, oracle) <= served.TOLERANCE
