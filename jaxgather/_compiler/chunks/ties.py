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

from jaxgather._compiler.graph import Graph
from jaxgather._compiler.primitives import Trait, has
from jaxgather._core.reducers import SUM
from jaxgather._tracing.sites import Atom, site_of, type_of

_SEARCH_LIMIT = 64  # how many values the search back from one operand may visit


class Tie(NamedTuple):
    """A comparison whose two operands may be copies of one element, as in `x == max(x)`."""

    sources: list[Var]  # both operands are selected from these values
    between: list[Var]  # the values on the paths from `sources` to the comparison


class Ties:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._operands = functools.cache(self._find_operands)
        self._selected_from = functools.cache(self._find_selected_from)
        self._ties: dict[int, Tie | None] = {}  # by the `id` of the equation

    def among(self, eqns: Iterable[JaxprEqn]) -> Iterator[Tie]:
        for eqn in eqns:
            if has(eqn, Trait.COMPARES):
                if id(eqn) not in self._ties:
                    self._ties[id(eqn)] = self._find_tie(eqn)
                yield from filter(None, [self._ties[id(eqn)]])

    def _find_tie(self, eqn: JaxprEqn) -> Tie | None:
        if len(sides := _floats(eqn.invars)) != 2:
            return None
        first, second = map(self._selected_from, sides)
        if not (common := first.keys() & second.keys()):
            return None
        later = (var for var in first | second if var not in common)
        between = [var for var in later if not common.isdisjoint(self._selected_from(var))]
        nearest = dict.fromkeys(x for var in between for x in self._operands(var))
        return Tie([var for var in nearest if var in common], between)

    def _find_operands(self, var: Var) -> list[Var]:
        eqn = self._graph.maker(var)
        site = site_of(eqn)
        selects = site is not None and (site.job.only_copies or site.job.access.reducer != SUM)
        if eqn is None or not (selects or has(eqn, Trait.SELECTS)):
            return []
        # What is selected from a constant cannot have been rounded in two ways.
        return [x for x in _floats(eqn.invars) if self._graph.constant(x) is None]

    def _find_selected_from(self, var: Var) -> dict[Var, None]:
        """`var`, and the values from which its elements may have been selected."""
        found = [var]
        for each in found:
            if len(found) < _SEARCH_LIMIT:
                found += [x for x in self._operands(each) if x not in found]
        return dict.fromkeys(found)


def _floats(atoms: Iterable[Atom]) -> list[Var]:
    variables = (atom for atom in atoms if isinstance(atom, Var) and hasattr(atom.aval, "dtype"))
    return [var for var in variables if jnp.issubdtype(type_of(var).dtype, jnp.inexact)]
