"""What keeps the rows of a gather or of a scatter from being fused, as `explain` says it."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._compiler.flow import is_view
from jaxgather._compiler.graph import Graph
from jaxgather._tracing import wording
from jaxgather._tracing.sites import (
    Atom,
    described_as_site,
    is_fusable_scatter,
    is_jax_indexing,
    site_of,
    type_of,
)

_IN_A_PRODUCT = ops.named("mul neg select_n broadcast_in_dim transpose")
_SEARCH_LIMIT = 32  # equations


def with_refusals(
    eqns: list[JaxprEqn], results: Sequence[Atom], refusals: Mapping[Var, str]
) -> list[JaxprEqn]:
    """Notes in each gather why the rules refused the reduction that reads its rows."""
    graph = Graph(eqns, results) if refusals else None

    def noted(eqn: JaxprEqn) -> JaxprEqn:
        if graph is None or (site := site_of(eqn)) is None or not site.job.only_copies:
            return eqn
        reader = _reader_of_rows(graph, eqn)
        reason = next((refusals[x] for x in reader.outvars if x in refusals), "") if reader else ""
        return site._replace(job=site.job.with_notes(why_unfused=reason)).in_place_of(eqn)

    return list(map(noted, eqns))


def _reader_of_rows(graph: Graph, gather: JaxprEqn) -> JaxprEqn | None:
    def readers(eqn: JaxprEqn) -> Iterable[JaxprEqn | None]:
        return graph.readers(eqn.outvars[0])

    return _nearest(readers(gather), readers)


def obstacle(graph: Graph, eqn: JaxprEqn) -> str | None:
    """Says why a gather or a scatter still has a row for each slot. None for any other equation."""
    site = described_as_site(eqn) if is_fusable_scatter(eqn) else site_of(eqn)
    if site is None or site.job.access.summed or site.job.notes.is_fused:
        return None

    def makers(eqn: JaxprEqn) -> Iterable[JaxprEqn | None]:
        size = type_of(eqn.outvars[0]).size
        return (graph.maker(atom) for atom in eqn.invars if type_of(atom).size == size)

    if site.job.only_copies:
        found, reason = _reader_of_rows(graph, eqn), site.job.notes.why_unfused
        text = "the rows go to" if found else "the rows are a result"
    else:
        found = _nearest([graph.maker(site.inputs["dense"])], makers)
        text = "the updates come from" if found else "the updates are an argument"
        reason = gather.job.notes.why_unfused if (gather := site_of(found)) else ""
    text += f" {wording.operation(found)} at {wording.source(found.source_info)}" if found else ""
    if found and found.ctx != eqn.ctx:
        reason = "the XLA metadata or other settings differ"
    return f"{text}, where {reason}" if reason else text


def _nearest(
    first: Iterable[JaxprEqn | None], neighbours: Callable[[JaxprEqn], Iterable[JaxprEqn | None]]
) -> JaxprEqn | None:
    """Searches breadth first for an operation that is neither a view nor part of a product.

    If there is none, it returns the nearest gather or scatter.
    """
    waiting, sites = list(first), []
    for eqn in filter(None, waiting):
        if site_of(eqn) or is_jax_indexing(eqn):
            sites.append(eqn)
        elif eqn.primitive not in _IN_A_PRODUCT and not is_view(eqn):
            return eqn
        elif len(waiting) < _SEARCH_LIMIT:
            waiting += neighbours(eqn)
    return next(iter(sites), None)
