"""Every interleaving of a small model of csrc/common/peer_links.cuh.

A rank runs launches one after another. In a launch, each of its threads swaps a unit over one
link. Stores to a peer are in flight for any time, and those to different addresses overtake each
other. Counters have two bits here, so they wrap every four swaps.
"""

from typing import NamedTuple

import pytest

GENERATIONS = 4
SEND, DONE = -1, -2  # any other state of a thread is the packet that it waits for


class Violation(AssertionError):
    pass


class Protocol(NamedTuple):
    """The defaults are the real protocol. The tests break it to show that the model notices."""

    slots: int = 2
    counter_per_link: bool = True
    checks_every_packet: bool = True


class Model:
    def __init__(self, ranks, launches, packets, protocol):
        """`launches` lists the cells that each launch uses, on every rank."""
        self.ranks, self.launches, self.packets, self.protocol = ranks, launches, packets, protocol

    def threads(self, rank, launch):
        cells = self.launches[launch] if launch < len(self.launches) else ()
        return [(cell, peer) for cell in cells for peer in range(self.ranks) if peer != rank]

    def enter(self, rank, launch):
        return launch, (SEND,) * len(self.threads(rank, launch))

    def generation(self, launch, cell):
        """A link's counter is private to its thread, so it is a function of the history."""
        used = [cell in cells or not self.protocol.counter_per_link for cells in self.launches]
        return sum(used[: launch + 1]) % GENERATIONS

    def steps_of(self, rank, position, memory):
        """Yield the rank's next position, and the stores that the step issues."""
        launch, states = position
        if states and set(states) == {DONE}:
            yield self.enter(rank, launch + 1), ()
        for at, (cell, peer) in enumerate(self.threads(rank, launch)):
            generation, state, stores = self.generation(launch, cell), states[at], ()
            slot = generation % self.protocol.slots
            if state == DONE:
                continue
            if state == SEND:
                addresses = [(peer, rank, cell, slot, packet) for packet in range(self.packets)]
                following, stores = 0, tuple((to, (generation, launch)) for to in addresses)
            else:
                tag, payload = memory.get((rank, peer, cell, slot, state), (0, "never written"))
                if tag != generation and (self.protocol.checks_every_packet or state == 0):
                    continue
                if payload != launch:
                    raise Violation(f"stale: launch {launch} read {payload}")
                following = state + 1 if state + 1 < self.packets else DONE
            yield (launch, (*states[:at], following, *states[at + 1 :])), stores

    def successors(self, positions, stored, in_flight):
        memory = dict(stored)
        for store in in_flight:
            yield positions, frozenset((memory | dict([store])).items()), in_flight - {store}
        for rank, position in enumerate(positions):
            for following, stores in self.steps_of(rank, position, memory):
                moved = (*positions[:rank], following, *positions[rank + 1 :])
                yield moved, stored, in_flight | frozenset(stores)

    def explore(self):
        """Return how many states there are."""
        start = tuple(self.enter(rank, 0) for rank in range(self.ranks)), frozenset(), frozenset()
        seen, unvisited = {start}, [start]
        while unvisited:
            state = unvisited.pop()
            following = set(self.successors(*state))
            if not following and any(launch < len(self.launches) for launch, _ in state[0]):
                raise Violation("deadlock")
            unvisited += following - seen
            seen |= following
        return len(seen)


# Cell 1 is a second token's: it rests for exactly one turn of the counter.
BATCH_CHANGES = [(0, 1), (0,), (0,), (0,), (0, 1), (0,), (0,), (0, 1), (0, 1), (0, 1)]


@pytest.mark.parametrize(
    ("ranks", "launches", "packets"),
    [(2, [(0,)] * 10, 4), (2, BATCH_CHANGES, 2), (3, [(0,)] * 6, 1)],
    ids=["torn units", "changing batch", "three ranks"],
)
def test_no_interleaving_deadlocks_or_reads_a_stale_slot(ranks, launches, packets):
    assert Model(ranks, launches, packets, Protocol()).explore() > 1000


@pytest.mark.parametrize(
    ("broken", "fault"),
    [
        (Protocol(slots=1), "deadlock"),
        (Protocol(counter_per_link=False), "stale"),
        (Protocol(checks_every_packet=False), "stale"),
    ],
)
def test_the_model_catches_a_broken_protocol(broken, fault):
    with pytest.raises(Violation, match=fault):
        Model(2, BATCH_CHANGES, 2, broken).explore()
