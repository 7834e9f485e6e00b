"""Finds the equations that rely on a value having the same bits wherever it is read.

The derivative of a maximum asks which terms equal it, and a softmax subtracts it from them. A term
that is made again may round differently, as when XLA fuses a multiplication with an addition. Then
none would equal the maximum, and one might exceed it.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxgather._core.reducers import SUM
from jaxgather._program.graph import Graph
from jaxgather._program.sites import Atom, site_of, type_of

# Their result is special where the two operands are equal, or opposite.
_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge", "sub", "add", "div", "rem")
# Each element of their result is an element of an operand, perhaps with its sign or type changed.
_PICKING = {
    *("max", "min", "clamp", "reduce_max", "reduce_min", "scatter-max", "scatter-min", "cummax"),
    *("pmax", "pmin"),
    *("cummin", "sort", "top_k", "select_n", "gather", "slice", "dynamic_slice", "concatenate"),
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "stop_gradient", "pvary"),
    *("convert_element_type", "reduce_precision", "neg", "abs", "name", "optimization_barrier"),
}
_FURTHEST = 64  # values


class Tie(NamedTuple):
    sources: list[Var]  # both operands of the equation are picked from these
    between: list[Var]  # all that lie on the way from those to the equation


def ties_in(graph: Graph, eqns: Iterable[JaxprEqn]) -> Iterator[Tie]:
    @functools.cache
    def operands(var: Var) -> list[Var]:
        eqn = graph.maker(var)
        site = site_of(eqn)
        picks = site is not None and (site.job.only_copies or site.job.access.reducer != SUM)
        if eqn is None or not (picks or eqn.primitive.name in _PICKING):
            return []
        return [x for x in _floats(eqn.invars) if graph.constant(x) is None]

    @functools.cache
    def picked_from(var: Var) -> dict[Var, None]:
        """With `var` itself."""
        found = [var]
        for each in found:
            found += [x for x in operands(each) if x not in found and len(found) < _FURTHEST]
        return dict.fromkeys(found)

    for eqn in eqns:
        if eqn.primitive.name in _COMPARING and len(sides := _floats(eqn.invars)) == 2:
            first, second = map(picked_from, sides)
            if common := first.keys() & second.keys():
                later = (var for var in first | second if var not in common)
                between = [var for var in later if not common.isdisjoint(picked_from(var))]
                nearest = dict.fromkeys(x for var in between for x in operands(var))
                yield Tie([var for var in nearest if var in common], between)


def _floats(atoms: Iterable[Atom]) -> list[Var]:
    variables = (atom for atom in atoms if isinstance(atom, Var) and hasattr(atom.aval, "dtype"))
    return [var for var in variables if jnp.issubdtype(type_of(var).dtype, jnp.inexact)]
