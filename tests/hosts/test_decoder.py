"""Which models get our decoder layers, and that vLLM's compiler can trace them."""

from unittest import mock

import pytest
import torch

from inference_patches import envs
from inference_patches.errors import SetupError
from tests.support.checkpoints import small_mistral, unquantized


def test_a_16_bit_model_gets_the_fusions(load, checkpoint, tmp_path):
    report = load(unquantized(checkpoint, tmp_path / "model")).report
    assert "linear: 20 fp16" in report and "decoder: 4 fused" in report
    assert "GDN projection: 3 fused" in report


def test_lora_keeps_the_hosts_layers(load, checkpoint):
    assert "decoder: 4 host (LoRA is on)" in load(checkpoint, enable_lora=True).report


@pytest.mark.parametrize(
    ("module", "attribute", "value", "reason"),
    [
        ("1", "layer_scale", True, "it scales its blocks' outputs"),
        ("3.self_attn", "attn_output_gate", False, "no output gate"),
        ("3.self_attn.rotary_emb", "is_neox_style", False, "RoPE"),
        ("2.mlp.down_proj", "bias", torch.nn.Parameter(), "a bias"),
    ],
)
def test_one_layer_outside_the_contract_stops_the_invariant_mode(
    load, checkpoint, monkeypatch, module, attribute, value, reason
):
    from inference_patches.hosts.vllm import routing
    from inference_patches.hosts.vllm.planning import plan_of

    with mock.patch.object(routing, "after_load", lambda model, plan, device: plan):
        loaded = load(checkpoint)
    layers = loaded.model.language_model.model.layers
    monkeypatch.setattr(layers.get_submodule(module), attribute, value)
    monkeypatch.setenv(envs.BATCH_INVARIANT.name, "1")
    with pytest.raises(SetupError, match=f"BATCH_INVARIANT=1 needs .*{reason}"):
        routing.after_load(loaded.model, plan_of(loaded.config), torch.device("cpu"))
    assert not any(hasattr(layer, "fused") for layer in layers)


def test_another_architecture_says_why(load, tmp_path):
    assert "its layers are not Qwen3.5's" in load(small_mistral(tmp_path)).report


def test_traced_at_512_tokens_the_graph_gives_one_token_its_eager_bits(load, checkpoint):
    from vllm.forward_context import set_forward_context

    loaded = load(checkpoint)
    layers, graphs = loaded.model.language_model.model.layers, []

    def forward(x, positions):
        residual = None
        for layer in layers:
            x, residual = layer(x, residual, positions)
        return x, residual

    def keep(graph, inputs):
        graphs.append((graph, inputs))
        return graph

    prompt, token = ((torch.randn(n, 256).half(), torch.arange(n)) for n in (512, 1))
    for tensor in prompt:
        torch._dynamo.mark_dynamic(tensor, 0)
    with torch.no_grad(), set_forward_context(None, loaded.config):
        with torch.compiler.set_stance("default"):
            torch.compile(forward, backend=keep, fullgraph=True)(*prompt)
        ((graph, inputs),) = graphs
        swaps = {id(old): new for old, new in zip(prompt, token, strict=True)}
        traced = graph(*(swaps.get(id(i), i) if torch.is_tensor(i) else 1 for i in inputs))
        assert all(map(torch.equal, traced, forward(*token)))
