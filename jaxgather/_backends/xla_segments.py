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
    steps_along,
    through_gate,
    with_zero_products,
)
from jaxgather._core.access import Access
from jaxgather._core.dtypes import widened
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job

UNROLLED_COLUMNS = 4  # a row of up to this many floats is summed column by column


def run(job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    access, wide = job.access.without_hints(), job.term_dtype(inputs)
    assert access.segments is not None
    dense_side, bag = segments.dense_side(access), access.bag_axes
    ids = over_windows(access, segments.ids_of(job, inputs))
    inside = None if segments.clips_ids(job) else (ids >= 0) & (ids < access.segments.count)
    in_dense = Places({bag.start: ids}, inside)
    in_table = places_of(job, inputs.indices, clamp=job.output == "table")
    mask = None if inputs.mask is None else over_windows(access, inputs.mask)

    factors = [] if inputs.table is None else [gated_rows(job, inputs, in_table)]
    if inputs.dense is not None:
        rows = read(dense_side, inputs.dense, in_dense)
        factors.append(through_gate(access, inputs.dense_gate, rows))
    factors = [factor.astype(wide) for factor in factors]
    if inputs.weights is not None:
        factors.append(over_windows(access, widened(inputs.weights, wide)))
    terms = functools.reduce(lax.mul, factors)

    keep = both(mask, both(in_table.inside, inside))
    if job.output == "weights":
        row_axes, keep = access.dimension_numbers.offset_dims, with_zero_products(job, inputs, keep)
        sums = _row_sums(jnp.real(terms), row_axes)
        keep = None if keep is None else lax.squeeze(keep, row_axes)
        result = select(keep, sums, np.zeros((), sums.dtype))
    elif job.output == "table":
        keep = with_zero_products(job, inputs, both(mask, inside))
        result = add(job, access, inputs.base, in_table, terms, keep)
    elif access.reduction != "sum":
        result = _extremes(access, terms, ids, keep)
    elif access.segments.count == 1:
        keep = with_zero_products(job, inputs, keep)
        result = _reduced(access, "sum", select(keep, terms, np.zeros((), wide)))
    else:
        keep = with_zero_products(job, inputs, both(mask, in_table.inside))
        result = add(job, dense_side, None, in_dense, terms, keep)
    return result.astype(job.dtype)


def _row_sums(terms: jax.Array, row_axes: Sequence[int]) -> jax.Array:
    """XLA:CPU would store floats for a library's reduction, which a few columns do not repay."""
    length = math.prod(terms.shape[a] for a in row_axes)
    is_short = isinstance(length, int) and length <= UNROLLED_COLUMNS
    if not is_short or jnp.issubdtype(terms.dtype, jnp.integer):
        return lax.reduce_sum(terms, row_axes)
    terms = terms.reshape(*terms.shape[: terms.ndim - len(row_axes)], length)
    return sum(jnp.unstack(terms, axis=-1), jnp.zeros((), terms.dtype))


def _reduced(access: Access, name: str, values: jax.Array) -> jax.Array:
    """Over each bag, as one segment. That needs no scatter."""
    bag = access.bag_axes
    return lax.expand_dims(getattr(lax, f"reduce_{name}")(values, tuple(bag)), [bag.start])


def _extremes(
    access: Access, terms: jax.Array, ids: jax.Array, keep: jax.Array | None
) -> jax.Array:
    assert access.segments is not None
    dense_side, bag, count = segments.dense_side(access), access.bag_axes, access.segments.count
    places = Places({bag.start: ids}, None)

    def extreme(name: str, values: jax.Array, counts: jax.Array | None) -> jax.Array:
        worst = _bound(values.dtype, "min" if name == "max" else "max")
        values = select(counts, values, worst)
        if count == 1:
            return _reduced(access, name, values)
        # Segment 0 is spare, since XLA may scatter a shard's padding there; see `may_be_padded`.
        shape = tuple(n + (a == bag.start) for a, n in enumerate(dense_side.table_shape))
        form = lax_form(dataclasses.replace(dense_side, table_shape=shape), {bag.start: ids + 1})
        found = form.scatter(getattr(lax, f"scatter_{name}"), jnp.full(shape, worst), values)
        return lax.slice_in_dim(found, 1, None, axis=bag.start)

    best = extreme(access.reduction.removeprefix("arg"), terms, keep)
    position = sum(
        steps_along(np.int32, access.axes, b) * math.prod(access.batch_shape[b + 1 : bag.stop])
        for b in bag
    )
    if access.gives_positions:
        keep = both(keep, (terms == read(dense_side, best, places)) | jnp.isnan(terms))
    first = extreme("min", jnp.broadcast_to(position, terms.shape).astype(np.int32), keep)
    is_empty = first == _bound(first.dtype, "max")
    return (
        jnp.where(is_empty, -1, first) if access.gives_positions else jnp.where(is_empty, 0, best)
    )


def _bound(dtype: np.dtype, end: str) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(getattr(jnp.iinfo(dtype), end), dtype)
    return np.asarray(np.inf if end == "max" else -np.inf, dtype)
