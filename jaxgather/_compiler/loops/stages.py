"""Chooses which values the loops store, and which they compute again.

A *stage* is the work that waits for the same stored values. Within one, every value is computed
where it is used. So its stores do not read each other, and may run in any order.
"""

import collections
import itertools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._compiler.cost import STORING_TIME, bytes_of, is_free, least_time_of, steps_of
from jaxgather._compiler.graph import Graph
from jaxgather._compiler.loops.elements import reduction_of
from jaxgather._compiler.loops.lookups import gather_of, scatter_of
from jaxgather._compiler.loops.regions import Region, accumulates, continues, size_of, variables
from jaxgather._compiler.primitives import Trait, has
from jaxgather._tracing.sites import SPARSE_UPDATES

MOST_EQUATIONS = 800  # behind one value; beyond that it is stored, to bound the size of a nest
MOST_OPERATIONS = 3000  # for one element of a short reduction; beyond that its terms are a loop


class Stage(NamedTuple):
    roots: list[Var]  # the values that it stores
    eqns: list[JaxprEqn]  # that make those, and all that it computes again
    stored: Container[Var]  # the values that earlier stages have left in memory
    looped: Container[Var] = ()  # short reductions that are not unrolled


class Stages:
    """The stages of all regions. They are numbered together, so that no two wait for each other."""

    def __init__(self, graph: Graph, regions: Sequence[Region], most_bytes: float) -> None:
        """A value of over `most_bytes` is computed again, however long that takes."""
        self._graph, self._most_bytes = graph, most_bytes
        self._members = {id(eqn) for region in regions for eqn in region.eqns}
        self._outputs = {var for region in regions for var in region.outputs}
        self._numbers: dict[Var, int] = {}  # the stage that computes a value
        self._awaited: set[Var] = set()  # those that even their own stage cannot compute again
        self._looped: set[Var] = set()
        self._number()

    def _number(self) -> None:
        ready: dict[Var, int] = {}  # the first stage that can have a value from XLA
        behind: dict[Var, int] = {}  # a bit for each equation that computes it
        scatters = filter(None, map(scatter_of, self._graph.eqns))
        bases = {id(x.inputs.base) for x in scatters if x.job.access.density < SPARSE_UPDATES}
        for position, eqn in enumerate(self._graph.eqns):
            operands, is_member = variables(eqn.invars), id(eqn) in self._members
            from_xla = max((ready.get(var, 0) for var in operands), default=0)
            if is_member:
                site, bits = gather_of(eqn), 0 if is_free(eqn) else 1 << position
                if site and site.job.access.density > 1 and self._is_computed(site.inputs["table"]):
                    self._awaited.update(variables([site.inputs["table"]]))
                number = max((self._first_use(x, ready) for x in operands), default=0)
                for var in operands:
                    bits |= 0 if var in self._awaited else behind.get(var, 0)
                is_stored = accumulates(eqn) or bits.bit_count() > MOST_EQUATIONS
                # Rows that are read first leave their table free to be changed in place.
                reads_part = site is not None or has(eqn, Trait.SLICES)
                is_stored |= reads_part and id(eqn.invars[0]) in bases
                if not is_stored and self._is_too_much_code(eqn, bits):
                    is_stored = True
                    self._looped.add(eqn.outvars[0])
                for var in eqn.outvars:
                    self._numbers[var], behind[var] = number, bits
                    self._awaited.update([var] * (is_stored and not self._is_continued(eqn)))
            for var in eqn.outvars:
                ready[var] = self._numbers[var] + 1 if var in self._outputs else from_xla

    def _is_too_much_code(self, eqn: JaxprEqn, bits: int) -> bool:
        """Whether it is a reduction that unrolls too much. `bits` are the equations behind it."""
        if reduction_of(eqn) is None:
            return False
        behind = itertools.compress(self._graph.eqns, map(int, reversed(f"{bits:b}")))
        return sum(map(size_of, behind)) > MOST_OPERATIONS * size_of(eqn)

    def _first_use(self, var: Var, ready: dict[Var, int]) -> int:
        if var not in self._numbers:
            return ready.get(var, 0)
        return self._numbers[var] + (var in self._awaited)

    def _is_computed(self, atom: object) -> bool:
        """Whether reading an element of it would take more than a load."""
        while isinstance(atom, Var) and atom in self._numbers and atom not in self._awaited:
            eqn = self._graph.maker(atom)
            assert eqn is not None
            if not (is_free(eqn) or has(eqn, Trait.SLICES)):
                return True
            atom = next(iter(eqn.invars), None)
        return False

    def _is_continued(self, eqn: JaxprEqn) -> bool:
        """Whether it is a scatter whose table only the next one reads, so that both run as one."""
        reader = self._graph.only_reader(eqn.outvars[0])
        return reader is not None and id(reader) in self._members and continues(reader, eqn)

    def of(self, region: Region) -> list[Stage]:
        if steps_of(region.eqns[0]):
            return [Stage(region.outputs, region.eqns, ())]
        makers = {var: eqn for eqn in region.eqns for var in eqn.outvars}
        roots = collections.defaultdict[int, list[Var]](list)
        again: dict[
            Var, dict[int, float]
        ] = {}  # for a value, the time of each equation and each load
        for var, eqn in makers.items():
            times = {id(eqn): least_time_of(eqn)}
            for operand in variables(eqn.invars):
                reading = STORING_TIME / 2 * min(bytes_of(operand), bytes_of(var))
                times |= again.get(operand, {id(operand): reading})
            readers = (x for x in self._graph.readers(var) if x and x.outvars[0] in makers)
            is_read_later = any(self._numbers[x.outvars[0]] > self._numbers[var] for x in readers)
            is_costly = is_read_later and math.fsum(times.values()) > STORING_TIME * bytes_of(var)
            may_store = bytes_of(var) <= self._most_bytes and not (is_free(eqn) or scatter_of(eqn))
            if var in self._awaited or var in self._outputs or (is_costly and may_store):
                roots[self._numbers[var]].append(var)
            else:
                again[var] = times
        stages, stored = [], set[Var]()
        for _, own in sorted(roots.items()):
            eqns, waiting = dict[int, JaxprEqn](), list(own)
            while waiting:
                if (maker := makers.get(var := waiting.pop())) and var not in stored:
                    waiting += [] if id(maker) in eqns else variables(maker.invars)
                    eqns[id(maker)] = maker
            in_order = sorted(eqns.values(), key=self._graph.position)
            made = {x for eqn in in_order for x in eqn.outvars}
            stages.append(Stage(own, in_order, made & stored, made & self._looped))
            stored.update(own)
        return stages
