"""Holds a region's loops against what XLA and the kernels would take."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._backends.cpu_costs import CpuCosts
from jaxgather._compiler import cost
from jaxgather._compiler.cost import STORING_TIME, bytes_of
from jaxgather._compiler.flow import is_view
from jaxgather._compiler.graph import Graph
from jaxgather._compiler.loops.calls import Call
from jaxgather._compiler.loops.expressions import UnsupportedError
from jaxgather._compiler.loops.lookups import any_site, gather_of, has_short_rows, scatter_of
from jaxgather._compiler.loops.regions import Region, accumulates, variables
from jaxgather._compiler.primitives import Trait, has
from jaxgather._dispatch.choice import BY_ESTIMATE
from jaxgather._tracing.sites import Atom, type_of


class Limits(NamedTuple):
    most_bytes: float = math.inf  # that a region's loops store, besides its tables and the results
    may_add_memory: bool = True  # to what XLA would take
    must_gain: bool = True  # by the estimate; false if the caller knows better


class Judge:
    """A check raises its reason for having no loops. `eqns` are the region's before expansion."""

    def __init__(self, eqns: Sequence[JaxprEqn], results: Sequence[Atom], limits: Limits) -> None:
        self._graph, self._limits = Graph(eqns, results), limits
        self._returned = set(variables(results))
        self._lifetimes = cost.Lifetimes(eqns, CpuCosts.stores_for, self._returned)

    def check_region(self, eqns: Sequence[JaxprEqn], region: Region) -> None:
        """Refuses early where even the best loops could not gain."""
        if not self._limits.must_gain:
            return
        # XLA moves long rows well, and may fuse or merge what it would have to store for a loop.
        sites = filter(None, map(any_site, eqns))
        sizes = [site.job.access.gathered_size for site in sites if not has_short_rows(site)]
        rows = {*region.outputs} - (totals := _totals(region))
        if any(not totals.isdisjoint(variables(eqn.invars)) for eqn in region.eqns):
            rows -= self._returned  # as in a softmax, where XLA stores the rows between two passes
        if sizes and any(2 * type_of(var).size > max(sizes) for var in rows):
            raise UnsupportedError("it would store a long row for each slot")
        if sizes and all(self._only_streams(eqn, region) for eqn in eqns if any_site(eqn)):
            raise UnsupportedError(BY_ESTIMATE + "XLA is as fast on long rows that are stored")
        least = sum(map(cost.least_time_of, eqns))
        least += STORING_TIME * sum(map(bytes_of, {*region.outputs} - self._in_place(eqns)))
        if cost.LEAST_GAIN * least > self._time_without(eqns):
            raise UnsupportedError(BY_ESTIMATE + "a loop would avoid too little work")

    def check_calls(self, eqns: Sequence[JaxprEqn], region: Region, calls: Sequence[Call]) -> None:
        made = {var for call in calls for var in call.results}
        read = {self._source(var) for call in calls for var in variables(call.inputs)} - made
        computed = {var for var in read if self._graph.maker(var)}
        # Chunks would not store the values for each slot that pass into a call or out of it.
        inputs = (site.inputs for site in map(any_site, region.eqns) if site)
        tables = [x for own in inputs for x in (own.table, own.base) if isinstance(x, Var)]
        whole = {self._source(var) for var in (*tables, *self._returned)}
        whole.update(x for eqn in eqns if _makes_table(eqn) for x in eqn.outvars)
        scratch = max(sum(call.compiled.scratch) for call in calls)
        if scratch + sum(map(bytes_of, (computed | made) - whole)) > self._limits.most_bytes:
            raise UnsupportedError("it would take more memory than chunks")
        forced = {var for var in computed if not self._lifetimes.is_stored(var)}
        before = self._lifetimes.memory({x for eqn in eqns for x in eqn.outvars} - whole).peak
        after = scratch + sum(map(bytes_of, forced | (made - whole)))
        if after > before and not self._limits.may_add_memory:
            raise UnsupportedError("it would take more memory than XLA, and chunk_bytes was given")
        time = sum(call.compiled.time for call in calls) + cost.CALL_TIME * (len(calls) + 1)
        time += STORING_TIME * sum(map(bytes_of, (forced | made) - self._in_place(eqns)))
        if self._limits.must_gain and cost.LEAST_GAIN * time > self._time_without(eqns):
            raise UnsupportedError(BY_ESTIMATE + "XLA and the kernels are about as fast")

    def _only_streams(self, eqn: JaxprEqn, region: Region) -> bool:
        """Whether it is a scatter of stored updates, whose speed is that of the memory."""
        site = scatter_of(eqn)
        if site is None or site.job.dtype.itemsize < 4 or has(eqn, Trait.SELECTS):
            return False
        updates = set(map(self._source, variables([site.inputs["dense"]])))
        return all(updates.isdisjoint(x.outvars) for x in region.eqns)

    def _in_place(self, eqns: Sequence[JaxprEqn]) -> set[Var]:
        """The tables that take over the memory of a base from outside the region."""
        made = {var for eqn in eqns for var in eqn.outvars}
        sites = filter(None, map(any_site, eqns))
        return {x.eqn.outvars[0] for x in sites if {*variables([x.inputs.base])} - made}

    def _time_without(self, eqns: Sequence[JaxprEqn]) -> float:
        bases = {id(site.inputs.base) for site in map(any_site, eqns) if site}  # reused in place
        made = {var for eqn in eqns for var in eqn.outvars if id(var) not in bases}
        made -= self._in_place(eqns)
        time, shares = STORING_TIME * self._lifetimes.memory(made).total, dict[Var, float]()
        for eqn in reversed(eqns):
            share = max(map(functools.partial(self._share_computed, shares), eqn.outvars))
            shares.update(dict.fromkeys(eqn.outvars, share))
            own = cost.least_time_of(eqn) + cost.lost_time_of(eqn)
            if gather_of(eqn) and not self._lifetimes.is_stored(eqn.outvars[0]):
                own += cost.FUSED_GATHER_TIME * bytes_of(eqn.outvars[0])
            time += share * own
        return time

    def _share_computed(self, shares: Mapping[Var, float], var: Var) -> float:
        """XLA computes only the part of a fused value that is read."""
        total = float(self._lifetimes.is_stored(var))
        for reader in self._graph.readers(var):
            parts = [x for x in reader.outvars if self._graph.readers(x)] if reader else []
            share = max((shares.get(x, 1) for x in parts), default=1)
            if reader and has(reader, Trait.SLICES):
                share *= sum(map(bytes_of, parts)) / bytes_of(var)
            total += share
        return min(total, 1)

    def _source(self, var: Var) -> Var:
        """The value whose buffer `var` is a view of."""
        while (eqn := self._graph.maker(var)) and is_view(eqn) and variables(eqn.invars):
            (var,) = variables(eqn.invars)
        return var


def _makes_table(eqn: JaxprEqn) -> bool:
    site = any_site(eqn)
    return not site.job.only_copies if site else cost.steps_of(eqn) is not None


def _totals(region: Region) -> set[Var]:
    return {x for eqn in region.eqns if accumulates(eqn) or cost.steps_of(eqn) for x in eqn.outvars}
