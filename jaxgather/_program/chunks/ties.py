"""Finds comparisons that rely on a value having the same bits wherever it is read.

The derivative of a maximum asks which terms equal it. A term that is computed again may round
differently, as when XLA fuses a multiplication with an addition, and then none would be equal.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxgather._core.reducers import SUM
from jaxgather._program.graph import Graph
from jaxgather._program.sites import Atom, site_of, type_of

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Each element of their result is an element of an operand, perhaps with its sign or type changed.
_PICKING = {
    *("max", "min", "clamp", "reduce_max", "reduce_min", "scatter-max", "scatter-min", "cummax"),
    *("cummin", "sort", "top_k", "select_n", "gather", "slice", "dynamic_slice", "concatenate"),
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "stop_gradient", "pvary"),
    *("convert_element_type", "reduce_precision", "neg", "abs", "name", "optimization_barrier"),
}
_FURTHEST = 64  # values


class Tie(NamedTuple):
    comparison: JaxprEqn
    sources: list[Var]  # both sides are picked from these
    between: list[Var]  # all that lie on the way from those to the comparison


def ties_in(graph: Graph, eqns: Iterable[JaxprEqn]) -> Iterator[Tie]:
    for eqn in eqns:
        if eqn.primitive.name in _COMPARISONS and _holds_floats(eqn.invars[0]):
            first, second = (_picked_from(graph, atom) for atom in eqn.invars)
            common = {var: None for var in first if var in second}
            later = [var for var in (*first, *second) if var not in common]
            between = [x for x in later if not common.keys().isdisjoint(_picked_from(graph, x))]
            nearest = (x for var in between for x in _operands(graph, var))
            if between:
                sources = dict.fromkeys(x for x in nearest if x in common)
                yield Tie(eqn, list(sources), between)


def _holds_floats(atom: Atom) -> bool:
    return jnp.issubdtype(type_of(atom).dtype, jnp.floating)


def _operands(graph: Graph, var: Var) -> list[Var]:
    eqn = graph.maker(var)
    site = site_of(eqn)
    picks = site is not None and (site.job.only_copies or site.job.access.reducer != SUM)
    if eqn is None or not (picks or eqn.primitive.name in _PICKING):
        return []
    arrays = (x for x in eqn.invars if isinstance(x, Var) and _holds_floats(x))
    return [x for x in arrays if graph.constant(x) is None]


def _picked_from(graph: Graph, atom: Atom) -> list[Var]:
    """With `atom` itself."""
    found = [atom] if isinstance(atom, Var) else []
    for var in found:
        if len(found) < _FURTHEST:
            found += [x for x in dict.fromkeys(_operands(graph, var)) if x not in found]
    return found
