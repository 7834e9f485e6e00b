"""Finds the equations that rely on a value having the same bits wherever it is read.

The derivative of a maximum asks which terms equal it, and a softmax subtracts it from them. A
recomputed term may round differently, as when XLA fuses a multiplication with an addition. Then no
term might equal the maximum, or one might exceed it.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._core.reducers import SUM
from jaxgather._program.graph import Graph
from jaxgather._program.sites import Atom, site_of, type_of

# These give an exact result, such as true, 0 or 1, where their operands are equal or opposite.
_COMPARING = ops.named("eq ne lt le gt ge sub add div rem")
# These only select: each element of the result is an element of an operand, perhaps with its sign
# or type changed.
_SELECTING = ops.named(
    "max min clamp reduce_max reduce_min scatter_max scatter_min cummax cummin pmax pmin",
    "sort top_k select_n gather slice dynamic_slice concatenate reshape squeeze transpose",
    "broadcast_in_dim copy stop_gradient pvary convert_element_type reduce_precision neg abs",
    "name optimization_barrier",
)
_SEARCH_LIMIT = 64  # how many values the search back from one operand may visit


class Tie(NamedTuple):
    """A comparison whose two operands may be copies of one element, as in `x == max(x)`."""

    sources: list[Var]  # both operands are selected from these values
    between: list[Var]  # the values on the paths from `sources` to the comparison


def ties_in(graph: Graph, eqns: Iterable[JaxprEqn]) -> Iterator[Tie]:
    @functools.cache
    def operands(var: Var) -> list[Var]:
        eqn = graph.maker(var)
        site = site_of(eqn)
        selects = site is not None and (site.job.only_copies or site.job.access.reducer != SUM)
        if eqn is None or not (selects or eqn.primitive in _SELECTING):
            return []
        return [x for x in _floats(eqn.invars) if graph.constant(x) is None]

    @functools.cache
    def selected_from(var: Var) -> dict[Var, None]:
        """`var`, and the values from which its elements may have been selected."""
        found = [var]
        for each in found:
            found += [x for x in operands(each) if x not in found and len(found) < _SEARCH_LIMIT]
        return dict.fromkeys(found)

    for eqn in eqns:
        if eqn.primitive in _COMPARING and len(sides := _floats(eqn.invars)) == 2:
            first, second = map(selected_from, sides)
            if common := first.keys() & second.keys():
                later = (var for var in first | second if var not in common)
                between = [var for var in later if not common.isdisjoint(selected_from(var))]
                nearest = dict.fromkeys(x for var in between for x in operands(var))
                yield Tie([var for var in nearest if var in common], between)


def _floats(atoms: Iterable[Atom]) -> list[Var]:
    variables = (atom for atom in atoms if isinstance(atom, Var) and hasattr(atom.aval, "dtype"))
    return [var for var in variables if jnp.issubdtype(type_of(var).dtype, jnp.inexact)]
