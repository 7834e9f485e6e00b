"""Makes `checkify` report the same errors for our primitives as for their JAX equivalents.

Each check is an operation of JAX whose result nothing reads, so the messages are JAX's own.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather import _compat
from jaxgather._backends import places, segments
from jaxgather._core import primitives, specs
from jaxgather._core.access import Access, Output, Shape
from jaxgather._core.inputs import GATES, Inputs
from jaxgather._core.job import Job
from jaxgather._core.notes import Checked, Notes
from jaxgather._core.reducers import SUM


def register() -> None:
    for output, primitive in primitives.PRIMITIVES.items():
        _compat.set_checkify_rule(primitive, functools.partial(_check, output))


def _check(output: Output, result: jax.Array, *args: jax.Array, **params: object) -> None:
    job, inputs = primitives.unpack(output, [specs.replicated(x) for x in args], params)
    access, checked = job.access, job.notes.checked
    if access.is_empty:
        return
    is_counted = inputs.mask
    if inputs.offsets is not None:
        is_counted = places.both(is_counted, _has_segment(job, _ids(job, inputs)))
    if Checked.INDICES in checked and not access.padded:  # a padded mode accepts every index
        _check_indices(access, inputs, None if Checked.MASKED_INDICES in checked else is_counted)
    if job.only_copies or not jnp.issubdtype(job.dtype, jnp.inexact):
        return
    if Checked.PRODUCTS in checked and (inputs.weights is not None or output == "weights"):
        _check_products(job, inputs, is_counted)
    if Checked.SUMS in checked and access.reducer == SUM:
        _check_sums(job, specs.replicated(result))


def _ids(job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    """As `segments.ids_of`, whose scatter `checkify` would report for the updates that it drops."""
    if inputs.offsets is None:
        return segments.ids_of(job, inputs)
    slots = lax.iota(np.int32, job.access.bag_size)
    search = functools.partial(jnp.searchsorted, v=slots, side="right")
    return jnp.apply_along_axis(search, job.access.bag_axes.start, inputs.offsets) - 1


def _has_segment(job: Job, ids: jax.Array) -> jax.Array:
    assert job.access.segments is not None
    return (ids >= 0) & (ids < job.access.segments.count)


def _check_indices(access: Access, inputs: Inputs[jax.Array], is_counted: jax.Array | None) -> None:
    dtype = np.int64 if places.needs_int64(access) else np.int32
    starts = {
        a: places.start_of(access, column, jnp.asarray(access.table_shape[a], dtype))
        for a, column in zip(access.indexed, places.columns_of(inputs.indices), strict=True)
    }
    _check_by_gather(access.table_shape, starts, access.slice_sizes, is_counted)
    if inputs.segment_ids is not None:
        shape = access.shape_of("dense")
        _check_by_gather(
            shape, {access.bag_axes.start: inputs.segment_ids}, [1] * len(shape), is_counted
        )


def _check_by_gather(
    shape: Shape, starts: dict[int, jax.Array], window: Sequence[int], is_counted: jax.Array | None
) -> None:
    if not starts:
        return
    columns = [x if is_counted is None else jnp.where(is_counted, x, 0) for x in starts.values()]
    indices = jnp.stack(jnp.broadcast_arrays(*columns), -1)
    slice_sizes = [n if a in starts else 0 for a, n in enumerate(window)]
    offset_dims = tuple(range(indices.ndim - 1, indices.ndim - 1 + len(shape)))
    numbers = lax.GatherDimensionNumbers(offset_dims, (), tuple(starts))
    lax.gather(jnp.zeros(shape, bool), indices, numbers, slice_sizes, mode="clip")


def _check_products(job: Job, inputs: Inputs[jax.Array], is_counted: jax.Array | None) -> None:
    """Repeats the job's multiplications, so that `checkify` sees any NaN that they make.

    With gates it multiplies every slot, as JAX does. Otherwise only the slots that count.
    """
    access, bag = job.access, job.access.bag_axes
    is_counted = places.both(is_counted, places.slots_inside(job, inputs.indices))

    def rows(side: Access, array: jax.Array, indices: tuple[jax.Array, ...]) -> jax.Array:
        copies = dataclasses.replace(
            side, summed=False, segments=None, reducer=SUM, gives_positions=False
        )
        lookup = Job("dense", array.dtype, copies, Notes(checked=Checked(0)))
        return primitives.bind(lookup, Inputs(array, indices=indices))

    factors = [] if inputs.table is None else [rows(access, inputs.table, inputs.indices)]
    if inputs.dense is not None and access.segments is None:
        factors.append(lax.expand_dims(inputs.dense, bag))
    elif inputs.dense is not None:
        ids = _ids(job, inputs)
        is_counted = places.both(
            is_counted, _has_segment(job, ids if inputs.segment_ids is None else inputs.segment_ids)
        )
        factors.append(rows(segments.dense_side(access), inputs.dense, (ids[..., None],)))
    if inputs.weights is not None:
        factors.append(places.over_windows(access, inputs.weights))
    gates = {"table": inputs.table_gate, "dense": inputs.dense_gate, "weights": None}
    keeps = [gate for role, gate in gates.items() if role != job.output]
    if {*GATES}.isdisjoint(inputs.roles):
        keeps = [is_counted, is_counted]
    first, second = (
        x if keep is None else jnp.where(places.over_windows(access, keep), x, 0)
        for x, keep in zip((x.astype(job.term_dtype(inputs)) for x in factors), keeps, strict=True)
    )
    jnp.multiply(first, second)


def _check_sums(job: Job, result: jax.Array) -> None:
    found = jnp.where(jnp.isnan(result).any(), np.float32(np.nan), 0)[None]
    if job.output == "table" or (job.output == "dense" and job.access.segments):
        found.at[np.zeros(1, np.int32)].add(found)
    else:
        lax.reduce_sum(found, [0])
