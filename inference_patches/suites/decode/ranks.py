"""The all-reduce against a sum in rank order, also with the norm, and the all-gather between."""

from collections.abc import Iterator
from functools import partial

import torch

from inference_patches.errors import PeerError
from inference_patches.ops import all_gather, all_reduce, fused_add_rms_norm
from inference_patches.suites.decode.samples import HIDDEN, norm_sample
from inference_patches.suites.support import teams, timing
from inference_patches.suites.support.checks import Check, same_bits

# Tokens and width. In turn, so that each launch finds another's values in the cells.
SIZES = ((1, HIDDEN), (16, HIDDEN), (3, 272), (64, 8192))
_DRAWS = 8


class Case:
    """The launches for each rank of this process. Every process draws all the ranks' addends."""

    def __init__(self, team: teams.Team, tokens: int, width: int) -> None:
        all_reduce.prepare(team.device)
        all_gather.prepare(team.device)
        x, self.norm = norm_sample(tokens, width, team.device)
        self.pairs = team.channels[0].wiring.nvlink_pairs
        self.addends = x.repeat(team.ranks, 1, 1)
        # A draft's ranks gather rows of activations, and a few numbers that do not fill a unit.
        self.numbers = torch.empty(team.ranks, 4, tokens, device=team.device)[:, 0]
        gathered = (self.addends, -1), (self.numbers, 0)
        self.results, self.calls = [], []
        for channel in team.channels:
            own, total = self.addends[channel.rank], torch.empty_like(x)
            normed = fused_add_rms_norm.Normed(*fused_add_rms_norm.allocate(x))
            joined = [all_gather.allocate(each[0], dim, team.ranks) for each, dim in gathered]
            gathers = (
                partial(all_gather.gather_into, out, each[channel.rank], dim, channel)
                for out, (each, dim) in zip(joined, gathered, strict=True)
            )
            plain = partial(all_reduce.reduce_into, total, own, channel)
            fused = partial(all_reduce.reduce_and_norm_into, normed, own, self.norm, channel)
            self.results.append([total, *normed, *joined])
            self.calls.append([plain, *gathers, fused])

    def redraw(self) -> None:
        # Of unlike sizes, where the order of the sum shows.
        self.addends.normal_().mul_(10 ** (4 * torch.rand_like(self.addends) - 2))
        self.numbers.normal_()
        for results in self.results:
            for result in results:
                result.fill_(torch.nan)

    def check(self, case: str) -> Check:
        total = all_reduce.reference(list(self.addends), self.pairs)
        expected = [total, *fused_add_rms_norm.fused_add_rms_norm(total, self.norm)]
        expected += [torch.cat(list(self.addends), dim=-1), self.numbers.flatten()]
        found = [result for results in self.results for result in results]
        return same_bits(case, found, expected * len(self.results))


def checks(team: teams.Team, draws: int = _DRAWS) -> list[Check]:
    cases = {f"all-reduce + norm, all-gather {m} x {n}": Case(team, m, n) for m, n in SIZES}
    graphs = [
        timing.capture(*(call for case in cases.values() for call in case.calls[at]))
        for at in range(len(team.channels))
    ]
    found = []
    try:
        for _ in range(draws):
            for case in cases.values():
                case.redraw()
            team.meet()
            team.replay(graphs)
            team.meet()
            for channel in team.channels:
                channel.check()
            found.append([case.check(name) for name, case in cases.items()])
    except PeerError as error:
        return [Check(teams.EXCHANGE, False, str(error))]
    return teams.worst_of_each(found)


def verify(device: torch.device) -> Iterator[Check]:
    return teams.verify(checks, device)
