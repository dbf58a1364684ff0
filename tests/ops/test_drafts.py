import random

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from inference_patches.ops import drafts
from tests.support.tensors import sized


@pytest.fixture(autouse=True)
def prepared(device):
    drafts.prepare(device)


def murmur3(*words):
    """MurmurHash3_x86_32 of whole words, with a seed of 0."""
    digest = 0
    for word in words:
        word = word * 0xCC9E2D51 % 2**32
        digest ^= (word * 2**15 + word // 2**17) * 0x1B873593 % 2**32
        digest = ((digest * 2**13 + digest // 2**19) * 5 + 0xE6546B64) % 2**32
    digest ^= 4 * len(words)
    digest = (digest ^ digest >> 16) * 0x85EBCA6B % 2**32
    digest = (digest ^ digest >> 13) * 0xC2B2AE35 % 2**32
    return digest ^ digest >> 16


def gumbel(seed, position, tokens):
    words = seed % 2**32, seed % 2**64 >> 32, position
    uniform = torch.tensor([murmur3(*words, token) + 0.5 for token in tokens], dtype=torch.float64)
    return -(-(1 - uniform / 2**32).log()).log()


def sampling(device, requests, temperatures, top_k=20, top_p=0.95):
    count = len(temperatures)
    fields = drafts.Sampling(
        torch.tensor(requests),
        torch.randint(300_000, [len(requests)]),
        torch.tensor(temperatures, dtype=torch.float32),
        torch.randint(-(2**63), 2**63 - 1, [count]),
        torch.full([count], top_k, dtype=torch.int32),
        torch.full([count], top_p),
    )
    return drafts.Sampling(*(field.to(device) for field in fields))


def chosen(logits, ranks, settings):
    shares = logits.half().chunk(ranks, dim=1)
    joined = torch.cat([drafts.candidates(share) for share in shares], dim=1)
    return drafts.choose(joined, shares[0].shape[1], settings).tolist()


def test_the_oracles_hash_gives_the_published_values():
    assert (murmur3(0), murmur3(0x87654321)) == (0x2362F9DE, 0xF55B516B)


@pytest.mark.parametrize(("ranks", "width"), [(1, 8), (1, 62080), (4, 1000), (2, 8200)])
def test_a_greedy_draft_is_the_first_of_the_largest_logits(device, ranks, width):
    logits = torch.randn(4, ranks * width, device=device).half()
    logits[1] = -logits[1].abs().round() - 1  # with many ties
    logits[2, -1], logits[3, ::3] = 9, torch.nan
    expected = logits.cpu().nan_to_num(-99).argmax(dim=1).tolist()
    assert chosen(logits, ranks, sampling(device, [0, -1, 0, 0], [0, 1])) == expected


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_overflowed_still_give_a_token_of_the_vocabulary(device, fill):
    logits = torch.full((2, 64), fill, device=device)
    assert all(0 <= token < 64 for token in chosen(logits, 2, sampling(device, [0, 1], [0, 1e-5])))


@pytest.mark.parametrize(("top_k", "top_p"), [(20, 0.95), (3, 1.0), (1 << 30, 0.5), (1 << 30, 1.0)])
def test_a_sampled_draft_is_the_gumbel_draw_from_the_truncated_logits(device, top_k, top_p):
    rows, width, temperatures = sized(device, 200, 12), 2048, [1.0, 0.6]
    settings = sampling(device, [row % 2 for row in range(rows)], temperatures, top_k, top_p)
    logits, expected = torch.full((rows, width), -60.0), []
    for row, own in enumerate(logits):  # its likely tokens lie in different parts
        tokens = torch.randperm(256)[:40] + 256 * torch.randint(width // 256, [40])
        own[tokens] = torch.randperm(400)[:40] / 64
        kept = TopKLogitsWarper(top_k)(None, own[None] / temperatures[row % 2])
        kept = TopPLogitsWarper(top_p)(None, kept)[0, tokens]
        noise = gumbel(int(settings.seeds[row % 2]), int(settings.positions[row]), tokens.tolist())
        expected.append(int(tokens[(kept + noise).argmax()]))
    assert chosen(logits.to(device), 4, settings) == expected != logits.argmax(dim=1).tolist()


def test_noise_is_the_gumbel_noise_times_the_temperature(device):
    tokens = torch.randint(248_320, (3, 40), device=device)
    settings = sampling(device, [1, 0, -1], [0, 0.7])
    noise = drafts.noise(tokens, settings).cpu()
    expected = gumbel(int(settings.seeds[1]), int(settings.positions[0]), tokens[0].tolist())
    torch.testing.assert_close(noise[0], 0.7 * expected.float(), atol=1e-3, rtol=0)
    assert not noise[1:].any()


@pytest.mark.parametrize("width", [16, 40])
def test_drafts_are_accepted_up_to_the_first_that_differs(device, width):
    cases = [(width - 1, right) for right in range(width)] + [(0, 0), (3, 3), (3, 1)]
    tokens, inputs, starts, expected = [], [], [0], []
    for count, right in cases:
        own = random.sample(range(1000), 1 + count)
        inputs += [7, *(-1 if at == right else token for at, token in enumerate(own[:-1]))]
        tokens += own
        starts.append(len(tokens))
        expected.append(own[: right + 1] + [-1] * (width - right - 1))
    given = torch.tensor(tokens), torch.tensor(inputs).int(), torch.tensor(starts).int()
    accepted, counts = drafts.accept(*(tensor.to(device) for tensor in given), width)
    assert accepted.tolist() == expected and counts.tolist() == [1 + right for _, right in cases]


def looked_up(text, known, width):
    """By Python's own search, on one character for each token."""
    whole = "".join(map(chr, text + known))
    places = ((whole.rfind(whole[-size:], 0, len(text)), size) for size in range(32, 1, -1))
    at = next((place + size for place, size in places if place >= 0), len(whole) - 1)
    for offset in range(width - len(known)):
        whole += whole[at + offset]
    return list(map(ord, whole[len(text) :]))


@pytest.mark.parametrize("known", [1, 4, 7])
def test_a_lookup_goes_on_as_the_latest_of_the_longest_matches(device, known):
    longest = sized(device, 262_144, 9000)
    sizes = [(longest, 30), (longest, 1), (3000, 2), (500, 900), (40, 3), (2, 1), (1, 5), (9, 9)]
    texts = [random.choices(range(ids), k=length + known) for length, ids in sizes]
    texts[0][-20:] = texts[0][:20]  # the match is at the very beginning
    texts[2][-90:] = [0, 1, 1] * 30  # and here it runs into its own end
    stored = torch.randint(3, (len(texts), longest + 3), dtype=torch.int32)
    for row, text in zip(stored, texts, strict=True):
        row[: len(text) - known] = torch.tensor(text[:-known])
    requests = [*reversed(range(len(texts) - 1)), -1]
    rows = torch.tensor([texts[request][-known:] + [-5] * (16 - known) for request in requests])
    expected = [[*looked_up(texts[r][:-known], texts[r][-known:], 15), -5] for r in requests[:-1]]
    expected.append(rows[-1].tolist())
    given = stored, torch.tensor([length for length, _ in sizes]).int(), torch.tensor(requests)
    rows = rows.to(device)
    drafts.look_up(rows[:, :15], known, drafts.Texts(*(tensor.to(device) for tensor in given)))
    assert rows.tolist() == expected
