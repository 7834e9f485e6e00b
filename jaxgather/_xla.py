"""The XLA path: a job as `lax` operations, with the meaning that the native kernels give it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather import _compat
from jaxgather._access import Access, Arrays, Axis, Job, layout, sum_dtype

_INT32_ROOM = 2**30  # for a coordinate plus an axis size or a window position


class Places(NamedTuple):
    """Where each slot lands. The arrays have the gathered array's rank and broadcast to it."""

    coordinates: dict[int, jax.Array]  # by operand axis; any value where `inside` is false
    inside: jax.Array | None


def needs_int64(access: Access) -> bool:
    spans = (n + m for n, m in zip(access.operand_shape, access.slice_sizes, strict=True))
    return any(isinstance(n, int) and n > _INT32_ROOM for n in spans)


def _spread(access: Access, array: jax.Array) -> jax.Array:
    """An array of the batch's rank, given the gathered array's."""
    return lax.expand_dims(array, access.dimension_numbers.offset_dims)


def _iota(dtype: Any, axes: Sequence[Axis], position: int) -> jax.Array:
    shape = [axis.extent if d == position else 1 for d, axis in enumerate(axes)]
    return lax.broadcasted_iota(dtype, shape, position)


def _start(access: Access, index: jax.Array, size: jax.Array) -> jax.Array:
    """An index of any type as a start in the type of `size`: `Axis::start` in resolve.h."""
    far = _INT32_ROOM if size.dtype == np.int32 else 2**62
    if index.dtype.itemsize < size.dtype.itemsize:
        index = index.astype(size.dtype)
    if access.mode == "wrap":
        return (index % size.astype(index.dtype)).astype(size.dtype)
    if index.dtype != size.dtype or access.padded:
        low = -far if jnp.issubdtype(index.dtype, jnp.signedinteger) else 0
        index = lax.clamp(index.dtype.type(low), index, index.dtype.type(far)).astype(size.dtype)
    return lax.select(index < 0, index + size, index) if access.wrap_negative_indices else index


def _both(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    return b if a is None else a if b is None else a & b


def places_of(job: Job, indices: Sequence[jax.Array], clamp: bool = True) -> Places:
    """Without `clamp`, clipping is left to the caller."""
    access, axes, bounds = job.access, job.access.axes, job.access.bounds(job.output)
    dtype = np.int64 if needs_int64(access) else np.int32
    columns = [lax.index_in_dim(a, c, -1, False) for a in indices for c in range(a.shape[-1])]
    coordinates, inside = {}, None
    for a, column in zip(access.dimension_numbers.start_index_map, columns, strict=True):
        size = jnp.asarray(access.operand_shape[a], dtype)
        last = jnp.asarray(access.last_start(a), dtype)
        place = _start(access, _spread(access, column), size)
        for position, axis in enumerate(axes):
            if access.padded and axis.operand == a:
                place = place + _iota(dtype, axes, position)
                place = place % size if bounds == "wrap" else place
        if bounds == "clip" and clamp:
            place = lax.clamp(dtype(0), place, last)
        elif bounds == "drop":
            inside = _both(inside, (place >= 0) & (place <= last))
        coordinates[a] = place
    return Places(coordinates, inside)


class _LaxForm(NamedTuple):
    """An ordinary gather, whose result has our axis `order[d]` as its axis `d`."""

    numbers: lax.GatherDimensionNumbers
    slice_sizes: tuple[Any, ...]
    indices: jax.Array
    order: list[int]


def _lax_form(access: Access, coordinates: dict[int, jax.Array]) -> _LaxForm:
    axes, coordinates = access.axes, dict(coordinates)
    dtype = next((c.dtype for c in coordinates.values()), np.dtype(np.int32))
    windows, pairs = [], {}
    for d, axis in enumerate(axes):
        if axis.operand is None or (access.padded and axis.operand in coordinates):
            continue
        if all(c.shape[d] == 1 for c in coordinates.values()):
            windows.append(d)  # also a batching axis that all indices are broadcast along
        elif axis.extent == access.operand_shape[axis.operand]:
            pairs[d] = axis.operand
        else:
            coordinates[axis.operand] = _iota(dtype, axes, d)  # cropped, which `lax` cannot pair

    by_operand = iter(sorted(windows, key=lambda d: axes[d].operand or 0))
    order = [next(by_operand) if d in windows else d for d in range(len(axes))]
    batch = [d for d in order if d not in windows]
    table = [
        Axis(axes[d].extent, axes[d].operand, None)
        if d in windows
        else Axis(axes[d].extent, pairs.get(d), batch.index(d))
        for d in order
    ]
    fields = layout(table, list(coordinates), access.operand_shape)
    shape = fields["batch_shape"]
    columns = [
        lax.broadcast_in_dim(lax.squeeze(c, windows), (*shape, 1), range(len(shape)))
        for c in coordinates.values()
    ]
    indices = lax.concatenate(columns, len(shape)) if columns else jnp.zeros((*shape, 0), dtype)
    return _LaxForm(fields["dimension_numbers"], fields["slice_sizes"], indices, order)


def _select(keep: jax.Array | None, values: jax.Array, otherwise: Any) -> jax.Array:
    if keep is None:
        return values
    keep, otherwise = (jnp.broadcast_to(x, values.shape) for x in (keep, otherwise))
    return lax.select(keep, values, otherwise)


def with_fills(job: Job, values: jax.Array, inside: jax.Array | None, mask: Any) -> jax.Array:
    outside, masked = job.access.fill.values(job.dtype)
    values = _select(inside, values, outside)
    return values if mask is None else _select(_spread(job.access, mask), values, masked)


def _hints(access: Access, arrays: Arrays[Any]) -> dict[str, bool]:
    hold = arrays.mask is None and not access.padded
    return {
        "unique_indices": hold and access.unique_indices,
        "indices_are_sorted": hold and access.indices_are_sorted,
    }


def _read(access: Access, arrays: Arrays[Any], places: Places) -> jax.Array:
    form, operand = _lax_form(access, places.coordinates), jnp.asarray(arrays.operand)
    indices = form.indices
    if _compat.MERGES_SLICES_WRONGLY and not _has_several_slots(indices):
        # XLA turns this gather into a dynamic slice. Keep it apart from one that made the operand,
        # and leave it nothing to clamp, in case it merges with one that reads the result.
        operand = lax.optimization_barrier(operand)
        lasts = [
            access.operand_shape[a] - form.slice_sizes[a] for a in form.numbers.start_index_map
        ]
        indices = jnp.clip(indices, 0, jnp.asarray(lasts, indices.dtype))
    rows = lax.gather(
        operand, indices, form.numbers, form.slice_sizes, mode="clip", **_hints(access, arrays)
    )
    return lax.transpose(rows, np.argsort(form.order).tolist())


def _has_several_slots(indices: jax.Array) -> bool:
    return any(isinstance(size, int) and size > 1 for size in indices.shape[:-1])


def _add(job: Job, arrays: Arrays[Any], places: Places, updates: jax.Array, keep: Any) -> jax.Array:
    access, coordinates = job.access, dict(places.coordinates)
    if not coordinates:
        # XLA miscompiles a scatter with an empty index vector, so index a new axis of size 1.
        axes = [a if a.operand is None else a._replace(operand=a.operand + 1) for a in access.axes]
        access = access.replace(**layout(axes, [0], (1, *job.shape)))
        coordinates = {0: jnp.zeros([1] * len(axes), np.int32)}
    hints = _hints(access, arrays)
    has_windows = not access.padded and any(access.slice_sizes[a] != 1 for a in coordinates)
    if keep is not None and (arrays.mask is not None or has_windows):
        # XLA drops a window that overhangs, but StableHLO drops only the elements outside. A window
        # that starts where its axis ends is dropped whole by both.
        first, start = next(iter(coordinates.items()))
        end = jnp.asarray(access.operand_shape[first], start.dtype)
        coordinates[first], hints = jnp.where(keep, start, end), {}
    form = _lax_form(access, coordinates)
    base = jnp.zeros(job.shape, updates.dtype) if arrays.base is None else arrays.base
    total = lax.scatter_add(
        base.astype(updates.dtype).reshape(access.operand_shape),
        form.indices,
        lax.transpose(updates, form.order),
        lax.ScatterDimensionNumbers(*form.numbers),
        mode="drop",
        **hints,
    )
    return total.astype(job.dtype).reshape(job.shape)


def _run_empty(job: Job, arrays: Arrays[Any]) -> jax.Array:
    if arrays.base is not None:
        return arrays.base
    zeros = jnp.zeros(job.shape, job.dtype)
    return with_fills(job, zeros, jnp.array(False), arrays.mask) if job.only_copies else zeros


def run(job: Job, arrays: Arrays[Any]) -> jax.Array:
    access = job.access
    if access.is_empty:
        return _run_empty(job, arrays)
    places = places_of(job, arrays.indices, clamp=job.output == "operand")  # `_read` clips
    if job.only_copies:
        return with_fills(job, _read(access, arrays, places), places.inside, arrays.mask)

    wide = sum_dtype(job.dtype_of("dense", arrays))
    if job.output == "operand" and not (access.may_collide or access.summed):
        wide = job.dtype  # one term for each element is rounded once as it is
    summed_axis = len(access.batch_shape) - 1
    factors = []
    if arrays.operand is not None:
        factors.append(_read(access, arrays, places))
    if arrays.dense is not None:
        dense = lax.expand_dims(arrays.dense, [summed_axis] if access.summed else [])
        factors.append(jnp.broadcast_to(dense, [axis.extent for axis in access.axes]))
    if arrays.weights is not None:
        factors.append(_spread(access, arrays.weights))
    terms = functools.reduce(lax.mul, [factor.astype(wide) for factor in factors])
    keep = _both(places.inside, None if arrays.mask is None else _spread(access, arrays.mask))
    if job.output == "operand":
        return _add(job, arrays, places, terms, keep)

    terms = _select(keep, terms, np.zeros((), wide))
    if job.output == "dense":
        return lax.reduce_sum(terms, [summed_axis]).astype(job.dtype)
    return lax.reduce_sum(jnp.real(terms), access.dimension_numbers.offset_dims).astype(job.dtype)
