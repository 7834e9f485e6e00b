"""Finds the first loop in which each equation of a region can run.

A loop ends at a *barrier*: a reduction over the entries, or an operation that needs all of them at
once. Stage `n` is the equations that run whole before loop `n`, and then that loop.
"""

from jax.extend.core import JaxprEqn, Var

from jaxgather._core.reducers import SUM
from jaxgather._program.chunks.measures import bytes_of, is_free
from jaxgather._program.chunks.slotwise import Slotwise
from jaxgather._program.regions.slots import SCATTERS
from jaxgather._program.sites import Atom, site_of

# Work on values of at most this fraction of the region's widest, such as counting each node's
# edges, can run whole, and is then no barrier.
MINOR_FRACTION = 1 / 16


def base_of(eqn: JaxprEqn) -> Atom | None:
    site = site_of(eqn)
    return eqn.invars[0] if eqn.primitive in SCATTERS else site and site.inputs.base


class Stages:
    def __init__(self, region: Slotwise) -> None:
        self.region = region
        self.late: list[JaxprEqn] = []  # scatters that only their base delays to a later loop
        # Equations are known by their `id`.
        self._stages: dict[int, int] = {}
        self._whole: set[int] = set()
        self._free: set[int] = set()
        for eqn in region.graph.eqns:
            self._classify(eqn)
            self._assign_stage(eqn)
        self.count = max(self._stages.values()) + 1

    def of(self, eqn: JaxprEqn) -> int:
        return self._stages[id(eqn)]

    def may_run_whole(self, eqn: JaxprEqn | None) -> bool:
        """Whether `eqn` may run outside the loops. A loop may still recompute its own chunk."""
        return eqn is None or id(eqn) in self._whole

    def is_free(self, eqn: JaxprEqn) -> bool:
        """Whether `eqn` and all that feed it in the region are only views and broadcasts."""
        return id(eqn) in self._free

    def _classify(self, eqn: JaxprEqn) -> None:
        region = self.region
        makers = [maker for maker in map(region.maker, region.sliced(eqn)) if maker]
        if eqn in region and is_free(eqn) and all(map(self.is_free, makers)):
            self._free.add(id(eqn))
        entries = region.sliced(eqn) if region.reduces(eqn) else eqn.outvars
        is_narrow = max(map(bytes_of, entries), default=0) <= MINOR_FRACTION * region.widest
        is_minor = is_narrow and all(map(self.may_run_whole, makers))
        if eqn not in region or self.is_free(eqn) or is_minor:
            self._whole.add(id(eqn))

    def _assign_stage(self, eqn: JaxprEqn) -> None:
        region, graph = self.region, self.region.graph
        adds_up = region.reduces(eqn) and not self.may_run_whole(eqn) and bool(site_of(eqn))
        base = base_of(eqn) if adds_up else None

        def first_stage_with(position: int, atom: Atom) -> int:
            if (maker := graph.maker(atom)) is None:
                return 0
            is_sliced = eqn in region and region.link(eqn).operands[position] is not None
            is_sum = region.reduces(maker) and region.link(maker).reducer == SUM
            shares_accumulator = atom is base and is_sum and graph.is_read_once(atom)
            is_same_loop = shares_accumulator or (is_sliced and region.maker(atom))
            return self.of(maker) + (not is_same_loop and not self.may_run_whole(maker))

        stages = [first_stage_with(*pair) for pair in enumerate(eqn.invars)]
        if isinstance(base, Var) and stages[0] > max(stages[1:]):
            self.late.append(eqn)
        self._stages[id(eqn)] = max(stages, default=0)
