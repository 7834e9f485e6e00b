"""Writes equations out plane by plane. Identical computations are emitted only once."""

import functools
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxgather._backends.places import computed_once
from jaxgather._compat import ops
from jaxgather._compiler.chunks.measures import is_free
from jaxgather._compiler.graph import on_arguments, traced_at
from jaxgather._compiler.regions.evaluate import bind_resized
from jaxgather._compiler.unrolling.splits import MOVES, Split
from jaxgather._core.access import Shape
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.primitives import varying_alike, varying_along
from jaxgather._core.reducers import REDUCERS, SUM
from jaxgather._tracing.memo import once, per_kind
from jaxgather._tracing.sites import Atom, type_of

# An object array with one atom for each plane of a value. It has the value's rank, and size 1 along
# each axis that is not unrolled. A plane has that rank too, and size 1 along each axis that is.
Grid = np.ndarray

MOST_REPEATED_TERMS = 3  # XLA may recompute a sum of up to this many planes for each reader


class Planes:
    def __init__(self, joined: Container[Var]) -> None:
        """The planes of the `joined` values must be stored, so no other reader recomputes them."""
        self._joined = joined
        self.eqns: list[JaxprEqn] = []
        self._grids: dict[Var, Grid] = {}
        self._whole: set[Var] = set()  # the unrolled values whose original equation is kept too
        self._computed: set[Var] = set()  # the planes that hold results of arithmetic
        self._made: dict[Hashable, Atom] = {}

    def unroll(self, eqn: JaxprEqn, split: Split, keeps_whole: bool) -> None:
        """Emits `eqn` for each plane, and makes its results for whatever reads them whole.

        With `keeps_whole` they come from `eqn` itself, and otherwise from joining the planes.
        """
        op = eqn.primitive
        grids = list(map(functools.partial(self._grid, eqn), eqn.invars, split.operands))
        rule = (
            self._reshaped if op is ops.reshape
            else self._moved if op in MOVES
            else self._reduced if op in REDUCERS
            else self._scattered if op is ops.scatter_add
            else self._mapped
        )  # fmt: skip
        self._grids.update(zip(eqn.outvars, rule(eqn, split, grids), strict=True))
        if keeps_whole:
            self.eqns.append(eqn)
            self._whole.update(eqn.outvars)
            return
        for var in eqn.outvars:
            if var in self._joined:
                self._grids[var] = self._stored(eqn, self._grids[var])
            whole = self._grid(eqn, var, frozenset()).item()
            self.eqns.append(eqn.replace([whole], [var], lax.copy_p, {}))

    def _emit(self, at: JaxprEqn, key: Hashable, fn: Callable[..., Any], *args: Atom) -> Atom:
        """Emits `fn(*args)` unless it was emitted before. Equal keys must mean equal functions."""
        call = key, at.ctx, *map(id, args)
        if call not in self._made:
            kind = Planes, key, at.ctx, *map(type_of, args)
            program = once(kind, lambda: traced_at(at, fn, args))
            eqns, (self._made[call],) = on_arguments(program, args, at.source_info)
            self.eqns += eqns
            self._computed.update(var for x in eqns if self._computes(x) for var in x.outvars)
        return self._made[call]

    def _computes(self, eqn: JaxprEqn) -> bool:
        """Whether `eqn` does arithmetic, or only passes on constants and results of arithmetic."""
        op = eqn.primitive
        if op is ops.select_n or is_free(eqn):
            sources = eqn.invars[1:] if op is ops.select_n else eqn.invars
            return all(not isinstance(x, Var) or x in self._computed for x in sources)
        return op in (ops.add, ops.add_any, ops.sub, ops.mul, ops.div)

    def _stored(self, at: JaxprEqn, grid: Grid) -> Grid:
        """Makes XLA store each computed plane.

        The trick is a division, which flushes subnormals, so a plane that was only looked up is
        left alone.
        """

        def stored(plane: Atom) -> Atom:
            if isinstance(plane, Var) and plane in self._computed:
                plane = self._emit(at, "stored", computed_once, plane)
                self._computed.discard(plane)
            return plane

        return np.asarray(np.frompyfunc(stored, 1, 1)(grid), object)

    def _emit_each(self, at: JaxprEqn, key: Hashable, fn: Callable[..., Any], *grids: Grid) -> Grid:
        emit = np.frompyfunc(functools.partial(self._emit, at, key, fn), len(grids), 1)
        return np.asarray(emit(*grids), object)

    def _grid(self, at: JaxprEqn, atom: Atom, axes: frozenset[int]) -> Grid:
        """The planes of `atom` along exactly these `axes`, joined or sliced as needed."""
        shape = type_of(atom).shape
        grid = self._grids.get(atom) if isinstance(atom, Var) else None
        if grid is None or (atom in self._whole and not _unrolled(grid) <= axes):
            grid = np.full([1] * len(shape), atom, object)
        for d in sorted(_unrolled(grid) - axes, reverse=True):
            grid = self._stored(at, grid)
            join = functools.partial(_joined, d)
            grid = self._emit_each(at, ("join", d), join, *np.split(grid, shape[d], d))
        if more := sorted(axes - _unrolled(grid)):
            cut = np.empty([n if d in axes else 1 for d, n in enumerate(shape)], object)
            for position in np.ndindex(cut.shape):
                where = tuple((d, position[d]) for d in more)
                source = grid[tuple(0 if d in more else p for d, p in enumerate(position))]
                cut[position] = self._emit(at, where, functools.partial(_sliced, where), source)
            grid = cut
        return grid

    def _mapped(self, eqn: JaxprEqn, split: Split, grids: Sequence[Grid]) -> list[Grid]:
        (var,), (axes,) = eqn.outvars, split.results
        made = np.empty(_grid_shape(var, axes), object)
        for position in np.ndindex(made.shape):
            steps = [position[link.results[0] or 0] for link in split.links]
            made[position] = self._emit_plane(eqn, split, *_planes_at(split, grids, steps))
        return [made]

    def _scattered(self, eqn: JaxprEqn, split: Split, grids: Sequence[Grid]) -> list[Grid]:
        total = grids[0].item()
        for steps in np.ndindex(*(grids[2].shape[link.operands[2] or 0] for link in split.links)):
            total = self._emit_plane(eqn, split, total, *_planes_at(split, grids, steps)[1:])
        return [np.full(grids[0].shape, total, object)]

    def _emit_plane(self, eqn: JaxprEqn, split: Split, *planes: Atom) -> Atom:
        resizes = dict.fromkeys(split.links, lambda _: 1)
        return self._emit(
            eqn,
            (_token_of(eqn), *split.links),
            lambda *x: bind_resized(eqn, x, resizes)[0],
            *planes,
        )

    def _reduced(self, eqn: JaxprEqn, split: Split, grids: Sequence[Grid]) -> list[Grid]:
        reducer, axes, (grid,) = REDUCERS[eqn.primitive], eqn.params["axes"], grids
        dtype = type_of(eqn.outvars[0]).dtype
        wide = sum_dtype(dtype) if reducer == SUM else dtype

        def reduced(*planes: jax.Array) -> jax.Array:
            total = functools.reduce(reducer.combine, (plane.astype(wide) for plane in planes))
            total = _fusion_barrier(total)
            long = [d for d in axes if total.shape[d] > 1]
            total = lax.expand_dims(reducer.reduce(total, long), long) if long else total
            total = computed_once(total) if len(planes) > MOST_REPEATED_TERMS else total
            return lax.squeeze(total, axes).astype(dtype)

        terms = np.moveaxis(grid, axes, range(len(axes)))
        terms = terms.reshape(-1, *terms.shape[len(axes) :])
        made = np.empty(terms.shape[1:], object)
        for position in np.ndindex(made.shape):
            made[position] = self._emit(eqn, _token_of(eqn), reduced, *terms[:, *position])
        return [made]

    def _reshaped(self, eqn: JaxprEqn, split: Split, grids: Sequence[Grid]) -> list[Grid]:
        (var,), (axes,) = eqn.outvars, split.results
        return [self._as_planes_of(eqn, var, grids[0].reshape(_grid_shape(var, axes)))]

    def _moved(self, eqn: JaxprEqn, split: Split, grids: Sequence[Grid]) -> list[Grid]:
        op, params, grid = eqn.primitive, eqn.params, grids[0]
        if op in (ops.concatenate, ops.stack):
            made = [getattr(np, op.name)(grids, params.get("dimension", params.get("axis")))]
        elif op is ops.split:
            made = np.split(grid, np.cumsum(params["sizes"])[:-1], params["axis"])
        elif op is ops.unstack:
            made = [np.take(grid, n, params["axis"]) for n in range(len(eqn.outvars))]
        elif op is ops.rev:
            made = [np.flip(grid, params["dimensions"])]
        elif op is ops.slice:
            strides = params["strides"] or [1] * grid.ndim
            made = [grid[*map(slice, params["start_indices"], params["limit_indices"], strides)]]
        else:
            like = type_of(grid.flat[0])

            def padding(value: jax.Array) -> jax.Array:
                return varying_along(
                    like.manual_axis_type.varying, lax.broadcast(value, like.shape)
                )

            plane = self._emit(eqn, (_token_of(eqn), like), padding, eqn.invars[1])
            made = [np.full(_grid_shape(eqn.outvars[0], split.results[0]), plane, object)]
            sides = params["padding_config"]
            for source in np.ndindex(grid.shape):
                at = [low + n * (gap + 1) for n, (low, _, gap) in zip(source, sides, strict=True)]
                if all(0 <= n < size for n, size in zip(at, made[0].shape, strict=True)):
                    made[0][*at] = grid[source]
        return list(map(functools.partial(self._as_planes_of, eqn), eqn.outvars, made))

    def _as_planes_of(self, at: JaxprEqn, var: Var, grid: Grid) -> Grid:
        shape = tuple(n // planes for n, planes in zip(type_of(var).shape, grid.shape, strict=True))
        return self._emit_each(
            at, ("reshape", shape), lambda plane: lax.reshape(plane, shape), grid
        )


@per_kind
def _token_of(eqn: JaxprEqn) -> Hashable:
    """A token that equal equations share, such as those of each step in a Python loop."""
    return object()


def _unrolled(grid: Grid) -> frozenset[int]:
    return frozenset(d for d, n in enumerate(grid.shape) if n > 1)


def _grid_shape(var: Var, axes: frozenset[int]) -> Shape:
    return tuple(n if d in axes else 1 for d, n in enumerate(type_of(var).shape))


def _planes_at(split: Split, grids: Sequence[Grid], steps: Sequence[int]) -> list[Atom]:
    """The plane of each operand, at these steps along the links."""
    planes = []
    for n, grid in enumerate(grids):
        along = {link.operands[n]: step for link, step in zip(split.links, steps, strict=True)}
        planes.append(grid[tuple(along.get(d, 0) for d in range(grid.ndim))])
    return planes


def _joined(axis: int, *planes: jax.Array) -> jax.Array:
    """Concatenates `planes` with a `select_n`.

    XLA would compute the planes inside a `concatenate`, unvectorised.
    """
    shape = [len(planes) if d == axis else n for d, n in enumerate(planes[0].shape)]
    spread = varying_alike([jnp.broadcast_to(plane, shape) for plane in planes])
    steps = varying_alike([lax.broadcasted_iota(np.int32, shape, axis), *spread])
    return lax.select_n(*steps)


def _sliced(where: Sequence[tuple[int, int]], array: jax.Array) -> jax.Array:
    steps, shape = dict(where), jnp.shape(array)
    ends = [steps[d] + 1 if d in steps else n for d, n in enumerate(shape)]
    return lax.slice(array, [steps.get(d, 0) for d in range(len(shape))], ends)


def _fusion_barrier(terms: jax.Array) -> jax.Array:
    """An identity that keeps the computation of `terms` out of XLA:CPU's library for long sums.

    That library would take over the arithmetic before the sum, and each lookup that feeds the
    arithmetic would then be stored.
    """
    if not jnp.issubdtype(terms.dtype, jnp.floating) or terms.dtype.itemsize < 2:
        return terms  # `reduce_precision` would change the largest values of a narrower float
    kind = jnp.finfo(terms.dtype)
    return lax.reduce_precision(terms, kind.nexp, kind.nmant)
