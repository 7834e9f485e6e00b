"""Chooses the regions of a program that run in chunks, and puts their loops in its place."""

import collections
import functools
import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxgather._backends.caches import Caches
from jaxgather._compiler import flow
from jaxgather._compiler.chunks.budget import CACHED_TIME, WARM_TIME, Budget
from jaxgather._compiler.chunks.schedule import NARROW_FRACTION, schedules
from jaxgather._compiler.chunks.sizing import SizedLoop, sized
from jaxgather._compiler.chunks.slotwise import Slotwise, regions_of
from jaxgather._compiler.chunks.stages import Stages, Turn, base_of, in_order
from jaxgather._compiler.chunks.ties import Ties
from jaxgather._compiler.cost import Lifetimes, Memory, bytes_of
from jaxgather._compiler.graph import Graph, Rewrite, applied, live
from jaxgather._compiler.loops import generate
from jaxgather._core import primitives
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.inputs import with_roles
from jaxgather._dispatch import log
from jaxgather._tracing.sites import Atom, site_of

# Chunks along the outermost axis are contiguous, so that axis is preferred if it saves at least
# this fraction of what the best axis saves.
OUTER_FRACTION = 0.8


class Chunked(NamedTuple):
    """One region's loops, and its values' peak before and after."""

    loops: list[SizedLoop]
    bytes_before: int
    bytes_after: int

    @property
    def bytes_saved(self) -> int:
        return self.bytes_before - self.bytes_after


class _Option(NamedTuple):
    """A program in which some regions run in loops."""

    eqns: list[JaxprEqn]
    regions: list[Chunked]

    @property
    def extents(self) -> set[int]:
        return {region.loops[0].region.extent for region in self.regions}

    @property
    def bytes_saved(self) -> int:
        return sum(region.bytes_saved for region in self.regions)


def in_chunks(eqns: list[JaxprEqn], results: Sequence[Atom], budget: Budget) -> list[JaxprEqn]:
    """`eqns` with loops for the regions that are worth chunking, or `eqns` itself if none is.

    Run the result with `sharing.binder`, since nothing else can run a loop's equation.
    """
    settled: set[int] = set()  # the extents whose regions are already chunked or rejected
    chosen: list[_Option] = []
    while True:
        chooser = _Chooser(
            Graph(chosen[-1].eqns if chosen else eqns, results), results, budget, settled
        )
        chosen += filter(None, [chooser.best()])
        if chooser.extents <= settled:
            break
    if not chosen or (
        budget.bounds_memory and chooser.peak_of(chosen[-1].eqns) >= chooser.peak_of(eqns)
    ):
        return eqns  # the loops would leave the peak of the program as high as it was
    for option in chosen:
        for region in option.regions:
            log.announce(region)
    return chosen[-1].eqns


def beyond_loops(eqns: list[JaxprEqn], results: Sequence[Atom], budget: Budget) -> set[int]:
    """The `id`s of the equations of large regions in which XLA must make or read wide values.

    Generated loops would have to store those values whole, and so the region is left for chunks.
    """
    found = set[int]()
    for region in regions_of(Graph(eqns, results)):
        if sum(map(bytes_of, region.made)) > budget.least_bytes:
            foreign = (eqn for eqn in region.eqns if not generate.can_take(region.graph, eqn))
            passed = {x for eqn in foreign for x in (*region.sliced(eqn), *eqn.outvars)}
            widest = max(map(bytes_of, passed & region.made), default=0)
            if widest > NARROW_FRACTION * region.widest:
                found.update(map(id, region.eqns))
    return found


class _Chooser:
    """Plans loops for a *family* at a time: regions that share no equation.

    One pass over the program then serves them all, however many they are.
    """

    def __init__(
        self, graph: Graph, results: Sequence[Atom], budget: Budget, settled: set[int]
    ) -> None:
        self._graph, self._results, self._budget = graph, results, budget
        self._returned = {atom for atom in results if isinstance(atom, Var)}
        self._lifetimes = functools.cache(lambda x: Lifetimes(x.eqns, budget.stores_for))
        regions = [x for x in regions_of(graph, settled) if self._is_large(x)]
        shared = collections.Counter(id(eqn) for region in regions for eqn in region.eqns)
        alone = [x for x in regions if all(shared[id(eqn)] == 1 for eqn in x.eqns)]
        others = _families([region for region in regions if region not in alone])
        self._rivals = [alone] if alone else others  # the families of which one is chosen now
        self._settled, self.extents = settled, {region.extent for region in regions}

    def best(self) -> _Option | None:
        """The best family's loops. It adds to `settled` the extents that are taken or rejected."""
        options: list[_Option] = []
        for n, family in enumerate(self._rivals):
            bounds = (sum(map(self._bytes_before, later)) for later in self._rivals[n:])
            if options and options[0].bytes_saved >= OUTER_FRACTION * max(bounds):
                break  # no other could save enough
            option = self._option_for(family)
            options += [option] if option else []
            self._settled |= {x.extent for x in family} - (option.extents if option else set())
        if not options:
            return None
        most = max(option.bytes_saved for option in options)
        best = next(x for x in options if x.bytes_saved >= min(most, OUTER_FRACTION * most))
        self._settled |= best.extents
        return best

    def _option_for(self, family: list[Slotwise]) -> _Option | None:
        """The program with loops for those of `family` that gain, if any does."""
        while family:
            staged, order = self._staged(family)
            ties = Ties(staged[0].region.graph)
            plans = [self._loops_of(stages, ties) for stages in staged]
            gains = [bool(loops) for loops, _ in plans]
            if all(gains):
                turns = {Turn(x.region, n): x for loops, _ in plans for n, x in loops.items()}
                eqns = live([*_with_loops(order, turns)], self._results)
                # A loop's inputs and results are stored, though XLA might have fused them. That may
                # undo all the saving.
                after = Lifetimes(eqns, self._budget.stores_for)
                found = [
                    self._chunked(x, plan[0], after) for x, plan in zip(family, plans, strict=True)
                ]
                gains = [self._gains(x, plan[1]) for x, plan in zip(found, plans, strict=True)]
                if all(gains):
                    return None if self._raises_peak(eqns) else _Option(eqns, found)
            family = list(itertools.compress(family, gains))
        return None

    def peak_of(self, eqns: Sequence[JaxprEqn]) -> int:
        """The most bytes that a program holds at once, counting its tables and its results."""
        return Lifetimes(live(eqns, self._results), self._budget.stores_for, self._returned).peak

    def _raises_peak(self, eqns: Sequence[JaxprEqn]) -> bool:
        """Whether the loops in `eqns` would raise the peak, by storing their inputs."""
        room = 0 if self._budget.bounds_memory else self._budget.chunk_bytes
        return self.peak_of(eqns) > self.peak_of(self._graph.eqns) + room

    def _bytes_before(self, region: Slotwise) -> int:
        return self._lifetimes(self._graph).memory(region.axes.keys() - self._returned).peak

    def _avoidable(self, region: Slotwise) -> Memory:
        return self._lifetimes(region.graph).memory(region.avoidable)

    def _is_large(self, region: Slotwise) -> bool:
        if sum(map(bytes_of, region.made)) <= self._budget.least_bytes:
            return False
        # XLA keeps temporaries in a result's buffer until it makes the result, and a loop cannot.
        least = max(self._budget.least_bytes, sum(map(bytes_of, region.kept)) / 2)
        return self._avoidable(region).peak > least

    def _staged(self, family: list[Slotwise]) -> tuple[list[Stages], list[JaxprEqn | Turn]]:
        staged = list(map(Stages, family))
        order = in_order(self._graph, staged)
        if not (late := {id(eqn) for stages in staged for eqn in stages.late}):
            return staged, order
        rule = functools.partial(_base_added_later, late)
        graph = Graph(applied([rule], self._graph.eqns, self._results), self._results)
        # Keep the new additions of base and sum out of the regions, where they would need a loop of
        # their own.
        additions = {id(x) for x in graph.eqns if not site_of(x)} - set(map(id, self._graph.eqns))
        again = {region.extent: region for region in regions_of(graph, whole=additions)}
        regions = [again.get(region.extent) for region in family]
        if None in regions or len(_families(list(filter(None, regions)))) > 1:
            return staged, order
        staged = list(map(Stages, filter(None, regions)))
        return staged, in_order(graph, staged)

    def _loops_of(self, stages: Stages, ties: Ties) -> tuple[dict[int, SizedLoop], bool]:
        """A region's loops by stage, unless it should stay whole, and whether they are faster."""
        region, budget = stages.region, self._budget
        avoidable, kept_bytes = self._avoidable(region), sum(map(bytes_of, region.kept))
        needs_fresh_memory = avoidable.peak > kept_bytes + budget.least_bytes
        is_too_large = avoidable.peak > budget.most_bytes
        if not (needs_fresh_memory or is_too_large):
            return {}, False
        # Whole arrays are slower only as far as they leave the cache.
        time_saved = WARM_TIME * avoidable.total * (1 - Caches().l3 / avoidable.peak)
        for schedule in schedules(stages, ties, math.inf if is_too_large else time_saved):
            loops = {stage: sized(region, loop, budget) for stage, loop in schedule.items()}
            added_time = sum(x.added_time + CACHED_TIME * x.repeated_bytes for x in loops.values())
            is_faster = needs_fresh_memory and added_time < time_saved
            if any(x.steps > 1 for x in loops.values()) and (is_faster or is_too_large):
                return loops, is_faster
        return {}, False

    def _chunked(self, region: Slotwise, loops: dict[int, SizedLoop], after: Lifetimes) -> Chunked:
        each = list(loops.values())
        stored = after.memory(each[0].region.axes.keys() - self._returned).peak
        stored += max(loop.widened_bytes for loop in each)
        return Chunked(each, self._bytes_before(region), stored + _chunk_bytes(each))

    def _gains(self, found: Chunked, is_faster: bool) -> bool:
        chunk_bytes, region = _chunk_bytes(found.loops), found.loops[0].region
        if not self._budget.bounds_memory:
            is_for_speed = is_faster and not self._budget.is_given
            return found.bytes_saved > 0 or (is_for_speed and found.bytes_saved + chunk_bytes >= 0)
        # A loop stores its results. XLA may have made an elementwise one in the place of its
        # operand, or inside whatever reads it next.
        results = (x for x in region.made & self._returned if not _has_own_buffer(region, x))
        avoided = min(found.bytes_saved, self._avoidable(region).peak - chunk_bytes)
        return avoided > sum(map(bytes_of, results))


def _has_own_buffer(region: Slotwise, var: Var) -> bool:
    while (eqn := region.maker(var)) and flow.is_view(eqn) and region.sliced(eqn):
        (var,) = region.sliced(eqn)
    return eqn is not None and flow.stores_result(eqn) and base_of(eqn) is None


def _chunk_bytes(loops: Sequence[SizedLoop]) -> int:
    return max(loop.chunk_bytes for loop in loops)


def _families(regions: Sequence[Slotwise]) -> list[list[Slotwise]]:
    """Puts each region into the first family with which it shares no equation."""
    families: list[tuple[list[Slotwise], set[int]]] = []
    for region in regions:
        eqns = set(map(id, region.eqns))
        if (family := next((x for x in families if x[1].isdisjoint(eqns)), None)) is None:
            families.append(family := ([], set()))
        family[0].append(region)
        family[1].update(eqns)
    return [members for members, _ in families]


def _with_loops(
    order: Sequence[JaxprEqn | Turn], loops: Mapping[Turn, SizedLoop]
) -> Iterator[JaxprEqn]:
    for step in order:
        if not isinstance(step, Turn):
            yield step
        elif step in loops:
            yield loops[step].as_equation()


def _base_added_later(late: Container[int], graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Rewrites a `late` scatter to sum into zeros, and to add its base afterwards.

    It then need not wait for the base, and an extra table costs less than an extra loop.
    """
    if id(eqn) not in late or (site := site_of(eqn)) is None:
        return None
    wide = sum_dtype(site.job.dtype)

    def sum_then_add_base(*arrays: jax.Array) -> jax.Array:
        inputs = with_roles(site.inputs.roles, arrays)
        total = primitives.bind(site.job.with_dtype(wide), inputs.replace(base=None))
        return (widened(inputs["base"], wide) + total).astype(site.job.dtype)

    return graph.rewrite(eqn, sum_then_add_base, eqn.invars)
