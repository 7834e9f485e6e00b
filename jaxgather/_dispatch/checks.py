"""What `checkify` reports of our primitives: what it reports of their namesakes in JAX.

Each check is an operation of JAX whose result nothing reads, so the messages are JAX's own.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather import _compat
from jaxgather._backends import places, segments
from jaxgather._core import primitives, specs
from jaxgather._core.access import Output, Shape
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job


def register() -> None:
    for output, primitive in primitives.PRIMITIVES.items():
        _compat.set_checkify_rule(primitive, functools.partial(_check, output))


def _check(output: Output, result: jax.Array, *args: jax.Array, **params: object) -> None:
    job, inputs = primitives.unpack(output, args, params)
    if job.notes.is_unchecked or job.access.is_empty:
        return
    inputs = inputs.replace(table=None, base=None, dense=None)
    if not job.access.padded:  # there every index has a meaning
        _check_indices(job, inputs.map(specs.replicated))
    if not job.only_copies and jnp.issubdtype(job.dtype, jnp.inexact):
        _check_for_nan(job, inputs, result)


def _check_indices(job: Job, inputs: Inputs[jax.Array]) -> None:
    access, counts = job.access, inputs.mask
    if inputs.offsets is not None and access.segments is not None:
        ids = segments.ids_of(job, inputs)
        counts = places.both(counts, (ids >= 0) & (ids < access.segments.count))
    dtype = np.int64 if places.needs_int64(access) else np.int32
    starts = {
        a: places.start_of(access, column, jnp.asarray(access.table_shape[a], dtype))
        for a, column in zip(access.indexed, places.columns_of(inputs.indices), strict=True)
    }
    _look_up(access.table_shape, starts, access.slice_sizes, counts)
    if inputs.segment_ids is not None:
        shape = access.shape_of("dense")
        _look_up(shape, {access.bag_axes.start: inputs.segment_ids}, [1] * len(shape), counts)


def _look_up(
    shape: Shape, starts: dict[int, jax.Array], window: Sequence[int], counts: jax.Array | None
) -> None:
    if not starts:
        return
    columns = [x if counts is None else jnp.where(counts, x, 0) for x in starts.values()]
    indices = jnp.stack(jnp.broadcast_arrays(*columns), -1)
    slice_sizes = [n if a in starts else 0 for a, n in enumerate(window)]
    offset_dims = tuple(range(indices.ndim - 1, indices.ndim - 1 + len(shape)))
    numbers = lax.GatherDimensionNumbers(offset_dims, (), tuple(starts))
    lax.gather(jnp.zeros(shape, bool), indices, numbers, slice_sizes, mode="clip")


def _check_for_nan(job: Job, inputs: Inputs[jax.Array], result: jax.Array) -> None:
    """Only a slot that counts can make a NaN, and that one reaches the result."""
    found = jnp.where(specs.replicated(jnp.isnan(result).any()), np.float32(np.nan), 0)[None]
    if inputs.weights is not None or job.output == "weights":
        lax.mul(found, found)
    elif job.access.reduction != "sum":
        return
    elif job.output == "table" or job.access.is_accurate:
        found.at[np.zeros(1, np.int32)].add(found)
    else:
        lax.reduce_sum(found, [0])
