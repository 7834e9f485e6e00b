"""Chooses which residuals a forward pass saves, and which its backward pass recomputes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._backends.cpu_costs import CpuCosts
from jaxgather._compiler.chunks.budget import LEAST_PAYBACK
from jaxgather._compiler.chunks.schedule import NARROW_FRACTION
from jaxgather._compiler.chunks.slotwise import Slotwise, regions_of
from jaxgather._compiler.chunks.ties import Ties
from jaxgather._compiler.cost import Lifetimes, bytes_of, time_of
from jaxgather._compiler.graph import Graph, live, renamed
from jaxgather._compiler.loops.generate import Regions
from jaxgather._compiler.loops.lookups import any_site, has_short_rows
from jaxgather._compiler.loops.regions import accumulates
from jaxgather._compiler.primitives import Trait, has
from jaxgather._compiler.regions.flatten import flattened
from jaxgather._tracing.constructs import carry_count, is_plain_scan, open_jaxpr
from jaxgather._tracing.memo import planning
from jaxgather._tracing.sites import Atom

BOTH_PASSES_FACTOR = 2.5  # the bytes that both passes store, as a multiple of the forward pass's


class Residuals(NamedTuple):
    saved: list[Var]
    repeated: list[JaxprEqn]  # these recompute all the wanted residuals from `saved`
    bytes_stored: float  # by both passes, if nothing were repeated
    are_in_loops: bool  # generated loops can compute some values as they go, unless they are saved

    @property
    def is_faster_to_recompute(self) -> bool:
        """Whether recomputing should be faster than saving, on a CPU."""
        added = sum(map(time_of, flattened(self.repeated)[0]))
        return self.are_in_loops or self.bytes_stored > LEAST_PAYBACK * added


@planning()
def residuals_for(
    eqns: Sequence[JaxprEqn], results: Sequence[Atom], wanted: Sequence[Var], least_bytes: float
) -> Residuals:
    """Splits the residuals `wanted` from the forward pass `eqns` into saved and recomputed ones.

    A call is recomputed as a whole, so that it keeps its custom rules.
    """
    flat, names = flattened(eqns)
    graph = Graph(flat, ends := renamed(names, [*results, *wanted]))
    in_loops = _in_loops(graph, ends)
    recomputed = _to_repeat(graph, least_bytes, in_loops)
    needed, repeated = dict.fromkeys(wanted), []
    for eqn in reversed(eqns):
        made = renamed(names, [var for var in eqn.outvars if var in needed])
        if any(isinstance(atom, Var) and atom in recomputed for atom in made):
            repeated.append(eqn)
            needed |= {atom: None for atom in eqn.invars if isinstance(atom, Var)}
            for var in eqn.outvars:
                needed.pop(var, None)
    stored = Lifetimes(graph.eqns, CpuCosts.stores_for).memory(recomputed).total
    return Residuals(
        list(needed), live(repeated[::-1], wanted), BOTH_PASSES_FACTOR * stored, bool(in_loops)
    )


def _in_loops(graph: Graph, results: Sequence[Atom]) -> set[Var]:
    """The values for each slot of lookups with short rows. A sum over a point's slots is saved."""
    regions, found = Regions(graph.eqns, results), set[Var]()
    for region in regions.all:
        eqns = regions.originals(region)
        sites = [x for x in map(any_site, eqns) if x and has_short_rows(x)]
        if sites:
            cheap = (
                x for x in eqns if not (accumulates(x) or has(x, Trait.REDUCES | Trait.UNFUSED))
            )
            found.update(
                var
                for eqn in cheap
                for var in eqn.outvars
                if not (y := any_site(eqn)) or y.job.only_copies
            )
    return found


def _to_repeat(graph: Graph, least_bytes: float, more: Iterable[Var] = ()) -> set[Var]:
    """The values to recompute: those of large regions, their stacks from a `scan`, and `more`."""
    regions = [x for x in regions_of(graph) if sum(map(bytes_of, x.made)) > least_bytes]
    recomputed = {var for region in regions for var in _worth_repeating(region)}.union(more)
    for eqn in graph.eqns:
        if is_plain_scan(eqn) and sum(map(bytes_of, eqn.outvars)) > least_bytes:
            body = open_jaxpr(eqn.params["jaxpr"])
            flat, names = flattened(body.eqns)
            results = renamed(names, body.outvars)
            inner = _to_repeat(Graph(flat, results), least_bytes / eqn.params["length"])
            stacks = list(zip(eqn.outvars, results, strict=True))[carry_count(eqn) :]
            recomputed.update(var for var, x in stacks if isinstance(x, Var) and x in inner)
    for tie in Ties(graph).among(graph.eqns):
        if not recomputed.isdisjoint(tie.sources):
            recomputed.update(tie.between)
    return recomputed


def _worth_repeating(region: Slotwise) -> set[Var]:
    """The region's values, except narrow reductions of wide ones.

    Those, such as a score or a sum over neighbours, are better saved.
    """
    found = set()
    for eqn in region.eqns:
        widest = max(map(bytes_of, region.sliced(eqn)), default=0)
        is_from_wide = widest > NARROW_FRACTION * region.widest
        for var in region.made.intersection(eqn.outvars):
            if not is_from_wide or bytes_of(var) > NARROW_FRACTION * widest:
                found.add(var)
    return found
