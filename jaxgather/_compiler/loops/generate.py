"""Replaces each region that gains by calls of its generated loops."""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgather._backends import llvm
from jaxgather._backends.cpu_costs import CpuCosts
from jaxgather._compat import ShapedArray
from jaxgather._compiler import cost
from jaxgather._compiler.flow import GENERATED, is_view
from jaxgather._compiler.graph import Graph, in_dependency_order, renamed
from jaxgather._compiler.loops import emit
from jaxgather._compiler.loops.expressions import UnsupportedError
from jaxgather._compiler.loops.lookups import (
    any_site,
    gather_of,
    has_short_rows,
    is_search,
    parts_of,
)
from jaxgather._compiler.loops.nests import Call, call_for
from jaxgather._compiler.loops.regions import Finder, Region, accumulates, variables, why_not
from jaxgather._compiler.loops.schedule import Room
from jaxgather._compiler.loops.stages import Stages
from jaxgather._compiler.primitives import Trait, has
from jaxgather._dispatch import log
from jaxgather._tracing.sites import Atom, type_of


class Generated(NamedTuple):
    """A region's entry in the log."""

    lookups: list[JaxprEqn]  # as they were before any was expanded
    calls: list[Call]  # none if it stays with XLA and the kernels
    why_none: str
    obstacles: list[tuple[JaxprEqn, str]]  # the operations at which it ends, with the reason


def can_take(graph: Graph, eqn: JaxprEqn) -> bool:
    functions = llvm.processor().functions
    return not any(why_not(part, functions) for part in parts_of(graph, eqn) or [eqn])


class Regions:
    """The regions of a program, which is first expanded where that lets loops take more of it."""

    def __init__(
        self,
        eqns: Sequence[JaxprEqn],
        results: Sequence[Atom],
        functions: Container[str] | None = None,
        reserved: Container[int] = (),
    ) -> None:
        """The equations whose `id` is `reserved` are left out. For `functions`, see `why_not`."""
        self.origins: dict[int, JaxprEqn] = {}  # by the `id` of each equation after the expansion
        graph, expanded = Graph(eqns, results), []
        for eqn in eqns:
            parts = None if id(eqn) in reserved else parts_of(graph, eqn)
            if parts is None or any(why_not(part, functions) for part in parts):
                parts = [eqn]
            self.origins.update(dict.fromkeys(map(id, parts), eqn))
            expanded += parts

        def obstacle(eqn: JaxprEqn) -> str | None:
            return "it runs in chunks" if id(eqn) in reserved else why_not(eqn, functions)

        self.graph = Graph(expanded, results)
        finder = Finder(self.graph.eqns, results, obstacle)
        self.all, self._obstacles = finder.regions(self.origins), finder.obstacles

    def originals(self, region: Region) -> list[JaxprEqn]:
        return list({id(x := self.origins[id(eqn)]): x for eqn in region.eqns}.values())

    def obstacles(self, region: Region) -> list[tuple[JaxprEqn, str]]:
        makers = (self.graph.maker(atom) for eqn in region.eqns for atom in eqn.invars)
        readers = (x for var in region.outputs for x in self.graph.readers(var))
        keys = dict.fromkeys(map(id, (*makers, *readers)))
        return [self._obstacles[key] for key in keys if key in self._obstacles]


def with_loops(
    eqns: list[JaxprEqn],
    results: Sequence[Atom],
    constants: Mapping[Var, np.ndarray],
    reserved: Container[int],
    most_bytes: float,
) -> list[JaxprEqn]:
    """`eqns` with loops for the regions that gain, or `eqns` itself if none does.

    The loops of a region may add at most `most_bytes` to what XLA would store.
    """
    processor = llvm.processor()
    regions = Regions(eqns, results, processor.functions, reserved)
    if not regions.all:
        return eqns
    stages, room = Stages(regions.graph, regions.all), Room(processor.vector_bytes, most_bytes)
    judge = _Judge(eqns, results, most_bytes)
    long_sums = {
        key for key, eqn in regions.origins.items() if (x := any_site(eqn)) and x.job.may_sum_long
    }
    changed, calls = set[int](), list[JaxprEqn]()
    for region in regions.all:
        originals, made = regions.originals(region), []
        try:
            judge.check_region(originals, region)
            made = [call_for(x, constants, long_sums, room) for x in stages.of(region)]
            judge.check_calls(originals, region, made)
            if problem := processor.problem or llvm.why_missing():
                raise UnsupportedError(problem)
        except UnsupportedError as error:
            made, why_none = [], str(error)
        else:
            why_none = ""
            changed.update(map(id, originals))
            calls += _equations(made, region, processor)
        lookups = [eqn for eqn in originals if any_site(eqn) or is_search(eqn)]
        log.announce(Generated(lookups, made, why_none, regions.obstacles(region)))
    if not calls:
        return eqns
    parts = [x for x in regions.graph.eqns if id(regions.origins[id(x)]) in changed]
    return in_dependency_order(
        [*(x for x in eqns if id(x) not in changed), *parts], calls, results, eqns
    )


class _Judge:
    """Holds a region's loops against what XLA and the kernels would take."""

    def __init__(self, eqns: list[JaxprEqn], results: Sequence[Atom], most_bytes: float) -> None:
        self._graph, self._most_bytes = Graph(eqns, results), most_bytes
        self._returned = set(variables(results))
        self._lifetimes = cost.Lifetimes(eqns, CpuCosts.stores_for, self._returned)

    def _time_without(self, eqns: list[JaxprEqn]) -> float:
        bases = {id(site.inputs.base) for site in map(any_site, eqns) if site}  # reused in place
        made = (var for eqn in eqns for var in eqn.outvars if id(var) not in bases)
        stored, shares, time = self._lifetimes.memory(made).total, dict[Var, float](), 0.0
        for eqn in reversed(eqns):
            share = max(map(functools.partial(self._share_computed, shares), eqn.outvars))
            shares.update(dict.fromkeys(eqn.outvars, share))
            own = cost.least_time_of(eqn) + cost.lost_time_of(eqn)
            if gather_of(eqn) and not self._is_stored(eqn.outvars[0]):
                own += cost.FUSED_GATHER_TIME * cost.bytes_of(eqn.outvars[0])
            time += share * own
        return time + cost.STORING_TIME * stored

    def _share_computed(self, shares: Mapping[Var, float], var: Var) -> float:
        """XLA computes only the part of a fused value that is read."""
        total = float(self._lifetimes.is_stored(var))
        for reader in self._graph.readers(var):
            parts = [x for x in reader.outvars if self._graph.readers(x)] if reader else []
            share = max((shares.get(x, 1) for x in parts), default=1)
            is_slice = reader is not None and has(reader, Trait.SLICES)
            total += share * (
                sum(map(cost.bytes_of, parts)) / cost.bytes_of(var) if is_slice else 1
            )
        return min(total, 1)

    def check_region(self, eqns: list[JaxprEqn], region: Region) -> None:
        """Refuses early where even the best loops could not gain."""
        # XLA moves long rows well, and may fuse or merge what it would have to store for a loop.
        sizes = [
            x.job.access.gathered_size for x in map(any_site, eqns) if x and not has_short_rows(x)
        ]
        rows = (
            x
            for x in region.outputs
            if not any(x is y.outvars[0] and accumulates(y) for y in region.eqns)
        )
        if sizes and any(2 * type_of(x).size > max(sizes) for x in rows):
            raise UnsupportedError("it would store a long row for each slot")
        least = sum(map(cost.least_time_of, eqns))
        least += cost.STORING_TIME * sum(map(cost.bytes_of, region.outputs))
        if cost.LEAST_GAIN * least > self._time_without(eqns):
            raise UnsupportedError("a loop would avoid too little work")

    def check_calls(self, eqns: list[JaxprEqn], region: Region, calls: list[Call]) -> None:
        made = {var for call in calls for var in call.results.values()}
        forced = {
            var
            for call in calls
            for var in variables(list(call.inputs.values()))
            if var not in made and not self._is_stored(var)
        }
        scratch = max(sum(x.bytes for x in call.scratch) for call in calls)
        added = sum(cost.bytes_of(x) for x in forced | made if not self._is_stored(x)) + scratch
        if added > self._most_bytes:
            raise UnsupportedError("its loops would take more memory, and chunk_bytes was given")
        time = sum(call.time for call in calls)
        time += cost.CALL_TIME * (len(calls) + 1) + cost.STORING_TIME * sum(
            map(cost.bytes_of, forced | made)
        )
        if cost.LEAST_GAIN * time > self._time_without(eqns):
            raise UnsupportedError("XLA and the kernels should be about as fast")

    def _is_stored(self, var: Var) -> bool:
        while (eqn := self._graph.maker(var)) and is_view(eqn) and variables(eqn.invars):
            (var,) = variables(eqn.invars)
        return eqn is None or self._lifetimes.is_stored(var)


def _equations(calls: list[Call], region: Region, processor: llvm.Processor) -> list[JaxprEqn]:
    """A value that only passes between the calls gets a new variable, as XLA may compute it too."""
    names = {
        var: Var(var.aval)
        for call in calls
        for var in call.results.values()
        if var not in region.outputs
    }
    like, eqns = next(filter(any_site, region.eqns), region.eqns[-1]), []
    for call in calls:
        inputs, buffers = list(call.inputs), [*call.inputs, *call.results, *call.scratch]
        results = [names.get(var, var) for var in call.results.values()]
        results += [Var(ShapedArray((x.bytes,), np.uint8)) for x in call.scratch]
        params = {
            "code": llvm.Code(
                emit.module(call.nests, buffers, processor),
                tuple(nest.schedule.tasks for nest in call.nests),
                tuple(buffer.bytes for buffer in buffers),
                tuple(
                    (inputs.index(call.in_place[x]), n)
                    for n, x in enumerate(call.results)
                    if x in call.in_place
                ),
            ),
            "types": tuple(var.aval for var in results),
        }
        eqns.append(like.replace(renamed(names, call.inputs.values()), results, GENERATED, params))
    return eqns
