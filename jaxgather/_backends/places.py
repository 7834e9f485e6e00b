"""Where each slot lands, and what unread slots hold, as `lax` operations.

These are the rules of `kernels/resolve.h`, for the XLA back end and for tables sharded by rows.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgather._core.access import Access, Axis
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job

INT32_ROOM = 2**30  # leaves room in int32 to add an axis size or a window position to a coordinate


class Places(NamedTuple):
    """The coordinates in the table at which each slot lands, and whether they are in bounds.

    The arrays have the gathered array's rank and broadcast to it.
    """

    coordinates: dict[int, jax.Array]  # by table axis; any value where `inside` is false
    inside: jax.Array | None  # None if no slot can be outside


def needs_int64(access: Access) -> bool:
    reaches = (n + m for n, m in zip(access.table_shape, access.slice_sizes, strict=True))
    return any(isinstance(n, int) and n > INT32_ROOM for n in reaches)


def over_windows(access: Access, array: jax.Array) -> jax.Array:
    """Gives an array of the batch's rank an axis of size 1 for each axis of the window."""
    return lax.expand_dims(array, access.dimension_numbers.offset_dims)


def steps_along(dtype: DTypeLike, axes: Sequence[Axis], position: int) -> jax.Array:
    shape = [axis.extent if d == position else 1 for d, axis in enumerate(axes)]
    return lax.broadcasted_iota(dtype, shape, position)


def both(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    """`a & b`, where None is all true."""
    return b if a is None else a if b is None else a & b


def select(keep: jax.Array | None, values: jax.Array, otherwise: ArrayLike) -> jax.Array:
    if keep is None:
        return values
    keep, otherwise = (jnp.broadcast_to(x, values.shape) for x in (keep, otherwise))
    return lax.select(keep, values, otherwise)


def start_of(access: Access, index: jax.Array, size: jax.Array) -> jax.Array:
    """Converts an index of any type to a start in the type of `size`, like `AxisBounds::start`."""
    far = INT32_ROOM if size.dtype == np.int32 else 2**62
    if index.dtype.itemsize < size.dtype.itemsize:
        index = index.astype(size.dtype)
    if access.mode == "wrap":
        return (index % size.astype(index.dtype)).astype(size.dtype)
    if index.dtype != size.dtype or access.padded:
        low = -far if jnp.issubdtype(index.dtype, jnp.signedinteger) else 0
        index = lax.clamp(index.dtype.type(low), index, index.dtype.type(far)).astype(size.dtype)
    return lax.select(index < 0, index + size, index) if access.wrap_negative_indices else index


def columns_of(indices: Sequence[jax.Array]) -> list[jax.Array]:
    """An array for each coordinate of the index vector."""
    return [lax.index_in_dim(a, c, -1, False) for a in indices for c in range(a.shape[-1])]


def places_of(job: Job, indices: Sequence[jax.Array], clamp: bool = True) -> Places:
    """The coordinates of each slot under the job's mode. Without `clamp`, the caller must clip."""
    access, axes, bounds = job.access, job.access.axes, job.access.bounds(job.output)
    dtype = np.int64 if needs_int64(access) else np.int32
    coordinates, inside = {}, None
    for a, column in zip(access.indexed, columns_of(indices), strict=True):
        size = jnp.asarray(access.table_shape[a], dtype)
        last = jnp.asarray(access.last_start(a), dtype)
        coordinate = start_of(access, over_windows(access, column), size)
        for position, axis in enumerate(axes):
            if access.padded and axis.table == a:
                coordinate = coordinate + steps_along(dtype, axes, position)
                coordinate = coordinate % size if bounds == "wrap" else coordinate
        if bounds == "clip" and clamp:
            coordinate = lax.clamp(dtype(0), coordinate, last)
        elif bounds == "drop":
            inside = both(inside, (coordinate >= 0) & (coordinate <= last))
        coordinates[a] = coordinate
    return Places(coordinates, inside)


def with_fills(
    job: Job, values: jax.Array, inside: jax.Array | None, mask: jax.Array | None
) -> jax.Array:
    outside, masked = job.access.fill.values(job.dtype)
    values = select(inside, values, outside)
    return values if mask is None else select(over_windows(job.access, mask), values, masked)


def slots_inside(job: Job, indices: Sequence[jax.Array]) -> jax.Array | None:
    """Which slots are in bounds, with the batch's rank, or None if all are.

    The job must not be padded.
    """
    inside, windows = places_of(job, indices).inside, job.access.dimension_numbers.offset_dims
    return None if inside is None else lax.squeeze(inside, windows)


def multiplies_zeros(job: Job, inputs: Inputs[jax.Array]) -> jax.Array | None:
    """The skipped slots whose product of zeros JAX would write; see `gates.py`."""
    gates = {"table": inputs.table_gate, "dense": inputs.dense_gate}
    is_written = gates.pop(job.output, None)
    is_read = functools.reduce(both, gates.values())
    return None if is_read is None else both(~is_read, is_written)


def through_gate(
    access: Access, gate: jax.Array | None, rows: jax.Array, inside: jax.Array | None = None
) -> jax.Array:
    """`rows`, with zeros where the gate is false or the slot is not `inside`."""
    keep = both(None if gate is None else over_windows(access, gate), inside)
    return select(keep, rows, np.zeros((), rows.dtype))


def with_zero_products(
    job: Job, inputs: Inputs[jax.Array], keep: jax.Array | None
) -> jax.Array | None:
    """Extends `keep`, which has the gathered array's rank, by the slots of `multiplies_zeros`."""
    more = multiplies_zeros(job, inputs)
    return keep if keep is None or more is None else keep | over_windows(job.access, more)
