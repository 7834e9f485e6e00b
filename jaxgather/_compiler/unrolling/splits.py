"""Chooses the axes along which an equation is unrolled. A slice at one position is a *plane*."""

import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._compiler.graph import is_plain_array
from jaxgather._compiler.regions.axes import Link
from jaxgather._compiler.regions.elementwise import ELEMENTWISE
from jaxgather._compiler.regions.slots import links_with_slots
from jaxgather._compiler.unrolling.shapes import MOST_PLANES, SHORT, has_points, short_axes
from jaxgather._core.access import Shape
from jaxgather._core.reducers import REDUCERS
from jaxgather._tracing.sites import Atom, type_of

# These only move elements, so they can be unrolled even along an axis that they mix.
MOVES = ops.named("slice concatenate rev pad split stack unstack")
LOOKUPS = ops.named("gather scatter_add")  # with flat indices, as `expansions.py` makes them
_LINKED = {*ELEMENTWISE, *REDUCERS, *MOVES, ops.broadcast_in_dim, ops.transpose, ops.squeeze}
_LINKED -= ops.named("bitcast_convert_type reshard sharding_constraint")


class Split(NamedTuple):
    """The unrolled axes of each operand and each result of an equation."""

    operands: list[frozenset[int]]
    results: list[frozenset[int]]
    links: list[Link]  # one for each unrolled axis that the equation does not mix


def plane_count(atom: Atom, axes: frozenset[int]) -> int:
    return math.prod(type_of(atom).shape[d] for d in axes)


def split_of(
    eqn: JaxprEqn, known: Mapping[Var, frozenset[int]], whole_rows: Container[Var], is_flat: bool
) -> Split | None:
    """How to unroll `eqn`, or None if it is not to be unrolled.

    `known` has the unrolled axes of earlier values. A lookup is unrolled only if `is_flat` says
    that it has flat indices.
    """
    op, atoms, count = eqn.primitive, [*eqn.invars, *eqn.outvars], len(eqn.invars)
    if not (op in _LINKED or op is ops.reshape or (is_flat and op in LOOKUPS)):
        return None
    if not all(is_plain_array(atom.aval) for atom in atoms):
        return None
    shapes = [type_of(atom).shape for atom in atoms]
    rows = [isinstance(atom, Var) and atom in whole_rows for atom in atoms]
    wanted = [
        known[atom] if isinstance(atom, Var) and atom in known else _own_axes(shape, is_whole)
        for atom, shape, is_whole in zip(atoms, shapes, rows, strict=True)
    ]
    if not any(wanted):
        return None
    links: list[Link] = []
    if op is ops.reshape:
        keeps_rows = all(rows) and shapes[0][-1] == shapes[1][-1]
        outer = [shape[:-1] for shape in shapes] if keeps_rows else shapes
        axes = None if eqn.params["dimensions"] else _common_tail(outer, wanted)
    else:
        axes, links = _along_links(eqn, shapes, wanted)
    if not axes or not any(axes) or max(map(plane_count, atoms, axes)) > MOST_PLANES:
        return None
    return Split(axes[:count], axes[count:], links)


@functools.lru_cache(1024)
def _own_axes(shape: Shape, has_whole_rows: bool) -> frozenset[int]:
    axes = short_axes(shape) if has_points(shape) else frozenset()
    return axes - {len(shape) - 1} if has_whole_rows else axes


def _along_links(
    eqn: JaxprEqn, shapes: Sequence[Shape], wanted: Sequence[frozenset[int]]
) -> tuple[list[frozenset[int]] | None, list[Link]]:
    op, every = eqn.primitive, links_with_slots(eqn)
    if op in LOOKUPS:
        every = [link for link in every if link.operands[0] is None]  # the table stays whole
    links = [x for x in every if any(a in own for a, own in zip(_axes(x), wanted, strict=True))]
    axes = [
        frozenset(a for link in links if (a := _axes(link)[n]) is not None)
        for n in range(len(shapes))
    ]
    for n, shape in enumerate(shapes if op in MOVES else ()):
        mixed = set(range(len(shape))) - {_axes(link)[n] for link in every}
        if any(shape[d] > SHORT and d not in wanted[n] for d in mixed):
            return None, []
        axes[n] |= {d for d in mixed if shape[d] > 1}
    return axes, links


def _axes(link: Link) -> tuple[int | None, ...]:
    return (*link.operands, *link.results)


def _common_tail(
    shapes: Sequence[Shape], wanted: Sequence[frozenset[int]]
) -> list[frozenset[int]] | None:
    """The longest runs of trailing axes that hold the same elements before and after a reshape."""
    before, after = (
        {
            math.prod(shape[start:]): frozenset(d for d in range(start, len(shape)) if shape[d] > 1)
            for start in range(len(shape))
        }
        for shape in shapes
    )
    sizes = [n for n in before if n in after and (before[n] <= wanted[0] or after[n] <= wanted[1])]
    return [before[max(sizes)], after[max(sizes)]] if sizes else None
