"""`segment_sum`, `segment_reduce` and `segment_softmax`: reductions of rows that are stored."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgather._api import arguments as args
from jaxgather._api import reductions
from jaxgather._api.apply import access_of, staged
from jaxgather._api.arguments import Mode, Options, OutSharding
from jaxgather._api.bags import Bags
from jaxgather._api.take import take_geometry
from jaxgather._compat import Tracer
from jaxgather._core import primitives
from jaxgather._core.access import Axis, Implementation, Segments, geometry_of
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode = None,
    *,
    out_sharding: OutSharding = None,
    mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`jax.ops.segment_sum`, with the same bits on every run.

    Narrow floats are summed in float32, and the kernels sum long segments in blocks, so
    `bucket_size` is ignored. A slot whose `mask` is false contributes nothing. `implementation`
    is as in `gather`.
    """
    ids = args.as_indices("segment_ids", segment_ids)
    num_segments = _count_of(ids) if num_segments is None else num_segments
    options = Options(
        args.as_mode(mode, "fill"),
        args.as_implementation(implementation),
        unique_indices=bool(unique_indices),
        indices_are_sorted=bool(indices_are_sorted),
        out_sharding=args.as_sharding(out_sharding),
        is_repeatable=True,
        sums_in_blocks=True,
    )
    count = args.as_count("num_segments", num_segments)
    return _segment_sum(options, count, args.as_array("data", data), ids, args.as_mask(mask))


@staged
def _segment_sum(
    options: Options, count: int, data: jax.Array, ids: jax.Array, mask: jax.Array | None
) -> jax.Array:
    reductions.check_terms(data.dtype, "data", "")
    row = data.shape[1:]
    updates = data[0] if ids.ndim == 0 and data.shape[:1] == (1,) else data
    updates = args.with_rank_of(
        "data", updates, (*ids.shape, *row), "a row for each of segment_ids"
    )
    updates = jnp.broadcast_to(updates, (*ids.shape, *row))
    mask = args.with_rank_of("mask", mask, ids.shape, "the shape of segment_ids")
    inputs = Inputs(indices=(ids[..., None],), dense=updates, mask=mask)
    geometry = take_geometry((count, *row), ids.shape, 0)
    access, inputs = access_of(geometry, inputs, options)
    job = Job("table", np.dtype(updates.dtype), access)
    return primitives.bind(job, inputs, options.out_sharding)


def _count_of(ids: jax.Array) -> int:
    if isinstance(ids, Tracer):
        raise jax.errors.ConcretizationTypeError(
            ids, "num_segments is needed where segment_ids is traced; pass a static integer."
        )
    return max(int(np.max(np.asarray(ids))) + 1, 0) if ids.size else 0


class _Request(NamedTuple):
    segments: Segments
    reduction: reductions.Reduction | None  # None for a softmax
    empty_value: bytes | None = None


def segment_reduce(
    data: ArrayLike,
    segment_ids: ArrayLike | None = None,
    num_segments: int | None = None,
    *,
    reduce: reductions.Name = "sum",
    offsets: ArrayLike | None = None,
    segments_are_sorted: bool = False,
    empty_value: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`out[s] = reduce over the slots e of segment s of data[e]`, for each column.

    The segments are given by `segment_ids`, in any order, and a static `num_segments`; or by
    `offsets`, where segment `s` is `offsets[s]:offsets[s + 1]`. A slot counts unless its `mask` is
    false or it is in no segment. `"argmax"` and `"argmin"` give the int32 position of the first
    slot that wins, and a NaN wins.

    A segment with no slot that counts gives `empty_value`, a static scalar. By default that is 1
    for `"prod"`, `-inf` for `"logsumexp"`, the number of slots for a position, and otherwise 0.
    `segments_are_sorted` is a hint, and may be false. `implementation` is as in `gather`.
    """
    data = args.as_array("data", data)
    reduction = reductions.reduction_named(reduce, data.dtype, "data")
    segments, ids, bounds = _as_segments(segment_ids, num_segments, offsets, segments_are_sorted)
    how = _Request(segments, reduction, reduction.as_empty_value(empty_value, data.dtype))
    return _by_segment(_options(implementation), how, data, ids, bounds, args.as_mask(mask))


def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike | None = None,
    num_segments: int | None = None,
    *,
    offsets: ArrayLike | None = None,
    segments_are_sorted: bool = False,
    mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The softmax of `data` within each segment of its axis 0, for each column.

    A slot that does not count gets zero, and so do all those of a segment whose terms are all
    `-inf`. Their gradients are zero. The arguments are as in `segment_reduce`.
    """
    data = args.as_array("data", data)
    reductions.check_terms(data.dtype, "data", "a softmax")
    segments, ids, bounds = _as_segments(segment_ids, num_segments, offsets, segments_are_sorted)
    how = _Request(segments, None)
    return _by_segment(_options(implementation), how, data, ids, bounds, args.as_mask(mask))


def _options(implementation: Implementation) -> Options:
    chosen = args.as_implementation(implementation)
    return Options("fill", chosen, is_repeatable=True, sums_in_blocks=True)


def _as_segments(
    segment_ids: ArrayLike | None, count: int | None, offsets: ArrayLike | None, are_sorted: bool
) -> tuple[Segments, jax.Array | None, jax.Array | None]:
    if segment_ids is None and offsets is None:
        raise ValueError("the segments are missing; pass segment_ids or offsets")
    if count is None and offsets is None:
        count = _count_of(args.as_indices("segment_ids", segment_ids))
    count, ids, bounds = args.as_segments(count, segment_ids, offsets)
    assert count is not None
    return Segments(count, are_sorted=bool(are_sorted)), ids, bounds


@staged
def _by_segment(
    options: Options,
    how: _Request,
    data: jax.Array,
    segment_ids: jax.Array | None,
    offsets: jax.Array | None,
    mask: jax.Array | None,
) -> jax.Array:
    if data.ndim == 0:
        raise ValueError("data needs an axis to reduce, got a scalar; add one with [None]")
    segment_ids, offsets = args.for_slots("data", data.shape[0], segment_ids, offsets)
    mask = args.with_rank_of("mask", mask, data.shape[:1], "the first axis of data")
    inputs = Inputs(data, mask=mask, segment_ids=segment_ids, offsets=offsets)
    axes = [Axis(n, a, None if a else 0) for a, n in enumerate(data.shape)]
    geometry = geometry_of(axes, [], data.shape)
    bags = Bags(*access_of(geometry, inputs, options, summed=True, segments=how.segments), False)
    if how.reduction is None:
        return reductions.softmax(bags, data.dtype)
    return how.reduction(bags, data.dtype, how.empty_value)
