"""The all-reduce, alone and with the norm, against a sum in rank order and the norm on its own."""

from collections.abc import Iterator
from functools import partial

import torch

from inference_patches.errors import PeerError
from inference_patches.ops import all_reduce, fused_add_rms_norm
from inference_patches.suites.decode.samples import HIDDEN, norm_sample
from inference_patches.suites.support import teams, timing
from inference_patches.suites.support.checks import Check, same_bits

# Tokens and width. In turn, so that each launch finds another's values in the cells.
SIZES = ((1, HIDDEN), (16, HIDDEN), (3, 272), (64, 8192))
_DRAWS = 8


class Case:
    """Both launches for each rank of this process. Every process draws all the ranks' addends."""

    def __init__(self, team: teams.Team, tokens: int, width: int) -> None:
        x, self.norm = norm_sample(tokens, width, team.device)
        self.pairs = team.channels[0].wiring.nvlink_pairs
        self.addends = x.repeat(team.ranks, 1, 1)
        self.results = [
            [torch.empty_like(x), *fused_add_rms_norm.allocate(x)] for _ in team.channels
        ]
        self.calls = []
        for channel, (total, *normed) in zip(team.channels, self.results, strict=True):
            own, out = self.addends[channel.rank], fused_add_rms_norm.Normed(*normed)
            plain = partial(all_reduce.reduce_into, total, own, channel)
            fused = partial(all_reduce.reduce_and_norm_into, out, own, self.norm, channel)
            self.calls.append([plain, fused])

    def redraw(self) -> None:
        # Of unlike sizes, where the order of the sum shows.
        self.addends.normal_().mul_(10 ** (4 * torch.rand_like(self.addends) - 2))
        for results in self.results:
            for result in results:
                result.fill_(torch.nan)

    def check(self, case: str) -> Check:
        total = all_reduce.reference(list(self.addends), self.pairs)
        expected = [total, *fused_add_rms_norm.fused_add_rms_norm(total, self.norm)]
        found = [result for results in self.results for result in results]
        return same_bits(case, found, expected * len(self.results))


def checks(team: teams.Team, draws: int = _DRAWS) -> list[Check]:
    all_reduce.prepare(team.device)
    cases = {f"all-reduce + norm {m} x {width}": Case(team, m, width) for m, width in SIZES}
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
