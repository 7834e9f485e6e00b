"""Finds the short rows that gain by staying whole, such as the channels of an image.

XLA:CPU computes an index and a weight once for a whole row, but would recompute them for each
plane. So a row that only goes through elementwise operations is not unrolled.
"""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgather._compiler.graph import Graph
from jaxgather._compiler.regions.find import LinkIndex, Region
from jaxgather._compiler.regions.slots import links_with_slots
from jaxgather._compiler.unrolling.shapes import has_points
from jaxgather._compiler.unrolling.splits import MOVES
from jaxgather._tracing.sites import Atom, type_of


def with_whole_rows(
    eqns: Sequence[JaxprEqn], results: Sequence[Atom], candidates: Sequence[Var]
) -> set[Var]:
    """The values that share the last axis of a candidate, if nothing takes that axis apart."""
    if not candidates:
        return set()
    graph, seen, found = Graph(eqns, results), set[Var](), set[Var]()
    axes = LinkIndex(graph.eqns, links=links_with_slots)
    for var in candidates:
        if var not in seen:
            shape = type_of(var).shape
            region = axes.region([(var, len(shape) - 1)], fits=shape[-1].__eq__)
            seen.update(region.axes)
            found.update(region.axes if _stays_whole(graph, region) else ())
    return found


def _stays_whole(graph: Graph, region: Region) -> bool:
    def takes_apart(eqn: JaxprEqn) -> bool:
        if (link := region.link(eqn)) is None:
            return eqn.primitive in MOVES or id(eqn) in region.crossed
        return link.reducer is not None and has_points(type_of(eqn.outvars[0]).shape)

    return not any(
        axis != type_of(var).ndim - 1
        or any(map(takes_apart, filter(None, [graph.maker(var), *graph.readers(var)])))
        for var, axis in region.axes.items()
        if has_points(type_of(var).shape)
    )
