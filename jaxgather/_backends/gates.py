"""The NaN that JAX makes of a slot that a kernel skips.

In `where(m, h[s], 0) * w`, JAX multiplies a row of zeros by `w`, and that is NaN if `w` is not
finite. A kernel skips the slot. So a job that `accelerate` fused has a *gate* for the table and for
the dense array, which is false where JAX reads zeros from that array and writes nothing to it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._backends import segments
from jaxgather._backends.base import Candidate
from jaxgather._backends.lax_forms import read
from jaxgather._backends.places import (
    Places,
    multiplies_zeros,
    over_windows,
    places_of,
    through_gate,
)
from jaxgather._backends.xla import XLA
from jaxgather._core.access import Access, Output
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job
from jaxgather._core.notes import STORED

FEW_HEADS = 16  # with more heads, the weights are checked only if some slot was skipped


def with_nan_fills(
    job: Job, inputs: Inputs[jax.Array]
) -> tuple[Job, Inputs[jax.Array], jax.Array | None]:
    """Emulates a fill of NaN: clips the slot's index, and gives the slot a weight of NaN.

    Returns the new job and inputs, and a factor for the result or None. Only dot products get that
    factor, since they have no weights.
    """
    nans = [x for x in (inputs.table_nans, inputs.dense_nans) if x is not None]
    if not nans:
        return job, inputs, None
    access, is_nan = job.access, functools.reduce(jnp.logical_or, nans)
    factor = jnp.where(is_nan, np.nan, 1).astype(job.term_dtype(inputs))
    plain = inputs.replace(table_nans=None, dense_nans=None)
    if job.output == "weights":
        return job, plain, factor
    if inputs.table_nans is not None:
        access = dataclasses.replace(access, mode="clip")
    elif access.segments is not None:
        clipping = dataclasses.replace(access.segments, mode="clip")
        access = dataclasses.replace(access, segments=clipping)
    heads = access.batch_shape[access.bag_axes.stop :]
    weights = jnp.broadcast_to(factor, (*factor.shape[: access.bag_axes.stop], *heads))
    if inputs.weights is not None:
        weights = jnp.where(is_nan, np.nan, inputs.weights)
    if producers := job.notes.producers:
        job = job.with_notes(producers=producers.replace(weights=producers.weights or STORED))
    return job.with_access(access), plain.replace(weights=weights), None


def run_gated(
    job: Job, inputs: Inputs[jax.Array], kernel: Callable[[Inputs[jax.Array]], jax.Array]
) -> jax.Array:
    """Runs `kernel`, which knows no gates, with NaN wherever JAX's skipped slots would make one."""
    skipped, weights = multiplies_zeros(job, inputs), inputs.weights
    if skipped is None:
        return kernel(inputs.without_gates)
    if weights is None or math.prod(job.access.batch_shape[job.access.bag_axes.stop :]) > 1:
        return _with_nans_added(job, inputs, skipped, kernel(inputs.without_gates))
    # With one weight for each slot, a skipped slot whose weight is not finite can make its own NaN:
    # it reads row 0 after all, with a weight of NaN.
    is_nan = skipped & ~jnp.isfinite(weights)
    changes: dict[str, object] = {"weights": jnp.where(is_nan, np.nan, weights)}
    if inputs.mask is not None:
        changes["mask"] = inputs.mask | is_nan
    if job.output == "dense":
        changes["indices"] = tuple(jnp.where(is_nan[..., None], 0, x) for x in inputs.indices)
    elif inputs.segment_ids is not None:
        changes["segment_ids"] = jnp.where(is_nan, 0, inputs.segment_ids)
    return kernel(inputs.without_gates.replace(**changes))


def _with_nans_added(
    job: Job, inputs: Inputs[jax.Array], skipped: jax.Array, result: jax.Array
) -> jax.Array:
    """`result`, with NaN wherever a skipped slot makes one in JAX.

    Finding those elements takes a pass on XLA, so it runs only if a cheap test finds the need.
    """
    find = _nan_dots if job.output == "weights" else _nan_sums

    def add_nans(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jnp.asarray(False), jnp.where(find(job, inputs, skipped), np.nan, state[1])

    # Unlike a `cond`, a loop that does not run leaves its operand in place.
    return lax.while_loop(
        lambda state: state[0], add_nans, (_may_be_nan(job, inputs, skipped), result)
    )[1]


def _may_be_nan(job: Job, inputs: Inputs[jax.Array], skipped: jax.Array) -> jax.Array:
    """Whether a skipped slot may make a NaN.

    This test may raise a false alarm, but reads much less than the job did.
    """
    access, weights = job.access, inputs.weights
    if weights is not None and math.prod(access.batch_shape[access.bag_axes.stop :]) <= FEW_HEADS:
        return (skipped & ~jnp.isfinite(weights)).any()
    factors = [inputs["table"], inputs["dense"]] if weights is None else [weights]
    if any(factor.size > access.gathered_size for factor in factors):
        return skipped.any()

    def any_is_not_finite() -> jax.Array:
        # A sum is XLA's fastest pass. If it overflows, that only costs time.
        return ~jnp.isfinite(sum(factor.sum(dtype=sum_dtype(factor.dtype)) for factor in factors))

    return lax.cond(skipped.any(), any_is_not_finite, lambda: jnp.asarray(False))


def _one_column(access: Access) -> Access:
    """The same access to rows of one element."""
    row = {axis.table for axis in access.axes[len(access.batch_shape) :]}
    axes = [axis._replace(extent=1) if axis.table in row else axis for axis in access.axes]
    shape = tuple(1 if a in row else n for a, n in enumerate(access.table_shape))
    return dataclasses.replace(access.with_axes(axes, access.indexed, shape), sums_in_blocks=False)


def _nan_sums(job: Job, inputs: Inputs[jax.Array], skipped: jax.Array) -> jax.Array:
    """Which sums a skipped slot turns into NaN.

    This runs the same job on one column of zeros, with only the skipped slots.
    """
    column, weights = _one_column(job.access), inputs["weights"]
    source: Output = "table" if job.output == "dense" else "dense"
    zeros = jnp.zeros(column.shape_of(source), weights.dtype)
    arrays = inputs.replace(**{source: zeros}, base=None, mask=jnp.zeros_like(skipped))
    sums = XLA.run(Job(job.output, weights.dtype, column), arrays, Candidate(XLA.kernel))
    return jnp.isnan(sums)


def _nan_dots(job: Job, inputs: Inputs[jax.Array], skipped: jax.Array) -> jax.Array:
    """The skipped slots in which zeros meet a row that is not finite."""
    access, bag = job.access.without_hints(), job.access.bag_axes
    in_table, row = places_of(job, inputs.indices), access.dimension_numbers.offset_dims

    def is_not_finite(array: jax.Array) -> jax.Array:
        return ~jnp.isfinite(array).all(range(-len(row), 0), keepdims=True)

    def of_rows(side: Access, array: jax.Array, places: Places) -> jax.Array:
        if side.density < 1:
            return is_not_finite(read(side, array, places))
        return read(_one_column(side), is_not_finite(array), places)

    table = of_rows(access, inputs["table"], in_table)
    if access.segments:
        in_dense = Places({bag.start: over_windows(access, segments.ids_of(job, inputs))}, None)
        dense = of_rows(segments.dense_side(access), inputs["dense"], in_dense)
    else:
        dense = jnp.broadcast_to(lax.expand_dims(is_not_finite(inputs["dense"]), bag), table.shape)
    table = through_gate(access, inputs.table_gate, table, in_table.inside)
    return skipped & lax.squeeze(table | through_gate(access, inputs.dense_gate, dense), row)
