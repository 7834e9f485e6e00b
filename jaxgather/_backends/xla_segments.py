"""A ragged job as `lax` operations: a gather from one side, and a scatter into the other."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._backends import segments
from jaxgather._backends.lax_forms import add, gated_rows, lax_form, read
from jaxgather._backends.places import (
    Places,
    both,
    over_windows,
    places_of,
    select,
    slots_inside,
    steps_along,
    through_gate,
    with_zero_products,
)
from jaxgather._core.access import Access
from jaxgather._core.dtypes import widened
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job
from jaxgather._core.reducers import MIN, PRODUCT, SUM, Extreme, Reducer

UNROLLED_COLUMNS = 4  # a row of up to this many floats is summed column by column


def _in_dense(job: Job, inputs: Inputs[jax.Array]) -> Places:
    access = job.access
    assert access.segments is not None
    ids = over_windows(access, segments.ids_of(job, inputs))
    inside = None if segments.clips_ids(job) else (ids >= 0) & (ids < access.segments.count)
    return Places({access.bag_axes.start: ids}, inside)


def _terms(job: Job, inputs: Inputs[jax.Array], in_table: Places, in_dense: Places) -> jax.Array:
    access, wide = job.access.without_hints(), job.term_dtype(inputs)
    dense_side = segments.dense_side(access)
    factors = [] if inputs.table is None else [gated_rows(job, inputs, in_table)]
    if inputs.dense is not None:
        rows = read(dense_side, inputs.dense, in_dense)
        factors.append(through_gate(access, inputs.dense_gate, rows))
    factors = [factor.astype(wide) for factor in factors]
    if inputs.weights is not None:
        factors.append(over_windows(access, widened(inputs.weights, wide)))
    terms = functools.reduce(lax.mul, factors)
    if access.match is None:
        return terms
    keys = terms if access.match == "count" else read(access, inputs["table_keys"], in_table)
    are_equal, zero = keys == read(dense_side, inputs["dense_keys"], in_dense), np.zeros((), wide)
    kept = jnp.ones_like(terms) if access.match == "count" else terms
    return select(are_equal, kept, terms * zero if access.match == "multiply" else zero)


def as_plain_scatter(job: Job, inputs: Inputs[jax.Array]) -> tuple[Job, Inputs[jax.Array]]:
    """A ragged scatter with no gates and no base, as one that has an update for each slot."""
    in_dense = _in_dense(job, inputs)
    terms = _terms(job, inputs, places_of(job, inputs.indices), in_dense)
    terms = select(in_dense.inside, terms, np.zeros((), terms.dtype))
    access = dataclasses.replace(job.access, summed=False, segments=None, match=None)
    return job.with_access(access), Inputs(indices=inputs.indices, dense=terms, mask=inputs.mask)


def run(job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    access, wide = job.access.without_hints(), job.term_dtype(inputs)
    assert access.segments is not None
    dense_side, in_dense = segments.dense_side(access), _in_dense(job, inputs)
    (ids,), inside = in_dense.coordinates.values(), in_dense.inside
    in_table = places_of(job, inputs.indices, clamp=job.output == "table")
    mask = None if inputs.mask is None else over_windows(access, inputs.mask)
    terms = _terms(job, inputs, in_table, in_dense)

    keep = both(mask, both(in_table.inside, inside))
    if job.output == "weights":
        row_axes, keep = access.dimension_numbers.offset_dims, with_zero_products(job, inputs, keep)
        sums = _row_sums(jnp.real(terms), row_axes)
        keep = None if keep is None else lax.squeeze(keep, row_axes)
        result = select(keep, sums, np.zeros((), sums.dtype))
    elif job.output == "table":
        keep = with_zero_products(job, inputs, both(mask, inside))
        result = add(job, access, inputs.base, in_table, terms, keep)
    elif access.gives_positions:
        result = _winning_positions(access, terms, ids, keep)
    elif access.reducer == PRODUCT:
        result = _combined(access, PRODUCT, terms, ids, keep)
    elif isinstance(access.reducer, Extreme):
        best = _combined(access, access.reducer, terms, ids, keep)
        result = jnp.where(slot_counts(job, inputs) > 0, best, 0)
    elif access.segments.count == 1:
        keep = with_zero_products(job, inputs, keep)
        result = _reduced(access, SUM, select(keep, terms, np.zeros((), wide)))
    else:
        keep = with_zero_products(job, inputs, both(mask, in_table.inside))
        result = add(job, dense_side, None, in_dense, terms, keep)
    return result.astype(job.dtype)


def _row_sums(terms: jax.Array, row_axes: Sequence[int]) -> jax.Array:
    """Sums over `row_axes`, column by column for short rows of floats.

    XLA:CPU would store the terms for a library's reduction, which a few columns do not repay.
    """
    length = math.prod(terms.shape[a] for a in row_axes)
    is_short = isinstance(length, int) and length <= UNROLLED_COLUMNS
    if not is_short or jnp.issubdtype(terms.dtype, jnp.integer):
        return lax.reduce_sum(terms, row_axes)
    terms = terms.reshape(*terms.shape[: terms.ndim - len(row_axes)], length)
    return sum(jnp.unstack(terms, axis=-1), jnp.zeros((), terms.dtype))


def slot_counts(job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    """How many unmasked, in-bounds slots each segment has, with the rank of the dense array."""
    counted = both(slots_inside(job, inputs.indices), inputs.mask)
    counts = run(*segments.counting(job.access, inputs, counted))
    return lax.expand_dims(counts, range(counts.ndim, len(job.shape)))


def _reduced(access: Access, reducer: Reducer, values: jax.Array) -> jax.Array:
    """Reduces each bag as a single segment, which needs no scatter."""
    result = reducer.reduce(values, access.bag_axes)
    if isinstance(reducer, Extreme) and jnp.issubdtype(values.dtype, jnp.floating):
        # XLA:CPU may lose a NaN in a long reduction.
        result = jnp.where(jnp.isnan(values).any(tuple(access.bag_axes)), np.nan, result)
    return lax.expand_dims(result, [access.bag_axes.start])


def _combined(
    access: Access, reducer: Reducer, values: jax.Array, ids: jax.Array, keep: jax.Array | None
) -> jax.Array:
    """The extreme or the product of each segment. An empty segment gives the reducer's identity."""
    assert access.segments is not None
    dense_side, axis = segments.dense_side(access), access.bag_axes.start
    identity = reducer.identity(values.dtype)
    values = select(keep, values, identity)
    if access.segments.count == 1:
        return _reduced(access, reducer, values)
    # Segment 0 is unused, since XLA may scatter a shard's padding there; see `may_be_padded`.
    shape = tuple(n + (a == axis) for a, n in enumerate(dense_side.table_shape))
    form = lax_form(dataclasses.replace(dense_side, table_shape=shape), {axis: ids + 1})
    found = form.scatter(reducer.scatter, jnp.full(shape, identity), values)
    return lax.slice_in_dim(found, 1, None, axis=axis)


def _winning_positions(
    access: Access, terms: jax.Array, ids: jax.Array, keep: jax.Array | None
) -> jax.Array:
    assert isinstance(access.reducer, Extreme)
    bag, best = access.bag_axes, _combined(access, access.reducer, terms, ids, keep)
    best = read(segments.dense_side(access), best, Places({bag.start: ids}, None))
    position = sum(
        steps_along(np.int32, access.axes, b) * math.prod(access.batch_shape[b + 1 : bag.stop])
        for b in bag
    )
    position = jnp.broadcast_to(position, terms.shape).astype(np.int32)
    first = _combined(access, MIN, position, ids, both(keep, (terms == best) | jnp.isnan(terms)))
    return jnp.where(first == MIN.identity(first.dtype), -1, first)
