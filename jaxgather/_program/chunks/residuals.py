"""Spares a backward pass the entries that its forward pass would save, by making them again."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._backends.cpu_costs import CpuCosts
from jaxgather._program.chunks.budget import LEAST_GAIN
from jaxgather._program.chunks.measures import bytes_of, memory_of, time_of
from jaxgather._program.chunks.schedule import NARROW_SHARE
from jaxgather._program.chunks.slotwise import Slotwise, regions_of
from jaxgather._program.chunks.ties import ties_in
from jaxgather._program.constructs import carry_count, is_plain_scan, open_jaxpr
from jaxgather._program.graph import Graph, live, renamed
from jaxgather._program.regions.flatten import flattened
from jaxgather._program.sites import Atom
from jaxgather._program.unrolling.groups import Unrolling

BOTH_PASSES = 2.5  # what a forward and a backward pass store, over what the first does alone


class Residuals(NamedTuple):
    saved: list[Var]
    repeated: list[JaxprEqn]  # from what is saved, they make all that was wanted
    bytes_stored: float  # by both passes, if nothing were repeated
    have_short_axes: bool  # which can be unrolled only if they are not saved

    @property
    def gain_time(self) -> bool:
        """On a CPU."""
        added = sum(map(time_of, flattened(self.repeated)[0]))
        return self.have_short_axes or self.bytes_stored > LEAST_GAIN * added


def residuals_for(
    eqns: Sequence[JaxprEqn], results: Sequence[Atom], wanted: Sequence[Var], least_bytes: float
) -> Residuals:
    """`eqns` are the forward pass. Calls are repeated whole, so that they keep their rules."""
    flat, names = flattened(eqns)
    graph = Graph(flat, ends := renamed(names, [*results, *wanted]))
    unrolled = Unrolling(graph.eqns, ends, are_needed=False).values_in_planes
    again = _to_repeat(graph, least_bytes, unrolled)
    needed, repeated = dict.fromkeys(wanted), []
    for eqn in reversed(eqns):
        made = renamed(names, [var for var in eqn.outvars if var in needed])
        if any(isinstance(atom, Var) and atom in again for atom in made):
            repeated.append(eqn)
            needed |= {atom: None for atom in eqn.invars if isinstance(atom, Var)}
            for var in eqn.outvars:
                needed.pop(var, None)
    stored = memory_of(graph.eqns, CpuCosts.stores_for, again.__contains__).total
    return Residuals(
        list(needed), live(repeated[::-1], wanted), BOTH_PASSES * stored, bool(unrolled)
    )


def _to_repeat(graph: Graph, least_bytes: float, more: Iterable[Var] = ()) -> set[Var]:
    """The entries of large regions, also as a `scan` stacks them, and `more`."""
    regions = [x for x in regions_of(graph) if sum(map(bytes_of, x.made)) > least_bytes]
    again = {var for region in regions for var in _worth_repeating(region)}.union(more)
    for eqn in graph.eqns:
        if is_plain_scan(eqn) and sum(map(bytes_of, eqn.outvars)) > least_bytes:
            body = open_jaxpr(eqn.params["jaxpr"])
            flat, names = flattened(body.eqns)
            results = renamed(names, body.outvars)
            inner = _to_repeat(Graph(flat, results), least_bytes / eqn.params["length"])
            stacks = list(zip(eqn.outvars, results, strict=True))[carry_count(eqn) :]
            again.update(var for var, x in stacks if isinstance(x, Var) and x in inner)
    for tie in ties_in(graph, graph.eqns):
        if not again.isdisjoint(tie.sources):
            again.update(tie.between)
    return again


def _worth_repeating(region: Slotwise) -> set[Var]:
    """All but what is reduced from the wide values, such as a score or a sum over neighbours."""
    found = set()
    for eqn in region.eqns:
        widest = max(map(bytes_of, region.sliced(eqn)), default=0)
        is_from_wide = widest > NARROW_SHARE * region.widest
        for var in region.made.intersection(eqn.outvars):
            if not is_from_wide or bytes_of(var) > NARROW_SHARE * widest:
                found.add(var)
    return found
