"""Many clients at once, some of which hang up."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from tests.oracles import model as oracle
from tests.support import served

CLIENTS = 32
_PROMPTS = [random.Random(n).choices(range(900), k=1 + 3 * n) for n in range(50)]


def _request(server, number):
    """The prompt, and what came back: tokens and their log-probabilities."""
    chance = random.Random(number)
    prompt, length = chance.choice(_PROMPTS), chance.choice((1, 6, 16))
    is_cancelled = number % 10 == 0
    events = server.stream(
        "/v1/completions",
        prompt=prompt,
        max_tokens=500 if is_cancelled else length,
        temperature=0,
        ignore_eos=True,
        logprobs=0,
        return_token_ids=True,
    )
    with contextlib.closing(events):
        read = itertools.islice(events, chance.randint(1, 3) if is_cancelled else None)
        tokens, values = served.sampled([event["choices"][0] for event in read])
    assert is_cancelled or len(tokens) == length
    return prompt, tokens, values


def take_the_largest_step(server):
    """Which clients share a step is left to chance, and torch keeps the largest one's memory."""
    server.post("/v1/completions", prompt=[_PROMPTS[-1]] * CLIENTS, max_tokens=16, logprobs=0)


def run(server, numbers):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(lambda number: _request(server, number), numbers))


def worst_distance(answers, model):
    """How far a token's log-probability is from the oracle's, or the token from its best one."""
    expected, worst = {}, 0.0
    for prompt, tokens, values in answers:
        context = (*prompt, *tokens[:-1])
        if context not in expected:
            expected[context] = oracle.log_probabilities(model, context)[-len(tokens) :].clone()
        rows = expected[context]
        chosen = rows[range(len(tokens)), tokens]
        errors = torch.cat((chosen - torch.tensor(values), rows.amax(1) - chosen))
        worst = max(worst, errors.abs().max().item())
    return worst


def memory(server):
    """In bytes: of the API server, and of each rank."""
    sizes = {"API server": psutil.Process(server.process.pid).memory_info().rss}
    for rank, kinds in enumerate(served.probe(server, "memory")):
        sizes |= {f"rank {rank} {kind}": size for kind, size in kinds.items()}
    return sizes
