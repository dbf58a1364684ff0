"""DeepSeek-V4's query RMS: the trainer's bits against the rollout's."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from inference_patches.dsv4 import dsv4_query_rms_norm
from inference_patches.hosts.sglang import route, target
from inference_patches.ops import dsv4_rms
from inference_patches.ops.dsv4_rms import HEAD_WIDTH, ROPE_WIDTH
from inference_patches.suites.support import timing
from inference_patches.suites.support.checks import Check, close_to_fp64, same_bits

_EPS, _HEADS, _POSITIONS = 1e-6, 16, 4096
_DTYPES = {"BF16": torch.bfloat16, "FP16": torch.float16, "FP32": torch.float32}
# Another order of summation changes about one BF16 row in 3,000.
_ROWS_PER_DRAW, _DRAWS = {"cuda": 65536, "cpu": 1024}, 16
Norm = Callable[[torch.Tensor, float], torch.Tensor]
_NORMS: dict[str, Norm] = {
    "ours": partial(dsv4_query_rms_norm, batch_invariant=True),
    "native": partial(dsv4_query_rms_norm, batch_invariant=False),
    "tree": dsv4_rms.reference,
}


def _queries(rows: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.randn(rows // _HEADS, _HEADS, HEAD_WIDTH, dtype=dtype, device=device)


def _rope_inputs(tokens: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """SGLang's `freqs_cis` and `positions`."""
    speeds = 10000 ** -torch.linspace(0, 1, ROPE_WIDTH // 2, device=device)
    angles = torch.arange(_POSITIONS, device=device)[:, None] * speeds
    return torch.polar(torch.ones_like(angles), angles), torch.randint(
        _POSITIONS, (tokens,), device=device
    )


def _both_ways(norm: Norm, x: torch.Tensor, gradient: torch.Tensor) -> list[torch.Tensor]:
    x = x.detach().requires_grad_()
    normed = norm(x, _EPS)
    return [normed.detach(), *torch.autograd.grad(normed, x, gradient)]


def _check_trainer(name: str, device: torch.device) -> Iterator[Check]:
    x, gradient = (_queries(_ROWS_PER_DRAW[device.type], _DTYPES[name], device) for _ in range(2))
    x *= 10 ** (5 * torch.rand(*x.shape[:2], 1, device=device) - 3)  # from eps's size to large
    ours = _both_ways(_NORMS["ours"], x, gradient)
    exact = _both_ways(
        lambda rows, eps: rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt(),
        x.double(),
        gradient.double(),
    )
    limit = 6 if name == "FP32" else 1.5  # FP32 has no wider arithmetic behind it
    yield close_to_fp64(f"{name} forward", ours[0], exact[0], limit)
    yield close_to_fp64(f"{name} backward", ours[1], exact[1], limit)
    tree = dsv4_rms.reference(x, _EPS), dsv4_rms.reference_backward(x, gradient, _EPS)
    yield same_bits(f"{name} = PyTorch tree", ours, tree)
    alone = [_both_ways(_NORMS["ours"], x[at, :1], gradient[at, :1]) for at in range(64)]
    yield same_bits(
        f"{name} alone = in a batch",
        [torch.cat(rows) for rows in zip(*alone, strict=True)],
        [t[:64, 0] for t in ours],
    )


def rows_unlike_the_trainer(
    rollouts: list[Callable[..., None]], dtype: torch.dtype, device: torch.device
) -> list[int]:
    """For each function like SGLang's, over the same rows, written into a head-padded buffer."""
    counts = [0] * len(rollouts)
    for _ in range(_DRAWS):
        x = _queries(_ROWS_PER_DRAW[device.type], dtype, device)
        turns, positions = _rope_inputs(len(x), device)
        trainer = dsv4_rms.rotate(_NORMS["ours"](x, _EPS), turns[positions]).view(torch.uint8)
        for at, rollout in enumerate(rollouts):
            padded = x.new_full((len(x), _HEADS + 1, HEAD_WIDTH), torch.nan)
            out = padded[:, :_HEADS]
            rollout(x, out, _EPS, turns, positions)
            wrong = (out.view(torch.uint8) != trainer).any(-1) | out.isnan().any(-1)
            counts[at] += int(wrong.sum() + (~padded[:, _HEADS].isnan()).any(-1).sum())
    return counts


def verify(device: torch.device) -> Iterator[Check]:
    rows = _DRAWS * _ROWS_PER_DRAW[device.type]
    for name, dtype in _DTYPES.items():
        yield from _check_trainer(name, device)
        rollouts: list[Callable[..., None]] = [route.fixed_tree_q_norm_rope]
        if name == "BF16" and device.type == "cuda" and target.installed():
            rollouts.append(target.stock())
        ours, *stock = rows_unlike_the_trainer(rollouts, dtype, device)
        detail = f"{ours} of {rows} rows differ" + "".join(f" (stock SGLang: {n})" for n in stock)
        yield Check(f"{name} rollout = trainer", ours == 0, detail)


def _timed_rows(rows: int, device: torch.device) -> Iterator[dict[str, object]]:
    draw = partial(_queries, rows, torch.bfloat16, device)
    rope_inputs = _rope_inputs(rows // _HEADS, device)
    size = 2 * draw().nbytes
    floor = {"floor": lambda: partial(draw().copy_, draw())}

    def forward(norm: Norm) -> timing.Call:
        return partial(norm, draw(), _EPS)

    def both_ways(norm: Norm) -> timing.Call:
        return partial(_both_ways, norm, draw(), draw())

    def rollout(function: Callable[..., None]) -> timing.Call:
        return partial(function, draw(), draw(), _EPS, *rope_inputs)

    rollouts = {"ours": route.fixed_tree_q_norm_rope} | (
        {"sglang": target.stock()} if target.installed() else {}
    )
    yield timing.timed_row(
        f"norm, {rows} rows", {n: partial(forward, f) for n, f in _NORMS.items()} | floor, size
    )
    yield timing.timed_row(
        f"norm + RoPE, {rows} rows",
        {n: partial(rollout, f) for n, f in rollouts.items()} | floor,
        size,
    )
    yield timing.timed_row(
        f"norm + backward, {rows} rows", {n: partial(both_ways, f) for n, f in _NORMS.items()}, size
    )


def bench(device: torch.device) -> timing.Report:
    notes = ["BF16 rows of 512 values. The floor is a copy."]
    if not target.installed():
        notes.append("The `sglang` baseline needs SGLang, which is not installed.")
    return timing.Report([row for rows in (16, 65536) for row in _timed_rows(rows, device)], notes)
