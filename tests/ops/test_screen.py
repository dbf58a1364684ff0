"""A draft's candidates from one sign a weight, against FP64 logits of the stored head."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inference_patches.formats import screen as screens
from inference_patches.formats.quantize import pack, quantize
from inference_patches.ops import drafts
from tests.oracles.weights import dense, random_stored
from tests.support.tensors import ON_GPUS, ON_KERNELS, activations, sized

FORMATS = ["fp16", "fp8", "fp8_block", "nvfp4", "int4 g32 zeros", "int8 g64"]


@pytest.fixture(autouse=True)
def prepared(device):
    drafts.prepare(device)


def greedy(x, head, screen):
    ones = torch.ones(len(x), device=x.device)
    padding = drafts.Sampling(-ones.long(), ones.long(), ones, ones.long(), ones.int(), ones)
    return drafts.choose(drafts.screened_candidates(x, head, screen), head.rows, padding).cpu()


def stored_candidates(words):
    """The tokens and logits of the kernel's candidates, as choose.cuh lays them out."""
    words = words.cpu().long() % 2**32
    bits = torch.where(words >> 31 > 0, words >> 16 & 0x7FFF, ~words >> 16 & 0xFFFF)
    tokens = (~words & 0xFFFF) * 8 + torch.arange(words.shape[1]) % 8
    return tokens, bits.to(torch.uint16).view(torch.half).double()


@ON_KERNELS
@pytest.mark.parametrize("format", FORMATS)
def test_a_candidate_has_the_heads_own_logit(device, format):
    """With so few tokens each has a part of its own. The rows behind them are no tokens."""
    tokens, columns = 21, sized(device, 6272, 192)
    stored = random_stored(format, 24, columns, device)
    x, head = activations(2, columns, device), pack(stored)
    found, logits = stored_candidates(
        drafts.screened_candidates(x, head, drafts.screen_of(head, tokens))
    )
    assert (found[:, :tokens] == torch.arange(tokens)).all() and (logits[:, tokens:] < -6e4).all()
    exact = x.cpu().double() @ dense(stored)[:tokens].T
    assert ((logits[:, :tokens] - exact).abs() <= 2**-11 * exact.abs() + 1e-5 * exact.std()).all()


def like_a_real_head(tokens, columns, count, device):
    """It is tiny along four directions, where the states are huge. Each state favours a token."""
    turn = torch.linalg.qr(torch.randn(columns, 4)).Q.to(device)
    rows = torch.randn(tokens, columns, device=device) * (1 + torch.rand(columns, device=device))
    rows = (rows - 0.99 * rows @ turn @ turn.T) / columns**0.5
    favoured = torch.randint(tokens, [count], device=device)
    x = torch.randn(count, columns, device=device) + 9 * rows[favoured]
    x += 12 * columns**0.5 * torch.randn(count, 4, device=device).sign() @ turn.T
    return (rows + rows[0]).half(), x.half()


@pytest.mark.parametrize("columns", [208, 640])
def test_it_finds_the_best_token_where_signs_alone_would_not(device, monkeypatch, columns):
    monkeypatch.setattr(screens, "_FEWEST_PARTS", 1)
    tokens, count = sized(device, (9000, 32), (2000, 6))
    rows, x = like_a_real_head(tokens, columns, count, device)
    head, exact = pack({"weight": rows}), x.cpu().double() @ rows.cpu().double().T
    screen = drafts.screen_of(head, tokens)
    chosen = exact[range(count), greedy(x, head, screen)]
    assert (exact.amax(dim=1) - chosen <= 2**-10 * chosen.abs()).all()
    plain = screen._replace(corrections=torch.zeros_like(screen.corrections))
    assert (greedy(x, head, plain) != exact.argmax(dim=1)).any()
    assert screens.size_bytes(tokens, columns) == sum(part.nbytes for part in screen[:-1])


@ON_KERNELS
def test_it_scores_the_two_best_of_each_part(device, monkeypatch):
    """These rows are their own signs, and these inputs their own codes."""
    monkeypatch.setattr(screens, "_FEWEST_PARTS", 1)
    parts, tokens, columns = 2, 251, 1424
    rows = torch.randn(256, columns, device=device).sign()
    x = torch.randint(-1, 2, (3, columns), device=device).half()
    head = pack({"weight": rows.half()})
    screen = drafts.screen_of(head, tokens)
    bits = torch.nn.functional.pad(rows > 0, (0, -columns % 128)).view(128, parts, -1, 4, 8, 4)
    places = 2 ** torch.arange(8, device=device)[:, None]
    screen.signs[:] = (bits * places).sum(dim=4).flatten(3).permute(1, 2, 0, 3)
    screen.scales.fill_(1), screen.corrections.zero_(), screen.directions[-1].fill_(1)
    _, logits = stored_candidates(drafts.screened_candidates(x, head, screen))
    exact = x.cpu().double() @ rows[:tokens].cpu().double().T
    for part in range(parts):
        ours = logits[:, part::parts].topk(3).values
        assert ours[:, :2].equal(exact[:, part::parts].topk(2).values) and (ours[:, 2] < -6e4).all()


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_any_state_and_an_empty_head_give_a_token(device, value):
    x = torch.full((1, 64), value, dtype=torch.half, device=device)
    for rows in (torch.randn(16, 64, device=device), torch.zeros(16, 64, device=device)):
        head = pack({"weight": rows.half()})
        assert 0 <= greedy(x, head, drafts.screen_of(head, 12)).item() < 12


@ON_GPUS
def test_a_ranks_head_of_the_27b_model(device):
    rows, x = like_a_real_head(62080, 5120, 16, device)
    stored = quantize(rows.float(), "fp8")
    head, exact = pack(stored), x.cpu().float() @ dense(stored).float().T
    chosen = exact[range(len(x)), greedy(x, head, drafts.screen_of(head, len(rows)))]
    assert (exact.amax(dim=1) - chosen <= 2**-10 * chosen.abs()).all()


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@torch.no_grad()
def test_on_real_weights_it_keeps_the_best_token(device, name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(json.__doc__, return_tensors="pt").input_ids[:, :300]
    x, rows = model.base_model(ids).last_hidden_state[0], model.lm_head.weight
    rows = rows - rows.mean(dim=0)  # or FP16 would round GPT-2's logits, which are near -100
    head, exact = pack({"weight": rows.half()}), x @ rows.T
    chosen = exact[range(len(x)), greedy(x.half(), head, drafts.screen_of(head, len(rows)))]
    kept = (exact.amax(dim=1) - chosen < 0.05).float().mean()
    print(f"{kept:.1%}")
    assert kept >= 0.99
