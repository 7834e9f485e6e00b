"""Peels the last few points off unrolled work, so that XLA:CPU's threads share the rest equally.

If they cannot, the last thread checks the bounds at every point and is not vectorised. The work
then takes two to four times as long.
"""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxgather._compiler.chunks import sums
from jaxgather._compiler.chunks.budget import Budget
from jaxgather._compiler.chunks.measures import bytes_of
from jaxgather._compiler.chunks.slotwise import Slotwise, regions_of
from jaxgather._compiler.chunks.stages import base_of
from jaxgather._compiler.flow import is_view
from jaxgather._compiler.graph import Graph, live
from jaxgather._compiler.regions.elementwise import ELEMENTWISE
from jaxgather._compiler.regions.evaluate import bind_resized
from jaxgather._core import primitives
from jaxgather._tracing.sites import Atom, site_of, type_of

LARGEST_TAIL_FRACTION = 1 / 32  # of the points; the tail is too short to unroll, and so is slow


def peeled(
    eqns: list[JaxprEqn], results: Sequence[Atom], unrolled: Container[Var], budget: Budget
) -> list[JaxprEqn]:
    """`eqns` with a tail peeled off the `unrolled` values, or `eqns` itself if none needs that."""
    movable, settled = _with_fused_readers(eqns, unrolled), set[int]()
    while True:
        others = {id(eqn) for eqn in eqns if id(eqn) not in movable}
        if not (region := next(regions_of(Graph(eqns, results), settled, others), None)):
            return eqns
        tail = region.count % budget.round_length
        settled.add(region.extent)
        # Joining the parts stores each kept value a second time.
        fits = sum(map(bytes_of, region.kept)) <= (0 if budget.bounds_memory else budget.most_bytes)
        if 0 < tail <= LARGEST_TAIL_FRACTION * region.count and fits and _is_outermost(region):
            eqns = live(_Parts(region, tail).program(), results)


def _with_fused_readers(eqns: Sequence[JaxprEqn], unrolled: Container[Var]) -> set[int]:
    """The `id`s of the equations that make `unrolled`, and of the elementwise work after them."""
    found, made = set[int](), set[Var]()
    for eqn in eqns:
        follows = any(isinstance(atom, Var) and atom in made for atom in eqn.invars)
        is_fused = follows and (eqn.primitive in ELEMENTWISE or is_view(eqn))
        if is_fused or any(var in unrolled for var in eqn.outvars):
            found.add(id(eqn))
            made.update(eqn.outvars)
    return found


def _is_outermost(region: Slotwise) -> bool:
    """Whether the region's axis is the one that XLA divides among its threads."""
    widest = (var for var in region.made if bytes_of(var) == region.widest)
    return any(math.prod(type_of(var).shape[: region.axes[var]]) == 1 for var in widest)


class _Parts:
    """Emits each equation of a region twice: for the bulk of the entries, and for the tail."""

    def __init__(self, region: Slotwise, tail: int) -> None:
        self._region, self._eqns = region, list[JaxprEqn]()
        self._resizes = [
            functools.partial(_resized, region.count, n) for n in (region.count - tail, tail)
        ]
        self._parts: dict[Var, Sequence[Atom]] = {}
        self._looked_up: set[Var] = set()  # the values that depend on a lookup in the region

    def program(self) -> list[JaxprEqn]:
        for eqn in self._region.graph.eqns:
            if eqn not in self._region:
                self._eqns.append(eqn)
                continue
            axes = self._region.link(eqn).operands
            pairs = [self._parts_of(eqn, *x) for x in zip(eqn.invars, axes, strict=True)]
            bulk, tail = zip(*pairs, strict=True)
            (self._reduce if self._region.reduces(eqn) else self._map)(eqn, bulk, tail)
        return self._eqns

    def _emit(self, at: JaxprEqn, fn: Callable[..., Any], args: Sequence[Atom]) -> list[Atom]:
        eqns, results = self._region.graph.trace(at, fn, args)
        self._eqns += eqns
        return results

    def _define(self, at: JaxprEqn, var: Var, fn: Callable[..., Any], args: Sequence[Atom]) -> None:
        made = self._emit(at, fn, args)
        self._eqns.append(at.replace(made, [var], lax.copy_p, {}))

    def _parts_of(self, at: JaxprEqn, atom: Atom, axis: int | None) -> Sequence[Atom]:
        if axis is None:
            return atom, atom
        if isinstance(atom, Var) and atom in self._parts:
            return self._parts[atom]
        cut = self._resizes[0](type_of(atom).shape[axis])

        def sliced(array: jax.Array) -> list[jax.Array]:
            return [lax.slice_in_dim(array, a, b, axis=axis) for a, b in ((0, cut), (cut, None))]

        parts = self._emit(at, sliced, [atom])
        if isinstance(atom, Var):
            self._parts[atom] = parts
        return parts

    def _map(self, eqn: JaxprEqn, bulk: Sequence[Atom], tail: Sequence[Atom]) -> None:
        link = self._region.link(eqn)

        def run(resize: Callable[[int], int], *operands: jax.Array) -> Sequence[jax.Array]:
            return bind_resized(eqn, operands, {link: resize})

        made = [
            self._emit(eqn, functools.partial(run, resize), operands)
            for resize, operands in zip(self._resizes, (bulk, tail), strict=True)
        ]
        self._parts.update(zip(eqn.outvars, zip(*made, strict=True), strict=True))
        if not site_of(eqn) and self._looked_up.isdisjoint(self._region.sliced(eqn)):
            # Keep the original for readers of the whole value, since joining parts would store it.
            self._eqns.append(eqn)
            return
        self._looked_up.update(eqn.outvars)
        for var in filter(self._region.kept.__contains__, eqn.outvars):
            join = functools.partial(_joined, self._region.axes[var])
            self._define(eqn, var, join, self._parts[var])

    def _reduce(self, eqn: JaxprEqn, bulk: Sequence[Atom], tail: Sequence[Atom]) -> None:
        link, aval, count = self._region.link(eqn), type_of(eqn.outvars[0]), len(bulk)

        def reduced(*arrays: jax.Array) -> jax.Array:
            base = None if base_of(eqn) is None else arrays[0]  # a base is the first operand
            total = sums.start(eqn, link, base)
            total = primitives.varying_along(aval.manual_axis_type.varying, total)
            for n, resize in enumerate(self._resizes):
                operands = arrays[n * count : (n + 1) * count]
                total = sums.added(total, eqn, link, operands, resize, lambda _: None)
            return total.astype(aval.dtype)

        self._define(eqn, eqn.outvars[0], reduced, [*bulk, *tail])


def _resized(count: int, length: int, size: int) -> int:
    return size // count * length


def _joined(axis: int, *parts: jax.Array) -> jax.Array:
    return lax.concatenate(parts, axis)
