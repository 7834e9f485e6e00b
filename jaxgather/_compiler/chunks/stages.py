"""Finds the first loop in which each equation of a region can run.

A loop ends at a *barrier*: a reduction over the entries, or an operation that needs all of them at
once. A region's stage `n` is the equations that run whole before its loop `n`, and then that loop.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._compiler.chunks.slotwise import Slotwise
from jaxgather._compiler.cost import bytes_of, is_free
from jaxgather._compiler.graph import Graph
from jaxgather._compiler.primitives import Trait, reducer_of
from jaxgather._core.reducers import SUM
from jaxgather._tracing.sites import Atom, site_of

# Work on values of at most this fraction of the region's widest, such as counting each node's
# edges, can run whole, and is then no barrier.
MINOR_FRACTION = 1 / 16


def base_of(eqn: JaxprEqn) -> Atom | None:
    site = site_of(eqn)
    return eqn.invars[0] if reducer_of(eqn, Trait.SCATTERS) else site and site.inputs.base


class Stages:
    """One region's stages. `in_order` fills them in."""

    def __init__(self, region: Slotwise) -> None:
        self.region = region
        self.count = 0  # of the loops that have ended
        self.late: list[JaxprEqn] = []  # scatters that only their base delays to a later loop
        # Equations are known by their `id`.
        self._stages: dict[int, int] = {}
        self._in_loops: set[int] = set()
        self._free: set[int] = set()
        for eqn in region.eqns:
            self._classify(eqn)

    def of(self, eqn: JaxprEqn) -> int:
        return self._stages[id(eqn)]

    def may_run_whole(self, eqn: JaxprEqn | None) -> bool:
        """Whether `eqn` may run outside the loops. A loop may still recompute its own chunk."""
        return id(eqn) not in self._in_loops

    def is_free(self, eqn: JaxprEqn) -> bool:
        """Whether `eqn` and all that feed it in the region are only views and broadcasts."""
        return id(eqn) in self._free

    def add(self, eqn: JaxprEqn, stage_without_base: int) -> None:
        """Puts `eqn` into the current stage. Its other operands allowed `stage_without_base`."""
        self._stages[id(eqn)] = self.count
        if stage_without_base < self.count and isinstance(self.accumulated_base(eqn), Var):
            self.late.append(eqn)

    def accumulated_base(self, eqn: JaxprEqn) -> Atom | None:
        """The base, if `eqn` is a site that adds to one from chunk to chunk."""
        site = site_of(eqn)
        adds_up = site and self.region.reduces(eqn) and not self.may_run_whole(eqn)
        return site.inputs.base if site and adds_up else None

    def can_follow(self, maker: JaxprEqn, eqn: JaxprEqn, position: int) -> bool:
        """Whether `eqn` can read this operand in the loop in which `maker` makes it."""
        region, atom = self.region, eqn.invars[position]
        if not region.reduces(maker):
            return eqn in region and region.link(eqn).operands[position] is not None
        is_base = atom is self.accumulated_base(eqn) and region.graph.is_read_once(atom)
        return is_base and region.link(maker).reducer == SUM  # they share an accumulator

    def _classify(self, eqn: JaxprEqn) -> None:
        region = self.region
        makers = [maker for maker in map(region.maker, region.sliced(eqn)) if maker]
        if is_free(eqn) and all(map(self.is_free, makers)):
            self._free.add(id(eqn))
        elif not all(map(self.may_run_whole, makers)):
            self._in_loops.add(id(eqn))
        else:
            entries = region.sliced(eqn) if region.reduces(eqn) else eqn.outvars
            if max(map(bytes_of, entries), default=0) > MINOR_FRACTION * region.widest:
                self._in_loops.add(id(eqn))


class Turn(NamedTuple):
    """The place of a region's loop in the program."""

    region: Slotwise
    stage: int


def in_order(graph: Graph, regions: Sequence[Stages]) -> list[JaxprEqn | Turn]:
    """The equations that run whole, and the loops' turns. The regions must share no equation.

    Each equation is placed as soon as its operands allow. A loop takes in all that it can, and ends
    only when the first equation that is left needs its results.
    """
    owners = {id(eqn): stages for stages in regions for eqn in stages.region.eqns}
    missing = dict.fromkeys(map(id, graph.eqns), 0)  # how many operands each still waits for
    # By the maker: the operands that wait for it to be placed, and those that wait for its loop.
    followers, readers = (collections.defaultdict[int, list](list) for _ in range(2))

    def loop_of(eqn: JaxprEqn | None) -> Stages | None:
        stages = owners.get(id(eqn))
        return None if stages is None or stages.may_run_whole(eqn) else stages

    for eqn in graph.eqns:
        for position, maker in enumerate(map(graph.maker, eqn.invars)):
            if maker is not None:
                stages = loop_of(maker)
                follows = stages is None or stages.can_follow(maker, eqn, position)
                (followers if follows else readers)[id(maker)].append((eqn, position))
                missing[id(eqn)] += 1

    order: list[JaxprEqn | Turn] = []
    whole: list[JaxprEqn] = []  # placed since the last loop ended
    open_loops: dict[Stages, list[JaxprEqn]] = {}
    ready = [eqn for eqn in graph.eqns if not missing[id(eqn)]]
    stage_without_base: dict[int, int] = {}

    def release(operands: Sequence[tuple[JaxprEqn, int]]) -> None:
        for eqn, position in operands:
            if position and (stages := owners.get(id(eqn))):  # a base comes first
                stage_without_base[id(eqn)] = stages.count
            missing[id(eqn)] -= 1
            if not missing[id(eqn)]:
                ready.append(eqn)

    def place_ready() -> None:
        while ready:
            eqn = ready.pop()
            if stages := owners.get(id(eqn)):
                stages.add(eqn, stage_without_base.get(id(eqn), 0))
            (open_loops.setdefault(stages, []) if stages and loop_of(eqn) else whole).append(eqn)
            release(followers[id(eqn)])
        order.extend(sorted(whole, key=graph.position))
        whole.clear()

    def end_loop(stages: Stages) -> None:
        order.append(Turn(stages.region, stages.count))
        stages.count += 1
        for eqn in open_loops.pop(stages):
            release(readers.pop(id(eqn), ()))
        place_ready()

    place_ready()
    for eqn in graph.eqns:
        for position, maker in enumerate(map(graph.maker, eqn.invars)):
            stages = loop_of(maker) if id(maker) in readers else None
            if maker and stages and not stages.can_follow(maker, eqn, position):
                end_loop(stages)
    for stages in list(open_loops):
        end_loop(stages)
    return order
