"""The hook's choices, on a mock of the host's module."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from inference_patches.hosts.vllm.layers.hyper_connection import route
from inference_patches.ops import hc
from tests.support.hyper_connection import random_inputs, random_weights
from tests.support.tensors import same_bits


class HostModule:
    def __init__(self, weights, streams=4):
        self.hc_count, self.hc_lowrank, self.use_combine = streams, weights.lowrank, weights.injects
        self.config = SimpleNamespace(rms_norm_eps=weights.eps)
        self.hc_norm = SimpleNamespace(weight=weights.norm)
        self.input_mix_weight_up = SimpleNamespace(weight=weights.up)
        if weights.injects:
            padded = torch.nn.functional.pad(weights.down, (0, 0, 0, 12), value=torch.nan)
            self.input_mix_weight_down_block_inject = SimpleNamespace(weight=padded)
        else:
            self.input_mix_weight_down = SimpleNamespace(weight=weights.down)

    def mix(self, *inputs):
        return "the host's"

    combine_and_mix = combine = mix


@pytest.mark.parametrize("injects", [True, False])
def test_decode_takes_the_route_on_the_hosts_own_weights_and_prefill_does_not(device, injects):
    weights = random_weights(64, 32, torch.bfloat16, device, injects)
    module = HostModule(weights)
    route(module, None, 1, connect=None)
    assert module.routes_taken == {"hyper-connection": "fused"} and isinstance(module, HostModule)

    module.input_mix_weight_up.weight.neg_()  # as a reload in place would
    inputs = random_inputs(4, 64, torch.bfloat16, device)
    expected = hc.mix(weights, inputs)
    state, mixed, injection = module.combine_and_mix(*inputs)
    assert same_bits(state, expected.state) and same_bits(mixed, expected.mixed)
    assert same_bits(injection, expected.injection) if injects else injection is None
    assert same_bits(module.mix(module.combine(*inputs))[1], expected.mixed)

    prefill = random_inputs(9, 64, torch.bfloat16, device)
    results = module.mix(prefill.state), module.combine_and_mix(*prefill), module.combine(*prefill)
    assert results == ("the host's",) * 3
    assert module.mix(prefill.state[:5]) == "the host's"


@pytest.mark.parametrize(
    ("lowrank", "streams", "refusal", "ranks", "channel", "taken"),
    [
        (32, 4, None, 4, mock.sentinel.channel, "fused, sharded over 4 ranks"),
        (32, 4, None, 4, "no NVLink", "fused, unsharded (no NVLink)"),
        (32, 4, None, 8, None, "fused, unsharded (the kernels shard over 2 or 4 ranks, not 8)"),
        (32, 4, "LoRA is on", 4, None, "host (LoRA is on)"),
        (32, 2, None, 1, None, "host (the kernels take 4 streams, not 2)"),
        (12, 4, None, 1, None, "host (the low rank is 12, not a multiple of 8 up to 320)"),
    ],
)
def test_the_report_gives_the_route_and_its_reason(
    lowrank, streams, refusal, ranks, channel, taken
):
    module = HostModule(random_weights(64, lowrank, torch.half, "cpu"), streams)
    route(module, refusal, ranks, lambda: channel)
    assert module.routes_taken == {"hyper-connection": taken}
    assert (type(module) is HostModule) == taken.startswith("host")
    assert getattr(module, "channel", None) is (channel if "over 4" in taken else None)
