"""Runs one loop of a schedule.

All chunks have one length, so the body is compiled once. The last chunk therefore overlaps the one
before, and sums mask out the overlap. Nothing is padded, since a made-up slot could give a NaN.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.extend.random import threefry2x32_p
from jax.extend.source_info_util import SourceInfo

from jaxgather._compat import ops
from jaxgather._compiler.chunks import sums
from jaxgather._compiler.chunks.sizing import SizedLoop
from jaxgather._compiler.chunks.stages import base_of
from jaxgather._compiler.regions.axes import Link
from jaxgather._compiler.regions.evaluate import bind_resized
from jaxgather._compiler.regions.find import linked_axes
from jaxgather._core import primitives
from jaxgather._core.access import Shape
from jaxgather._tracing.binding import in_context_of, run_equations, value_of
from jaxgather._tracing.sites import Atom, type_of


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`length` consecutive entries from `start`, out of a region's `count`."""

    count: int
    length: int
    start: jax.Array
    overlap: jax.Array | None  # how many of its first entries were in the chunk before
    _offsets: dict[int, jax.Array] = dataclasses.field(default_factory=dict)

    def resized(self, size: Any) -> Any:
        """The size in this chunk of an axis that has `size` in the whole region."""
        return size // self.count * self.length

    def offset(self, size: int) -> jax.Array:
        if size not in self._offsets:
            self._offsets[size] = self.start * (size // self.count)
        return self._offsets[size]

    def shape_of(self, atom: Atom, axis: int | None) -> Shape:
        return tuple(self.resized(n) if d == axis else n for d, n in enumerate(type_of(atom).shape))

    def is_new(self, size: int) -> jax.Array | None:
        """True where no earlier chunk has been, along an axis of `size`. None means all true."""
        if self.overlap is None:
            return None
        return lax.iota(self.start.dtype, size) >= self.overlap * (size // self.length)


def run_loop(
    sized: SizedLoop, sources: Sequence[SourceInfo], whole: Mapping[Var, Any]
) -> list[jax.Array]:
    """Runs a loop on the full arrays in `whole`. Its equations are attributed to `sources`."""
    region, loop, length = sized.region, sized.loop, sized.length
    count, steps = region.count, sized.steps
    body = [eqn.replace(source_info=x) for eqn, x in zip(loop.eqns, sources, strict=True)]
    if steps == 1:
        made = run_equations(body, dict(whole))
        return [made[var] for var in loop.results]
    reductions = {eqn.outvars[0]: eqn for eqn in loop.eqns if region.reduces(eqn)}
    # For each reduction, the result that owns its accumulator. A scatter whose base is another
    # reduction's result continues that one's accumulator.
    owners: dict[Var, Var] = {}
    for var, eqn in reductions.items():
        base = base_of(eqn)
        owners[var] = owners.get(base, var) if isinstance(base, Var) else var
    numbers = {var: n for n, var in enumerate(loop.results)}
    # XLA might compute a result again for its readers, and round it differently; see `ties.py`.
    stored_and_read = {x for eqn in body for x in eqn.invars if isinstance(x, Var) and x in numbers}
    linked = (pair for eqn in loop.eqns for pair in linked_axes(eqn, region.link(eqn)))
    largest = max(type_of(var).shape[axis] for var, axis in linked)
    counter = np.dtype(np.int32 if largest + length < 2**31 else np.int64)

    def step(number: jax.Array, state: dict[int, jax.Array]) -> dict[int, jax.Array]:
        new, state = number.astype(counter) * length, dict(state)
        start = lax.min(new, counter.type(count - length))
        chunk = Chunk(count, length, start, new - start if count % length else None)
        parts: dict[Var, jax.Array] = {}

        def operand(atom: Atom, axis: int | None) -> Any:
            if not isinstance(atom, Var):
                return atom.val if axis is None else _slice(chunk, jnp.asarray(atom.val), axis)
            if axis is None:
                return None if atom in owners else whole[atom]
            if atom not in parts:
                parts[atom] = _slice(chunk, whole[atom], axis)
            return parts[atom]

        for eqn, link in zip(body, map(region.link, loop.eqns), strict=True):
            operands = list(map(operand, eqn.invars, link.operands))
            if link.reducer is None:
                made = _bind_on_chunk(chunk, eqn, link, operands)
                if not stored_and_read.isdisjoint(eqn.outvars):
                    made = lax.optimization_barrier(made)
                parts.update(zip(eqn.outvars, made, strict=True))
            else:
                n = numbers[owners[eqn.outvars[0]]]
                with in_context_of(eqn):
                    state[n] = sums.added(
                        state[n], eqn, link, operands, chunk.resized, chunk.is_new
                    )
        for n, var in enumerate(loop.results):
            if var not in reductions:
                axis = region.axes[var]
                at = chunk.offset(type_of(var).shape[axis])
                state[n] = lax.dynamic_update_slice_in_dim(
                    state[n], _as_bits(parts[var]), at, axis, allow_negative_indices=False
                )
        return state

    def initial(var: Var) -> jax.Array:
        aval, eqn = type_of(var), reductions.get(var)
        if eqn is None:
            return _as_bits(_delayed(late_false, jnp.zeros(aval.shape, aval.dtype)))
        if (base := base_of(eqn)) is None:
            return _delayed(late_false, sums.start(eqn, region.link(eqn), None))
        return sums.start(eqn, region.link(eqn), jnp.asarray(value_of(whole, base)))

    late_false = None if sized.awaited is None else _false_after(whole[sized.awaited])
    state = {
        n: _varying_like(var, initial(var))
        for n, var in enumerate(loop.results)
        if owners.get(var, var) is var
    }
    state = lax.fori_loop(0, steps, step, state)
    return [
        state[numbers[owners[var]]].astype(type_of(var).dtype)
        if var in reductions
        else _from_bits(state[n], type_of(var).dtype)
        for n, var in enumerate(loop.results)
    ]


def _false_after(array: jax.Array) -> jax.Array:
    """False, in a way that XLA cannot know before it has made `array`."""
    first = lax.slice(array, [0] * array.ndim, [1] * array.ndim).reshape(())
    return lax.population_count(jnp.real(first).astype(np.uint8)) > 8  # a byte has 8 bits


def _delayed(late_false: jax.Array | None, start: jax.Array) -> jax.Array:
    """The same array, which XLA cannot make before it knows `late_false`.

    XLA:CPU runs everything as early as it can. It would otherwise clear the results of all the
    loops at the start of the program, and hold them all at once.
    """
    if late_false is None or not isinstance(start.dtype, np.dtype):
        return start
    return jnp.where(late_false, jnp.ones_like(start), start)


def _varying_like(var: Var, array: jax.Array) -> jax.Array:
    """Casts `array` to vary along the same mesh axes as `var`, as `shard_map`'s types require."""
    return primitives.varying_along(type_of(var).manual_axis_type.varying, array)


def _as_bits(array: jax.Array) -> jax.Array:
    """Views narrow floats as integers.

    To write a part of an array of them, XLA:CPU would convert the whole array at every step.
    """
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and jnp.finfo(array.dtype).bits in (8, 16)
    return array.view(f"uint{8 * array.dtype.itemsize}") if is_narrow else array


def _from_bits(array: jax.Array, dtype: np.dtype) -> jax.Array:
    return array if array.dtype == dtype else array.view(dtype)


def _slice(chunk: Chunk, array: jax.Array, axis: int) -> jax.Array:
    size, bits = array.shape[axis], _as_bits(jnp.asarray(array))
    part = lax.dynamic_slice_in_dim(
        bits, chunk.offset(size), chunk.resized(size), axis, allow_negative_indices=False
    )
    return _from_bits(part, array.dtype)


def _bind_on_chunk(
    chunk: Chunk, eqn: JaxprEqn, link: Link, operands: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    op, (axis, *_), aval = eqn.primitive, link.results, type_of(eqn.outvars[0])
    assert axis is not None
    if op not in (ops.iota, ops.random_bits) or (
        op is ops.iota and eqn.params["dimension"] != axis
    ):
        return bind_resized(eqn, operands, {link: chunk.resized})
    shape = chunk.shape_of(eqn.outvars[0], axis)

    def positions(d: int) -> jax.Array:
        own = lax.broadcasted_iota(chunk.start.dtype, shape, d)
        return own + chunk.offset(aval.shape[d]) if d == axis else own

    with in_context_of(eqn):
        if op is ops.iota:
            return [positions(axis).astype(aval.dtype)]
        flat = jnp.zeros(shape, np.uint32)
        for d in range(operands[0].ndim, aval.ndim):
            flat = flat * np.uint32(aval.shape[d]) + positions(d).astype(np.uint32)
        return [_varying_like(eqn.outvars[0], _random_bits(operands[0], flat, aval.dtype))]


def _random_bits(keys: jax.Array, positions: jax.Array, dtype: np.dtype) -> jax.Array:
    """What JAX's default generator gives at these positions of its result."""
    data, rest = jax.random.key_data(keys), range(keys.ndim, positions.ndim)
    halves = (
        jnp.broadcast_to(lax.expand_dims(data[..., n], rest), positions.shape) for n in (0, 1)
    )
    high, low = threefry2x32_p.bind(
        *primitives.varying_alike([*halves, jnp.zeros_like(positions), positions])
    )
    if dtype.itemsize < 8:
        return (high ^ low).astype(dtype)
    return high.astype(dtype) << 32 | low.astype(dtype)
