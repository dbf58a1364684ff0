"""How many drafts a step gets, from earlier rounds and a table of costs.

Nothing here is timed, and a request learns from no other, so two starts choose alike.
See docs/design/speculation.md.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inference_patches.plan.copying import Text

DEPTHS = (0, 1, 2, 3, 5, 7)  # that come from the drafter alone
DEEPEST, WIDEST = DEPTHS[-1], 15  # the widest step's later drafts come from a lookup
WIDTHS = (*DEPTHS, WIDEST)
_PASSES_BEFORE_A_LOOKUP = 4
_TILES = (8, 16, 32, 64)  # rows that the linears take at once
_MEMORY, _IDLE_MEMORY = 0.96, 0.99  # the weight of the past, in a round with drafts or none
_USUAL_RATE, _USUAL_TRIALS = 0.72, 1.5  # what a rate falls back to while it is not tried
_HOPED_GAIN = 9.0  # accepted drafts of the widest step, in a copy
_LEARNING, _HOPE = 0.15, 0.002  # how quickly that follows such steps, and returns without them


class Costs(NamedTuple):
    """In plain tokens."""

    tiles: tuple[float, float, float, float]  # a step of up to 8, 16, 32 and 64 rows
    row: float  # and for each of its rows
    draft: float  # one pass of the draft layer


# By whether the card is a V100, and then by the most ranks. docs/design/estimates.md derives them.
_DENSE = {
    True: {
        1: Costs((1.01, 1.18, 1.53, 2.24), 0.004, 0.043),
        2: Costs((1.02, 1.16, 1.46, 2.05), 0.004, 0.046),
        4: Costs((1.04, 1.16, 1.41, 1.91), 0.004, 0.056),
    },
    False: {1: Costs((1.18, 1.4, 1.75, 2.45), 0.008, 0.035)},
}
_MIXTURE = Costs((1.05, 1.15, 1.4, 2.0), 0.06, 0.06)  # each row reads experts of its own


def costs_of(is_v100: bool, ranks: int, has_experts: bool) -> Costs:
    table = _DENSE[is_v100]
    return _MIXTURE if has_experts else table[max(size for size in table if size <= ranks)]


def most_rows(sequences: int) -> int:
    """Of a step with drafts, whose logits take memory. The server runs so many sequences."""
    return min(max(1 + WIDEST, 4 * sequences), _TILES[-1])


def most_clients(width: int, sequences: int) -> int:
    return min(sequences, most_rows(sequences) // (1 + width)) if width else sequences


class Drafter(NamedTuple):
    block: int | None = None  # drafts of its one pass; None: it takes a pass for each

    def drafts(self, width: int) -> int:
        """Of a step's drafts, how many are its own."""
        if self.block:
            return min(width, self.block)
        return width if width <= DEEPEST else _PASSES_BEFORE_A_LOOKUP

    def passes(self, width: int) -> int:
        """With no drafts it still fills its cache. A block costs about three of the draft layer."""
        return max(1, 3 * bool(width) if self.block else self.drafts(width))


@dataclass(frozen=True)
class Record:
    """A request's recent rounds, the latest weighing most."""

    hits: float = 0.0
    trials: float = 0.0
    is_copying: bool = False
    gain: float = _HOPED_GAIN  # accepted drafts of the widest step, where it seemed to copy

    def accepted(self, drafts: int) -> float:
        """Expected, of so many of the drafter's."""
        rate = (self.hits + _USUAL_RATE * _USUAL_TRIALS) / (self.trials + _USUAL_TRIALS)
        return rate * (1 - rate**drafts) / (1 - rate)

    def after(self, width: int, drafts: int, accepted: int, is_copying: bool) -> "Record":
        gain = self.gain
        if width > drafts:
            gain += _LEARNING * (accepted - gain)
        elif self.is_copying:
            gain += _HOPE * (_HOPED_GAIN - gain)
        hits, trials = min(accepted, drafts), min(accepted + 1, drafts)
        kept = _MEMORY if drafts else _IDLE_MEMORY
        return Record(kept * self.hits + hits, kept * self.trials + trials, is_copying, gain)


class Policy:
    """Chooses the width at which a step is expected to give the most tokens for its cost."""

    def __init__(self, costs: Costs, drafter: Drafter, sequences: int) -> None:
        self._costs, self._drafter, self._sequences = costs, drafter, sequences
        self._records: dict[str, Record] = {}
        self._texts = defaultdict[str, Text](Text)

    def cost(self, width: int, clients: int) -> float:
        rows, (tiles, row, draft) = clients * (1 + width), self._costs
        sized = (cost for size, cost in zip(_TILES, tiles, strict=True) if rows <= size)
        step = 1.0 if rows == 1 else next(sized, tiles[-1] * rows / _TILES[-1]) + row * rows
        return step + draft * self._drafter.passes(width)

    def _tokens(self, record: Record, width: int) -> float:
        drafts = self._drafter.drafts(width)
        return 1 + (
            record.gain if record.is_copying and width > drafts else record.accepted(drafts)
        )

    def choose(self, requests: Sequence[str], pending: int | None = None) -> int:
        """`pending` is the width of those that sit this step out, which the others then take."""
        if pending is not None and len(requests) <= most_clients(pending, self._sequences):
            return pending
        records = [self._records.setdefault(request, Record()) for request in requests]
        clients = len(records)
        return max(
            (w for w in WIDTHS if not w or clients <= most_clients(w, self._sequences)),
            key=lambda w: (
                sum(self._tokens(record, w) for record in records) / self.cost(w, clients)
            ),
        )

    def observe(self, request: str, width: int, accepted: int, tokens: Sequence[int]) -> None:
        """`tokens` are all the request's, with this round's."""
        if record := self._records.get(request):
            # Not for the first token, which would wait for the whole prompt to be read.
            may_look_up = width and len(self._records) <= most_clients(WIDEST, self._sequences)
            is_copying = bool(may_look_up) and self._texts[request].repeats(tokens)
            drafts = self._drafter.drafts(width)
            self._records[request] = record.after(width, drafts, accepted, is_copying)

    def forget(self, request: str) -> None:
        self._records.pop(request, None)
        self._texts.pop(request, None)
