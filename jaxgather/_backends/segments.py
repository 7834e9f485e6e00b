"""Which segment each slot of a ragged job is in, as `lax` operations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._backends.places import INT32_ROOM, start_of
from jaxgather._core.access import Access, Axis, geometry_of
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job


def check_count(name: str, count: int) -> int:
    if isinstance(count, int) and count > INT32_ROOM:
        raise ValueError(f"{name} is {count}, and the limit is 2**30; split the work into parts")
    return count


def as_int32(values: jax.Array) -> jax.Array:
    """Casts ids or offsets of any type to int32. One that is out of range stays out of range."""
    if np.can_cast(values.dtype, np.int32):
        return values.astype(np.int32)
    low = -1 if jnp.issubdtype(values.dtype, jnp.signedinteger) else 0
    return jnp.clip(values, low, INT32_ROOM + 1).astype(np.int32)


def ids_of(job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    """Each slot's segment id, with the batch's rank. A dropped slot has an id out of range."""
    access, segments = job.access, job.access.segments
    assert segments is not None
    if inputs.offsets is not None:
        return ids_from_offsets(inputs.offsets, access.bag_size, access.bag_axes.start)
    if clips_ids(job):
        return jnp.clip(inputs["segment_ids"], 0, segments.count - 1)
    return inputs["segment_ids"]


def clips_ids(job: Job) -> bool:
    """Whether ids out of range are clipped. As in `lax`, "promise_in_bounds" clips only reads."""
    assert job.access.segments is not None
    mode = job.access.segments.mode
    return mode == "clip" or (mode == "promise_in_bounds" and job.output != "dense")


def ids_from_indices(access: Access, indices: jax.Array) -> jax.Array:
    """The indices of a lookup along one axis, as segment ids of the same mode."""
    (axis,) = access.indexed
    return start_of(access, indices, jnp.asarray(access.table_shape[axis], np.int32))


def ids_from_offsets(offsets: jax.Array, slots: int, axis: int) -> jax.Array:
    """For each slot, the last segment that starts at or before it. So the ids are sorted."""

    def marks(bounds: jax.Array) -> jax.Array:
        # Element 0 is unused, since XLA may scatter a shard's padding there; see `may_be_padded`.
        starts = jnp.clip(bounds, 0, slots) + 1
        # Drop the empty segments, or on a GPU the updates for a run of them wait for each other.
        starts = jnp.where(starts == jnp.append(starts[1:], 0), slots + 1, starts)
        numbers = lax.iota(np.int32, bounds.size) + 1
        return jnp.zeros(slots + 1, np.int32).at[starts].max(numbers, mode="drop")[1:]

    return lax.cummax(jnp.apply_along_axis(marks, axis, offsets), axis) - 1


def dense_side(access: Access) -> Access:
    """The plain access that reads a slot's row from the dense array, with its id as the index."""
    bag, kept = access.bag_axes, access.dense_axes
    axes = [
        Axis(axis.extent, None if d in bag else kept.index(axis), axis.batch)
        for d, axis in enumerate(access.axes)
    ]
    geometry = geometry_of(axes, [bag.start], access.shape_of("dense"))
    return Access(*geometry, mode="fill")


def counting(
    access: Access, inputs: Inputs[jax.Array], counted: jax.Array | None
) -> tuple[Job, Inputs[jax.Array]]:
    """The job that gives, for each segment, how many of its slots are `counted`.

    Each slot looks up the only element of a table of ones. The result has no heads and no row.
    """
    assert access.segments is not None
    int32, rank = np.dtype(np.int32), access.bag_axes.stop
    of_ones = Access(
        *geometry_of(
            [Axis(n, None, b) for b, n in enumerate(access.batch_shape[:rank])], [0], (1,)
        ),
        mode="clip",
        summed=True,
        segments=dataclasses.replace(access.segments, head_rank=0),
        implementation=access.implementation,
    )
    selectors = Inputs(mask=counted, segment_ids=inputs.segment_ids, offsets=inputs.offsets)
    selectors = selectors.map(lambda array: lax.squeeze(array, range(rank, array.ndim)))
    index = jnp.zeros([1] * (rank + 1), int32)
    return Job("dense", int32, of_ones), selectors.replace(
        table=jnp.ones(1, int32), indices=(index,)
    )
