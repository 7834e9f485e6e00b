"""`gather_sum` and `gather_reduce`: gathered rows, combined over bags or over segments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgather._api import arguments as args
from jaxgather._api import bags
from jaxgather._api.apply import access_of, staged
from jaxgather._api.arguments import Mode, Options
from jaxgather._api.reductions import REDUCTIONS, Name, Reduction, check_terms, reduction_named
from jaxgather._backends.places import both
from jaxgather._core.access import Implementation, Segments
from jaxgather._core.checked import checked_offsets
from jaxgather._core.inputs import Inputs


class _Request(NamedTuple):
    reduction: Reduction
    num_segments: int | None = None
    are_sorted: bool = False
    may_weigh_heads: bool = False
    empty_value: bytes | None = None


def gather_sum(
    table: ArrayLike,
    indices: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    mode: Mode = None,
    wrap_negative_indices: bool = True,
    mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`out[*b, ...] = sum over k of weights[*b, k] * table[indices[*b, k], ...]`.

    An embedding bag, a sparse-dense product or an expert combine. The native kernels never store
    the gathered rows, forward or backward, and sum narrow floats in float32. `weights` and `mask`
    broadcast to `indices.shape`, and the result has `jnp.result_type(table, weights)`. A masked
    slot contributes nothing, and neither does an index out of range unless `mode` is `"clip"` or
    `"raise"`. `implementation` is as in `gather`.
    """
    options = args.sum_options(mode, wrap_negative_indices, implementation)
    arrays = _as_arrays(table, indices, weights, mask)
    return _gather_reduce(options, _Request(REDUCTIONS["sum"]), *arrays, None, None)


def gather_reduce(
    table: ArrayLike,
    indices: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    reduce: Name = "sum",
    segment_ids: ArrayLike | None = None,
    num_segments: int | None = None,
    offsets: ArrayLike | None = None,
    segments_are_sorted: bool = False,
    empty_value: ArrayLike | None = None,
    mode: Mode = None,
    wrap_negative_indices: bool = True,
    mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`out[s] = reduce over the slots e of segment s of weights[e] * table[indices[e]]`.

    Message passing, a ragged embedding bag or a CSR product, with no row stored for each slot. The
    segments are given by `segment_ids`, in any order, and a static `num_segments`; or by `offsets`,
    where segment `s` is `offsets[s]:offsets[s + 1]`. A slot in no segment is dropped. With neither,
    the last axis of `indices` is reduced. `reduce` and `empty_value` are as in `segment_reduce`.

    `weights` broadcasts to `indices.shape`, or to `table[indices]` if it has that rank.
    `segments_are_sorted` is a hint, and may be false. The other arguments are as in `gather_sum`.
    """
    arrays = _as_arrays(table, indices, weights, mask)
    dtype = _terms_dtype(arrays[0], arrays[2])
    reduction = reduction_named(reduce, dtype, "table")
    count, segment_ids, offsets = args.as_segments(num_segments, segment_ids, offsets)
    empty = reduction.as_empty_value(empty_value, dtype)
    how = _Request(reduction, count, bool(segments_are_sorted), True, empty)
    options = args.sum_options(mode, wrap_negative_indices, implementation)
    return _gather_reduce(options, how, *arrays, segment_ids, offsets)


def _as_arrays(
    table: ArrayLike, indices: ArrayLike, weights: ArrayLike | None, mask: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array | None]:
    return (
        args.as_array("table", table),
        args.as_indices("indices", indices),
        None if weights is None else args.as_array("weights", weights),
        args.as_mask(mask),
    )


@staged
def _gather_reduce(
    options: Options,
    how: _Request,
    table: jax.Array,
    indices: jax.Array,
    weights: jax.Array | None,
    mask: jax.Array | None,
    segment_ids: jax.Array | None,
    offsets: jax.Array | None,
) -> jax.Array:
    for name, array, use in (("table", table, "to index"), ("indices", indices, "to sum over")):
        if array.ndim == 0:
            raise ValueError(f"{name} needs an axis {use}, got a scalar; add one with [None]")
    check_terms(dtype := _terms_dtype(table, weights), "table", "")
    mask = args.with_rank_of("mask", mask, indices.shape, "the shape of indices")
    rank, count = indices.ndim, how.num_segments
    if count is not None and rank != 1:
        raise ValueError(
            f"with {'segment_ids' if offsets is None else 'offsets'}, indices must have one axis, "
            f"got shape {indices.shape}; flatten it, or use vmap for a batch"
        )
    segment_ids, offsets = args.for_slots("indices", indices.shape[0], segment_ids, offsets)

    # The row's axes along which the weights vary become the heads, which must come first.
    heads, row = [], list(range(1, table.ndim))
    if how.may_weigh_heads and weights is not None and weights.ndim > rank:
        gathered = (*indices.shape, *table.shape[1:])
        if weights.ndim != len(gathered):
            raise ValueError(
                f"weights has shape {weights.shape}, which must broadcast to the shape of indices, "
                f"{indices.shape}, or have the rank of table[indices], {gathered}"
            )
        weights = args.with_rank_of("weights", weights, gathered, "the shape of table[indices]")
        heads = [a for a in row if weights.shape[rank + a - 1] != 1]
        row = [a for a in row if a not in heads]
        weights = lax.squeeze(weights, [rank + a - 1 for a in row])
        table = lax.transpose(table, [0, *heads, *row])
    else:
        weights = args.with_rank_of("weights", weights, indices.shape, "the shape of indices")

    is_fixed = count is None
    if is_fixed and (heads or not how.reduction.is_linear):
        count, segment_ids = 1, jnp.zeros([1] * rank, np.int32)  # each bag is one segment
    ragged = (
        None if count is None else Segments(count, rank - 1, len(heads), are_sorted=how.are_sorted)
    )
    counted = mask
    if options.mode == "raise" and not is_fixed and count is not None:
        offsets = None if offsets is None else checked_offsets(offsets, indices.shape[0])
        counted = both(mask, bags.in_segments(indices.shape[0], count, segment_ids, offsets))

    def over_heads(array: jax.Array | None) -> jax.Array | None:
        return None if array is None else lax.expand_dims(array, range(rank, rank + len(heads)))

    inputs = Inputs(
        table,
        indices=(lax.expand_dims(indices, range(rank, rank + len(heads) + 1)),),
        mask=over_heads(counted),
        weights=weights,
        segment_ids=over_heads(segment_ids),
        offsets=over_heads(offsets),
    )
    geometry = bags.geometry_with_heads(table.shape, indices.shape, len(heads))
    options = options._replace(is_repeatable=not is_fixed, sums_in_blocks=not is_fixed)
    access, inputs = access_of(geometry, inputs, options, summed=True, segments=ragged)
    terms = bags.Bags(access, inputs.replace(mask=over_heads(mask)), is_fixed)
    result = how.reduction(terms, dtype, how.empty_value)
    result = lax.squeeze(result, [rank - 1]) if is_fixed and ragged else result
    outer = result.ndim - table.ndim + 1
    return lax.transpose(result, [*range(outer), *(outer + np.argsort([*heads, *row])).tolist()])


def _terms_dtype(table: jax.Array, weights: jax.Array | None) -> np.dtype:
    return table.dtype if weights is None else jnp.result_type(table, weights)
