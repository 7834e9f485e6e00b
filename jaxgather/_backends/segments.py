"""Which segment each slot of a ragged job is in, as `lax` operations."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._backends.places import INT32_ROOM, both, start_of
from jaxgather._core.access import Access, Axis, geometry_of
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job

Result = TypeVar("Result")

FEW_HEADS = 16  # with more, a pass over the weights to look for NaN would rival the sum itself


def check_count(name: str, count: int) -> int:
    if isinstance(count, int) and count > INT32_ROOM:
        raise ValueError(f"{name} is {count}, and the limit is 2**30; split the work into parts")
    return count


def as_int32(values: jax.Array) -> jax.Array:
    """Ids or offsets of any type. One that is out of range stays so."""
    if np.can_cast(values.dtype, np.int32):
        return values.astype(np.int32)
    low = -1 if jnp.issubdtype(values.dtype, jnp.signedinteger) else 0
    return jnp.clip(values, low, INT32_ROOM + 1).astype(np.int32)


def ids_of(job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    """With the batch's rank. A slot that is dropped has an id out of range."""
    access, segments = job.access, job.access.segments
    assert segments is not None
    if inputs.offsets is not None:
        return ids_from_offsets(inputs.offsets, access.bag_size, access.bag_axes.start)
    if segments.outside == "clip" and job.output != "dense":
        return jnp.clip(inputs["segment_ids"], 0, segments.count - 1)
    return inputs["segment_ids"]


def fill_of(job: Job) -> float | None:
    """What it reads from the dense array for an id out of range, if that is a constant."""
    segments = job.access.segments
    if segments is None or job.output == "dense":
        return None
    return {"zero": 0.0, "nan": np.nan}.get(segments.outside)


def run_with_fill(
    job: Job, inputs: Inputs[jax.Array], run: Callable[[Job, Inputs[jax.Array]], Result]
) -> Result:
    """By a `run` that can only drop or clip. A clipped row times the fill stands for the fill."""
    fill, segments, weights = fill_of(job), job.access.segments, inputs.weights
    if segments is None or fill is None or (fill == 0 and weights is None):
        return run(job, inputs)
    inside = (inputs["segment_ids"] >= 0) & (inputs["segment_ids"] < segments.count)
    if job.output == "weights":
        filled = ~inside if inputs.mask is None else ~inside & inputs.mask
        return cast(Result, jnp.where(filled, np.nan, cast(jax.Array, run(job, inputs))))
    if fill == 0 and weights is not None:
        if math.prod(weights.shape[job.access.bag_axes.stop :]) > FEW_HEADS:
            return run(job, inputs)
        heads = range(job.access.bag_axes.stop, weights.ndim)
        matters = inside | ~jnp.isfinite(weights).all(tuple(heads), keepdims=True)
        inputs = inputs.replace(mask=both(inputs.mask, matters))
    if fill != 0 or segments.head_rank:
        ones = jnp.where(inside, 1, fill).astype(job.term_dtype(inputs))
        weights = ones if weights is None else weights * ones
    clipping = dataclasses.replace(
        job.access, segments=dataclasses.replace(segments, outside="clip")
    )
    return run(job.with_access(clipping), inputs.replace(weights=weights))


def ids_from_indices(access: Access, indices: jax.Array) -> jax.Array:
    """The indices of a lookup with one component, as segment ids that mean the same."""
    (axis,) = access.indexed
    size = jnp.asarray(access.table_shape[axis], np.int32)
    ids = start_of(access, indices, size)
    return jnp.clip(ids, 0, size - 1) if access.mode == "clip" else ids


def ids_from_offsets(offsets: jax.Array, slots: int, axis: int) -> jax.Array:
    """Counts the offsets up to each slot, so the ids never fall, whatever the offsets do."""

    def marks(bounds: jax.Array) -> jax.Array:
        return jnp.zeros(slots, np.int32).at[jnp.maximum(bounds, 0)].add(1, mode="drop")

    return lax.cumsum(jnp.apply_along_axis(marks, axis, offsets), axis) - 1


def dense_side(access: Access) -> Access:
    """The plain access that reads a slot's row from the dense array, with its id as the index."""
    bag, kept = access.bag_axes, access.dense_axes
    axes = [
        Axis(axis.extent, None if d in bag else kept.index(axis), axis.batch)
        for d, axis in enumerate(access.axes)
    ]
    geometry = geometry_of(axes, [bag.start], access.shape_of("dense"))
    return Access(*geometry, mode="fill")
