import itertools

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from inference_patches.ops import gdn_prefill
from inference_patches.suites.attention.samples import gdn_sample
from tests.oracles.weights import roundings
from tests.support.tensors import poisoned, same_bits


def advanced(tokens, starts, states):
    out, intact = poisoned(*tokens.values.flatten(1).shape, states.device)
    gdn_prefill.advance_into(out.view_as(tokens.values), tokens, starts, states)
    assert intact()
    return out.view_as(tokens.values)


@pytest.mark.parametrize("lengths", [[1, 15, 16, 17, 0, 33], [300]])
def test_agrees_with_the_chunked_rule_of_transformers(device, lengths):
    tokens, starts, states = gdn_sample(lengths, device)
    before = states.cpu().clone()
    out = advanced(tokens, starts, states)
    for at, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        if start == stop:
            assert states[at].cpu().equal(before[at])
            continue
        q, k, v, g, beta = (tensor[None, start:stop].float().cpu() for tensor in tokens)
        expected, state = modeling_qwen3_5.torch_chunk_gated_delta_rule(
            *(tensor.repeat_interleave(3, dim=2) for tensor in (q, k)),
            v,
            g,
            beta,
            initial_state=before[at, None].mT,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        assert roundings(out[start:stop], expected[0].double()) <= 1.5
        torch.testing.assert_close(states[at].cpu(), state[0].mT, rtol=1e-4, atol=1e-4)


def test_the_chunks_of_a_prompt_change_no_bit(device):
    tokens, starts, states = gdn_sample([100], device)
    chunked_states = states.clone()
    chunks = [
        advanced(gdn_prefill.Tokens(*parts), starts.clamp(max=len(parts[0])), chunked_states)
        for parts in zip(*(tensor.split([37, 1, 62]) for tensor in tokens), strict=True)
    ]
    assert same_bits(torch.cat(chunks), advanced(tokens, starts, states))
    assert chunked_states.equal(states)
