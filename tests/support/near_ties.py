"""A mixture against its oracle, with the routers' choices held equal.

Where the last expert in and the first one out are nearer than FP16's noise, either is right, and
the other choice moves a token's log-probabilities much further than all rounding does.
"""

from functools import partial

from tests.oracles import model as oracle
from tests.support import served
from tests.support.checkpoints import altered

MARGIN = 0.005  # between two logits
LIMIT = 0.01  # which the dense model keeps


def with_quiet_routers(source, folder):
    """The writer's are loud, to soften a tie, and so magnify every rounding before them."""

    def quieten(tensors, config):
        for name in [name for name in tensors if name.endswith("mlp.gate.weight")]:
            tensors[name] /= 4

    return altered(source, folder, quieten)


def _route(swapped, ties, layer, router, _, outputs):
    logits = outputs[0]
    values, experts = logits.topk(router.top_k + 1)
    ties |= {(at, layer) for at, row in enumerate(values) if row[-2] - row[-1] < MARGIN}
    rows = [at for at, other in swapped if other == layer]
    experts[rows, -2] = experts[rows, -1]
    return logits, logits.gather(1, experts[:, :-1]).softmax(dim=1), experts[:, :-1]


def distance(model, completion):
    """The largest error, once each near tie has gone the way that suits the server's output."""
    (tokens, tops), swapped, ties, tried = completion, set(), set(), set()
    hooks = [
        layer.mlp.gate.register_forward_hook(partial(_route, swapped, ties, number))
        for number, layer in enumerate(model.model.language_model.layers)
    ]

    def errors():
        return served.errors(tops, oracle.log_probabilities(model, tokens[:-1]))

    best = errors()
    while tie := min(ties - tried, default=None):
        tried.add(tie)
        swapped.add(tie)
        if (other := errors()).norm() < best.norm():
            best = other
        else:
            swapped.remove(tie)
    for hook in hooks:
        hook.remove()
    return best.abs().max()


def worst_distance(server, model):
    worst = max(distance(model, each) for each in served.completions(server))
    print(f"largest log-probability error with equal choices: {worst:.4f}")
    return worst
