import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from inference_patches.ops import top_k_top_p
from tests.support.tensors import slow_to_emulate

LIMITS = [(20, 0.95), (1, 1.0), (None, 0.8), (900, 1.0), (None, 1e-9), (None, 1.0), (7000, 0.999)]


def truncated(logits, limits, device):
    top_k_top_p.prepare(device)
    top_k = torch.tensor([k or logits.shape[1] for k, _ in limits], dtype=torch.int32)
    top_p = torch.tensor([p for _, p in limits])
    return top_k_top_p.truncate(
        logits.to(device, copy=True), top_k.to(device), top_p.to(device)
    ).cpu()


def lowest_survivor(row, top_k, top_p):
    row = TopKLogitsWarper(top_k or len(row))(None, row.double()[None])
    row = TopPLogitsWarper(min(max(top_p, 0), 1))(None, row) if top_p < 1 else row
    return row[row.isfinite()].min()


@pytest.mark.parametrize(("vocabulary", "spread"), [(3, 1), (1000, 3), (248320, 5), (62081, 0.3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["distinct", "tied"])
@slow_to_emulate(lambda vocabulary: vocabulary > 100_000)
def test_the_survivors_are_those_of_transformers_and_their_ties(vocabulary, spread, dtype, device):
    logits = (spread * torch.randn(len(LIMITS), vocabulary) - 4).to(dtype).float()
    for row, out, (k, p) in zip(logits, truncated(logits, LIMITS, device), LIMITS, strict=True):
        cut = out[out.isfinite()].min()
        assert out.equal(row.masked_fill(row < cut, -torch.inf))
        rounding = 1e-5 * (p < 1)
        assert lowest_survivor(row, k, p + rounding) <= cut <= lowest_survivor(row, k, p - rounding)


def test_survivors_that_all_fall_to_one_thread_are_found(device):
    logits = torch.randn(1, 40 * 1024)
    logits[0, 5::1024] = 20 + torch.arange(40.0) / 8
    out = truncated(logits, [(30, 1.0)], device)
    assert out.isfinite().nonzero()[:, 1].tolist() == list(range(5, 40 * 1024, 1024))[10:]


def test_a_grammar_may_leave_fewer_tokens_than_k(device):
    logits = torch.full((2, 5000), -torch.inf)
    logits[:, [7, 4000, 4999]] = torch.tensor([1.0, -9.0, 0.5])
    out = truncated(logits, [(20, 1.0), (20, 0.9)], device)
    assert out[0].equal(logits[0]) and out[1].isfinite().nonzero().tolist() == [[7], [4999]]


def test_either_limit_may_be_absent(device):
    top_k_top_p.prepare(device)
    logits = torch.tensor([[0.1, 0.6, 0.05, 0.25]], device=device).log()
    by_k = top_k_top_p.truncate(logits.clone(), logits.new_tensor([3]).int(), None)
    by_p = top_k_top_p.truncate(logits.clone(), None, logits.new_tensor([0.7]))
    assert torch.cat((by_k, by_p)).isfinite().tolist() == [[1, 1, 0, 1], [0, 1, 0, 1]]
