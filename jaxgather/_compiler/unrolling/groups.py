"""Finds the groups of equations that pass planes to each other, and unrolls those that gain."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._compiler.chunks.measures import is_free
from jaxgather._compiler.graph import Graph, live
from jaxgather._compiler.rewrite.draft import Draft
from jaxgather._compiler.unrolling.expansions import expansion, may_unroll, reads_short_rows
from jaxgather._compiler.unrolling.planes import Planes
from jaxgather._compiler.unrolling.rows import with_whole_rows
from jaxgather._compiler.unrolling.splits import LOOKUPS, MOVES, Split, plane_count, split_of
from jaxgather._core.notes import STORED, Reader
from jaxgather._tracing import wording
from jaxgather._tracing.sites import Atom, as_site, site_of, type_of

# The cost of joining planes back into one array, for each element, in elementwise operations.
JOIN_COST = 8
ROW_JOIN_FRACTION = 1 / 4  # of that cost, if only the row of an unrolled scatter is joined
MOST_OPERATIONS = 4000  # of one group; they take a few seconds to compile


@dataclasses.dataclass(eq=False)
class Step:
    """An equation that can be unrolled."""

    eqn: JaxprEqn
    original: JaxprEqn  # the equation whose expansion holds `eqn`, or `eqn` itself
    split: Split
    # No lookup or reduction has been unrolled up to here, so joining the planes would gain nothing.
    # The equation is kept too, for readers of the whole result.
    keeps_whole: bool

    @property
    def planes(self) -> int:
        atoms, axes = [*self.eqn.invars, *self.eqn.outvars], [*self.split[0], *self.split[1]]
        return max(map(plane_count, atoms, axes))


class Group(NamedTuple):
    steps: list[Step]

    @property
    def lookups(self) -> list[tuple[str, str]]:
        """The name and the source line of each gather and scatter in the group."""
        originals = (step.original for step in self.steps if step.eqn.primitive in LOOKUPS)
        return [*{(wording.operation(x), wording.source(x.source_info)): None for x in originals}]

    def describe(self) -> str:
        """The group as `explain` shows it."""
        most = max(step.planes for step in self.steps)
        heading = f"short axes unrolled into up to {most} numbers for each point"
        return "\n   ".join([heading, *(f"{name} at {line}" for name, line in self.lookups)])


class Unrolling:
    def __init__(
        self, eqns: Sequence[JaxprEqn], results: Sequence[Atom], *, needs_whole_results: bool = True
    ) -> None:
        """`needs_whole_results` is false if the readers of the results will recompute them."""
        self._eqns, self._results, self._needs_whole_results = eqns, results, needs_whole_results
        self._expansions: dict[int, list[JaxprEqn]] = {}
        self._steps: dict[int, Step] = {}
        self._makers: dict[Var, Step] = {}
        self._axes: dict[Var, frozenset[int]] = {}
        # For each value, the most planes of any stored array that it is computed from.
        self._read_planes: dict[Var, int] = {}
        self._joined: set[Var] = set()  # the values that are also read whole
        self.groups: list[Group] = []
        if any(may_unroll(site) for site in map(site_of, eqns) if site):
            self._find()

    @property
    def values(self) -> set[Var]:
        """The values of the original program that the groups make."""
        return {
            var for group in self.groups for step in group.steps for var in step.original.outvars
        }

    @property
    def values_in_planes(self) -> set[Var]:
        return self.values & self._axes.keys()

    def program(self) -> list[JaxprEqn]:
        chosen = {id(step.eqn): step for group in self.groups for step in group.steps}
        changed, planes = {id(step.original) for step in chosen.values()}, Planes(self._joined)
        for original in self._eqns:
            start = len(planes.eqns)
            for eqn in self._parts(original) if id(original) in changed else [original]:
                if step := chosen.get(id(eqn)):
                    planes.unroll(eqn, step.split, step.keeps_whole)
                else:
                    planes.eqns.append(eqn)
            if id(original) in changed:
                planes.eqns[start:] = [_scatter_as_site(original, x) for x in planes.eqns[start:]]
        return live(planes.eqns, self._results)

    def _parts(self, original: JaxprEqn) -> list[JaxprEqn]:
        return self._expansions.get(id(original), [original])

    def _find(self) -> None:
        tracer = Draft(Graph([], []), [], [])  # which traces equal lookups once
        rows = [x.outvars[0] for x in self._eqns if (site := site_of(x)) and reads_short_rows(site)]
        kept = with_whole_rows(self._eqns, self._results, rows)
        expansions = {
            id(eqn): expansion(tracer, eqn, reads_rows=not kept.isdisjoint(eqn.outvars)) or [eqn]
            for eqn in self._eqns
        }
        every = [part for parts in expansions.values() for part in parts]
        whole_rows = with_whole_rows(every, self._results, [x for x in rows if x in kept])
        for original in self._eqns:
            if self._may_expand(original):
                self._expansions[id(original)] = expansions[id(original)]
            for eqn in self._parts(original):
                self._add_step(eqn, original, whole_rows)
        if any(step.eqn.primitive in LOOKUPS for step in self._steps.values()):
            graph = Graph([eqn for own in self._eqns for eqn in self._parts(own)], self._results)
            self.groups = [Group(x) for x in self._connected(graph) if self._gains(graph, x)]

    def _may_expand(self, eqn: JaxprEqn) -> bool:
        """False for a scatter that gains nothing from being split into one for each plane.

        It gains only if its indices or its updates then need not be stored.
        """
        if (site := site_of(eqn)) is None or site.job.output != "table":
            return True
        indices = [x for x in site.inputs.indices if isinstance(x, Var) and x in self._axes]
        are_computed = any(self._read_planes[x] < plane_count(x, self._axes[x]) for x in indices)
        makers = (self._makers.get(x) for x in site.inputs.flat if isinstance(x, Var))
        return are_computed or any(maker and not maker.keeps_whole for maker in makers)

    def _add_step(self, eqn: JaxprEqn, original: JaxprEqn, whole_rows: set[Var]) -> None:
        if (split := split_of(eqn, self._axes, whole_rows, is_flat=eqn is not original)) is None:
            return
        unrolled = [(x, own) for x, own in zip(eqn.invars, split.operands, strict=True) if own]
        makers = [self._makers[x] for x, _ in unrolled if isinstance(x, Var) and x in self._makers]
        is_gain = eqn.primitive in LOOKUPS or any(link.reducer for link in split.links)
        keeps_whole = (
            any(split.results) and not is_gain and all(maker.keeps_whole for maker in makers)
        )
        step = self._steps[id(eqn)] = Step(eqn, original, split, keeps_whole)
        read = max((self._planes_read(x, own) for x, own in unrolled), default=1)
        for var, axes in zip(eqn.outvars, split.results, strict=True):
            if axes:
                self._makers[var], self._axes[var], self._read_planes[var] = step, axes, read

    def _planes_read(self, atom: Atom, axes: frozenset[int]) -> int:
        if isinstance(atom, Var) and atom in self._read_planes:
            return self._read_planes[atom]
        count = plane_count(atom, axes)
        return count if type_of(atom).size > count else 1

    def _connected(self, graph: Graph) -> list[list[Step]]:
        leaders: dict[Step, Step] = {}

        def leader(step: Step) -> Step:
            while leaders[step] is not step:
                leaders[step] = leaders[leaders[step]]
                step = leaders[step]
            return step

        for step in filter(None, map(self._steps.get, map(id, graph.eqns))):
            leaders[step] = step
            for atom, axes in zip(step.eqn.invars, step.split.operands, strict=True):
                if axes and isinstance(atom, Var) and atom in self._makers:
                    leaders[leader(self._makers[atom])] = step
        groups = collections.defaultdict(list)
        for step in leaders:
            groups[leader(step)].append(step)
        return list(groups.values())

    def _gains(self, graph: Graph, group: list[Step]) -> bool:
        if not any(step.eqn.primitive in LOOKUPS for step in group):
            return False
        if any(map(_is_float_extreme, group)) or sum(x.planes for x in group) > MOST_OPERATIONS:
            return False
        saved = joined = 0.0
        for step in group:
            for var in filter(self._axes.__contains__, step.eqn.outvars):
                whole = [x for x in graph.readers(var) if not self._reads_planes(x, var)]
                is_joined = not step.keeps_whole and any(
                    x or self._needs_whole_results for x in whole
                )
                self._joined.update([var] * is_joined)
                fraction = ROW_JOIN_FRACTION if all(map(self._is_unrolled_lookup, whole)) else 1
                joined += type_of(var).size * is_joined * fraction
                is_work = not (is_free(step.eqn) or step.eqn.primitive in MOVES)
                is_own = step.eqn is step.original or var in step.original.outvars
                saved += type_of(var).size * (is_work and is_own and not whole)
        return saved > JOIN_COST * joined

    def _is_unrolled_lookup(self, eqn: JaxprEqn | None) -> bool:
        return eqn is not None and eqn.primitive in LOOKUPS and id(eqn) in self._steps

    def _reads_planes(self, eqn: JaxprEqn | None, var: Var) -> bool:
        step = self._steps.get(id(eqn))
        pairs = zip(step.eqn.invars, step.split.operands, strict=True) if step else ()
        return step is not None and all(own >= self._axes[var] for x, own in pairs if x is var)


def _is_float_extreme(step: Step) -> bool:
    """Whether `step` is a maximum or a minimum of floats, which must not be unrolled.

    XLA might recompute a term with other rounding, and the term would no longer equal the maximum.
    """
    is_float = jnp.issubdtype(type_of(step.eqn.outvars[0]).dtype, jnp.floating)
    return is_float and step.eqn.primitive in (ops.reduce_max, ops.reduce_min)


def _scatter_as_site(original: JaxprEqn, eqn: JaxprEqn) -> JaxprEqn:
    """Makes a plane's scatter a site, so that the cost rule can choose a kernel for it.

    A gather is left for XLA to fuse.
    """
    if eqn.primitive is not ops.scatter_add or (site := site_of(as_site(eqn))) is None:
        return eqn
    producers = site.inputs.map(lambda _: STORED)
    job = site.job.with_notes(is_planned=True, producers=producers, readers=Reader.MEMORY)
    if (whole := site_of(original)) and whole.job.notes.bounds_memory:
        job = job.with_notes(bounds_memory=True)
    return site._replace(job=job).in_place_of(eqn)
