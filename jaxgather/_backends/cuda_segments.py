"""A job in the one form that the CUDA kernels for segments take, and the keys that order it.

The *flat* job has one bag, and plain int32 arrays with the numbers of each slot's two rows. XLA
makes these in one fused pass, which keeps modes, masks and strides out of the kernels.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._backends import segments
from jaxgather._backends.cuda_sorting import Sorting, in_order
from jaxgather._backends.places import both, places_of, select, steps_along
from jaxgather._core.access import flat_access
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.job import Job


def can_flatten(job: Job) -> bool:
    """Whether it is a sum whose rows are the last axes of its table, whole."""
    access = job.access
    if job.only_copies or not access.is_static:
        return False
    if access.summed:
        return access.segments is not None or job.output == "dense"
    return access.sums_in_blocks and not access.padded and access.has_whole_rows


def flat_job(job: Job) -> Job:
    access = job.access
    stop, rank = access.bag_axes.stop, len(access.batch_shape)
    slots, heads = math.prod(access.batch_shape[:stop]), math.prod(access.batch_shape[stop:])
    width = math.prod(axis.extent for axis in access.axes[rank:])
    table_rows, count = (
        math.prod(access.shape_of(a)) // (heads * width) for a in ("table", "dense")
    )
    flat = flat_access(slots, (table_rows, heads, width), count)
    return job.with_access(
        dataclasses.replace(flat, reducer=access.reducer, gives_positions=access.gives_positions)
    )


def flat_types(job: Job, inputs: Inputs[Typed]) -> Inputs[Typed]:
    access = flat_job(job).access
    slots = access.batch_shape[0]

    def like(array: Typed | None, shape: tuple[int, ...]) -> Typed | None:
        return None if array is None else jax.ShapeDtypeStruct(shape, array.dtype)

    return Inputs(
        table=like(inputs.table, access.table_shape),
        base=like(inputs.base, access.table_shape),
        indices=(jax.ShapeDtypeStruct((slots, 1, 1), np.int32),),
        dense=like(inputs.dense, access.shape_of("dense")),
        weights=like(inputs.weights, access.batch_shape),
        segment_ids=jax.ShapeDtypeStruct((slots, 1), np.int32),
    )


class _RowNumbers(NamedTuple):
    """The row that each slot uses, and whether its index is in bounds, with the batch's rank."""

    rows: jax.Array  # always in range, so that a dropped slot leaves sorted rows sorted
    inside: jax.Array | None


def _table_rows(job: Job, inputs: Inputs[jax.Array]) -> _RowNumbers:
    access, places = job.access, places_of(job, inputs.indices)
    run, axes = math.prod(flat_job(job).access.table_shape[1:]), access.axes
    coordinates = {a: jnp.clip(c, 0, access.last_start(a)) for a, c in places.coordinates.items()}
    for d, axis in enumerate(axes[: access.bag_axes.stop]):
        if axis.table is not None:
            coordinates[axis.table] = steps_along(np.int32, axes, d)
    rows = jnp.zeros([1] * len(axes), np.int32)
    for a, coordinate in coordinates.items():
        rows += coordinate.astype(np.int32) * (math.prod(access.table_shape[a + 1 :]) // run)
    windows = access.dimension_numbers.offset_dims
    inside = None if places.inside is None else lax.squeeze(places.inside, windows)
    return _RowNumbers(lax.squeeze(rows, windows), inside)


def _dense_rows(job: Job, inputs: Inputs[jax.Array]) -> _RowNumbers:
    access, bag = job.access, job.access.bag_axes
    outer = access.batch_shape[: bag.start]
    bags = lax.iota(np.int32, math.prod(outer)).reshape(
        *outer, *[1] * (len(access.batch_shape) - bag.start)
    )
    if access.segments is None:
        return _RowNumbers(bags, None)
    ids, count = segments.ids_of(job, inputs), access.segments.count
    return _RowNumbers(bags * count + jnp.clip(ids, 0, count - 1), (ids >= 0) & (ids < count))


def needs_sorting(job: Job, inputs: Inputs[Typed]) -> bool:
    ragged = job.access.segments
    has_ids = ragged is not None and ragged.count > 1 and inputs.offsets is None
    return job.output == "table" or (job.output == "dense" and has_ids)


def flattened(
    job: Job, inputs: Inputs[jax.Array], sorting: Sorting
) -> tuple[Inputs[jax.Array], list[tuple[str, jax.Array]]]:
    """The flat job's inputs, and the further arguments that put its slots in order."""
    access, flat = job.access, flat_job(job).access
    stop = access.bag_axes.stop
    slots = (*access.batch_shape[:stop], *[1] * (len(access.batch_shape) - stop))
    table, dense = _table_rows(job, inputs), _dense_rows(job, inputs)
    keep = both(inputs.mask, both(table.inside, dense.inside))

    def by_slot(rows: jax.Array, keep: jax.Array | None = None) -> jax.Array:
        return select(keep, jnp.broadcast_to(rows, slots), np.int32(-1)).ravel()

    def reshaped(array: jax.Array | None, shape: tuple[int, ...]) -> jax.Array | None:
        return None if array is None else array.reshape(shape)

    # A dropped slot gets row -1 in the array that is read. The row that it writes stays in range,
    # and is its sort key.
    table_rows = by_slot(table.rows, None if job.output == "table" else keep)
    ids = by_slot(dense.rows, keep if job.output == "table" else None)
    weights = inputs.weights
    if weights is not None:
        weights = jnp.broadcast_to(weights, access.batch_shape)
    arrays = Inputs(
        table=reshaped(inputs.table, flat.table_shape),
        base=reshaped(inputs.base, flat.table_shape),
        indices=(table_rows[:, None, None],),
        dense=reshaped(inputs.dense, flat.shape_of("dense")),
        weights=reshaped(weights, flat.batch_shape),
        segment_ids=ids[:, None],
    )
    if job.output == "weights":
        return arrays, []
    keys = (table_rows if job.output == "table" else ids).astype(np.uint32)
    if not needs_sorting(job, inputs):
        return arrays, [("keys", keys)]
    keys, order = in_order(keys, sorting, job.is_said_sorted)
    return arrays, [("keys", keys), ("order", order)]


def unflattened(job: Job, result: jax.Array) -> jax.Array:
    access = job.access
    if access.gives_positions and access.bag_axes.start:
        result = jnp.where(result < 0, result, lax.rem(result, np.int32(access.bag_size)))
    return result.reshape(job.shape)
