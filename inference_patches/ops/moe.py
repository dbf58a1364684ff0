"""The routed experts of a mixture, with no host sync at any token count. See docs/design/moe.md."""

from typing import NamedTuple

import torch

from inference_patches.formats import packed
from inference_patches.formats.packed import GROUP, PackedWeight
from inference_patches.ops import act_and_mul, linear
from inference_patches.runtime import devices, native

MAX_EXPERTS, MAX_CHOICES = native.limit("experts"), native.limit("chosen_experts")
MAX_HIDDEN = native.limit("gemv_width")
# Up to here few tokens share an expert, so each reads its own. Above, they are grouped by expert.
MAX_UNGROUPED_TOKENS = 64


class Experts(NamedTuple):
    gate_up: PackedWeight  # each expert's gate rows and then its up rows
    down: PackedWeight

    @property
    def number(self) -> int:
        return self.down.rows // self.gate_up.columns

    def single(self, number: int) -> "Experts":
        rows = (stack.rows // self.number for stack in self)
        return Experts(
            *(s.row_range(number * n, (number + 1) * n) for s, n in zip(self, rows, strict=True))
        )


class Routing(NamedTuple):
    chosen: torch.Tensor  # int32 [token, choice], the best first
    weights: torch.Tensor  # float32
    openings: torch.Tensor  # float16 [token, 1]: of the shared expert's gate


def prepare(device: torch.device) -> None:
    devices.load("moe", device)


def size_refusal(experts: int, choices: int, hidden: int, width: int) -> str | None:
    if not 0 < choices <= min(experts, MAX_CHOICES) or experts > MAX_EXPERTS:
        return f"it picks {choices} of {experts} experts, over {MAX_CHOICES} of {MAX_EXPERTS}"
    if hidden % GROUP or hidden > MAX_HIDDEN:
        return f"the hidden size is {hidden}, not a multiple of {GROUP} up to {MAX_HIDDEN}"
    return (
        f"a rank's experts are {width} wide, not a multiple of {GROUP}" if width % GROUP else None
    )


def refusal(x: torch.Tensor, experts: Experts, choices: int) -> str | None:
    gate_up, down = experts
    if reason := packed.layout_refusal(gate_up) or packed.layout_refusal(down):
        return reason
    count = experts.number
    if (gate_up.rows, down.rows) != (2 * count * down.columns, count * gate_up.columns):
        return "gate, up and down are not of the same experts"
    sizes = count, choices, gate_up.columns, down.columns
    return size_refusal(*sizes) or linear.input_refusal(x, gate_up)


def allocate_routing(logits: torch.Tensor, choices: int) -> Routing:
    shape = len(logits), choices
    return Routing(
        logits.new_empty(shape, dtype=torch.int32),
        logits.new_empty(shape, dtype=torch.float32),
        logits.new_empty(len(logits), 1),
    )


def route(logits: torch.Tensor, choices: int, renormalize: bool) -> Routing:
    """The last logit is the shared expert's gate. Of equal logits, the lower expert wins."""
    if not logits.is_cuda:
        scores = logits[:, :-1].float()
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, :choices]
        weights = scores.softmax(dim=1).gather(1, chosen)
        if renormalize:
            weights /= weights.sum(dim=1, keepdim=True)
        return Routing(chosen.int(), weights, logits[:, -1:].float().sigmoid().half())
    routing = allocate_routing(logits, choices)
    devices.launch("moe.route", logits.device, logits, renormalize, routing)
    return routing


def _reference(x: torch.Tensor, experts: Experts, routing: Routing) -> torch.Tensor:
    outputs = torch.zeros(*routing.chosen.shape, x.shape[1])
    for number in routing.chosen.unique().tolist():
        gate_up, down = experts.single(number)
        pairs = (routing.chosen == number).nonzero(as_tuple=True)
        inner = act_and_mul.activate(linear.reference(x[pairs[0]], gate_up))
        outputs[pairs] = inner.float() @ packed.unpack(down).T
    return (outputs * routing.weights[..., None]).sum(dim=1)


def is_grouped(x: torch.Tensor, experts: Experts) -> bool:
    """With act-order, each expert needs its own copy of x, which only grouping makes."""
    return len(x) > MAX_UNGROUPED_TOKENS or any(stack.order is not None for stack in experts)


def _in_order(rows: torch.Tensor, stack: PackedWeight, numbers: torch.Tensor) -> torch.Tensor:
    """Each row with its columns as its expert's weight has them."""
    if stack.order is None:
        return rows
    return rows.gather(1, stack.order[numbers % len(stack.order)].long())


def _grouped(out: torch.Tensor, x: torch.Tensor, experts: Experts, routing: Routing) -> None:
    gate_up, down = map(linear.native_weight, experts)
    numbers, pairs = routing.chosen.flatten().sort()
    bounds = torch.arange(experts.number + 1, dtype=torch.int32, device=x.device)
    starts = torch.searchsorted(numbers, bounds, out_int32=True)
    rows = _in_order(x[pairs // routing.chosen.shape[1]], experts.gate_up, numbers)
    inner = x.new_empty(len(pairs), experts.down.columns)
    devices.launch("moe.grouped", x.device, rows, gate_up, True, starts, None, inner)
    inner = _in_order(inner, experts.down, numbers)
    devices.launch("moe.grouped", x.device, inner, down, False, starts, pairs, rows)
    devices.launch("moe.combine", x.device, rows, routing.weights, out)


def launch_by_pairs(
    out: torch.Tensor, x: torch.Tensor, experts: Experts, routing: Routing, fused: object = None
) -> None:
    inner = x.new_empty(routing.chosen.numel(), experts.down.columns)
    stacks = *map(linear.native_weight, experts), experts.number
    devices.launch(
        "moe.by_pairs", x.device, devices.aligned(x), *stacks, routing, fused, inner, out
    )


def mix_into(out: torch.Tensor, x: torch.Tensor, experts: Experts, routing: Routing) -> None:
    """out = the chosen experts' outputs, weighted and summed in FP32 in a fixed order."""
    if reason := refusal(x, experts, routing.chosen.shape[1]):
        raise ValueError(f"moe: {reason}")
    if not x.is_cuda:
        out.copy_(_reference(x, experts, routing))
    elif is_grouped(x, experts):
        _grouped(out, x, experts, routing)
    else:
        launch_by_pairs(out, x, experts, routing)
