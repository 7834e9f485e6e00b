"""The scatters that make a sparse gradient, in one flat layout that is easy to stack and join."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._api.take import take_geometry
from jaxgather._backends import gates, segments, xla_segments
from jaxgather._backends.places import (
    INT32_ROOM,
    both,
    multiplies_zeros,
    over_windows,
    places_of,
    select,
)
from jaxgather._compat import ShapedArray
from jaxgather._core import compact, primitives, specs
from jaxgather._core.access import Access, Implementation, Shape, flat_access
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.inputs import Inputs, Typed, with_roles
from jaxgather._core.job import Job
from jaxgather._core.notes import Checked, Notes
from jaxgather._core.specs import replicated

DROPPED = np.int32(-1)
# Our own padding indices are out of range on purpose, so they are not checked.
_UNCHECKED = Notes(checked=Checked(0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """Slot `e` adds `weights[e] * dense[sources[e]]` to row `rows[e]` of the gradient."""

    rows: jax.Array  # [slots], each in range or DROPPED
    sources: jax.Array  # [slots]
    dense: jax.Array  # [count, the elements of a row]
    weights: jax.Array | None  # [slots, heads], where the heads are equal parts of a row
    most_rows: int = dataclasses.field(metadata={"static": True})  # a bound on the distinct rows
    implementation: Implementation = dataclasses.field(metadata={"static": True})
    # Whether the rows are distinct and sorted, with dropped ones last, and `dense` holds their
    # sums.
    is_summed: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of_rows(
        cls, rows: jax.Array, values: jax.Array, implementation: Implementation = None
    ) -> "Slots":
        count = len(rows)
        dense = replicated(values).reshape(count, values.size // max(count, 1))
        return cls(rows, lax.iota(np.int32, count), dense, None, count, implementation)

    def unstacked(self) -> "Slots":
        """Merges an extra leading axis of the arrays, such as a scan's steps, into the slots."""
        steps, count = self.dense.shape[:2]
        sources = self.sources + count * lax.iota(np.int32, steps)[:, None]
        stacks = dataclasses.replace(
            self, sources=sources, most_rows=steps * self.most_rows, is_summed=False
        )
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacks)

    def from_all_devices(self, axes: tuple[Hashable, ...]) -> "Slots":
        """The slots of every member of these mapped axes."""
        manual = jax.sharding.get_abstract_mesh().manual_axes

        def stacked(array: jax.Array) -> jax.Array:
            if not all(axis in manual for axis in axes):  # as under `vmap`
                return lax.all_gather(array, axes)
            missing = tuple(a for a in axes if a not in jax.typeof(array).manual_axis_type.varying)
            return lax.all_gather(lax.pcast(array, missing, to="varying"), axes, to="invarying")

        return jax.tree.map(stacked, self).unstacked()

    def all_dropped(self) -> "Slots":
        """Slots of the same types that add nothing. `self` may hold abstract values."""
        zeros = jax.tree.map(lambda x: lax.full_like(x, 0), self)
        return dataclasses.replace(zeros, rows=zeros.rows + DROPPED)

    def reading_zeros(self, where: jax.Array, is_weighed: jax.Array | None) -> "Slots":
        """Makes the slots in `where` add zeros, so that they still touch their rows.

        Those in `is_weighed` still multiply the zeros by their weights. The others get a weight of
        0.
        """
        weights, has_weight = self.weights, ~where if is_weighed is None else ~where | is_weighed
        return dataclasses.replace(
            self,
            sources=jnp.where(where, len(self.dense), self.sources),
            dense=jnp.pad(self.dense, [(0, 1), (0, 0)]),
            weights=None if weights is None else jnp.where(has_weight[:, None], weights, 0),
        )


# --- From a job ---


def row_axis(shape: Shape, rows: int) -> int | None:
    """The axis of a gradient's rows, if only axes of size 1 come before it."""
    return next((a for a, n in enumerate(shape) if n == rows and math.prod(shape[:a]) == 1), None)


def why_not_rows(job: Job, inputs: Inputs[Typed], rows: int) -> str | None:
    """Why `job` is not a sum into whole rows of a gradient with `rows` rows, or None if it is."""
    access, axis = job.access, row_axis(job.shape, rows)
    if not access.is_static or rows > INT32_ROOM:
        return "its sizes are symbolic, or it has over 2**30 rows"
    if job.output == "weights":
        return "it weighs the rows of a lookup"
    if job.output == "dense":
        is_ragged = (
            inputs.segment_ids is not None
            and not access.match
            and access.bag_axes.start == 0
            and axis == 0
        )
        return None if is_ragged and not _walks_table_in_bag(access) else "a sum reads all its rows"
    if axis not in access.indexed or _walks_table_in_bag(access):
        return "a gather reads it along another axis than 0"
    extents = {a.table: a.extent for a in access.axes}
    is_whole = all(extents.get(a, 1) == n for a, n in enumerate(job.shape) if a != axis)
    is_shifted = access.padded and any(job.shape[a] != 1 for a in access.indexed if a != axis)
    by_element = _indexes_elements(access, inputs) and job.notes.lookups_per_pick is None
    if extents.get(axis, 1) != 1 or not is_whole or is_shifted or by_element:
        return "a gather reads parts of its rows, or windows"
    return None


def _walks_table_in_bag(access: Access) -> bool:
    before_heads = access.axes[: access.bag_axes.stop] if access.summed else []
    return any(axis.table is not None and axis.extent != 1 for axis in before_heads)


def _indexes_elements(access: Access, inputs: Inputs[Typed]) -> bool:
    along_row = [a.batch for a in access.axes if a.batch is not None and a.table is not None]
    selectors = [*inputs.indices, *([] if inputs.mask is None else [inputs.mask])]
    return any(array.shape[b] != 1 for array in selectors for b in along_row)


def slots_of(job: Job, inputs: Inputs[jax.Array], rows: int, touch_masked: bool) -> list[Slots]:
    """The slots that `job` adds to its base. `why_not_rows` must have accepted the job."""
    if job.access.is_empty:
        return []
    job, inputs, _ = gates.with_nan_fills(job, inputs.replace(base=None))
    if job.access.match:
        job, inputs = xla_segments.as_plain_scatter(job, inputs)
    # What a ragged job looks up may be a whole table too, so it is not replicated.
    looked_up = "table" if job.output == "dense" else "dense" if job.access.segments else None
    inputs = with_roles(
        inputs.roles, (x if role == looked_up else replicated(x) for role, x in inputs.items())
    )
    if _indexes_elements(job.access, inputs):
        return [_of_extreme(job, inputs, rows)]
    return [_of_whole_rows(job, inputs, rows, touch_masked)]


def _of_whole_rows(job: Job, inputs: Inputs[jax.Array], rows: int, touch_masked: bool) -> Slots:
    access, axes = job.access, job.access.axes
    in_row = [d for d, axis in enumerate(axes) if axis.table is not None and axis.extent != 1]
    shape = [1 if d in in_row else axis.extent for d, axis in enumerate(axes)]

    def by_slot(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, shape).ravel()

    places, width = places_of(job, inputs.indices), math.prod(job.shape) // rows
    mask = None if inputs.mask is None else over_windows(access, inputs.mask)
    ids, has_id = None, None
    if access.segments:
        ids = over_windows(access, segments.ids_of(job, inputs))
        has_id = (ids >= 0) & (ids < access.segments.count)
    is_written, is_read = (
        (has_id, places.inside) if job.output == "dense" else (places.inside, has_id)
    )
    # Slots that add zeros, and those among them that must be multiplied by their weights.
    zeros = ~mask if touch_masked and mask is not None else None
    if (weighed := multiplies_zeros(job, inputs)) is not None:
        weighed = over_windows(access, weighed)
        zeros = weighed if zeros is None else zeros | weighed
    counts = both(is_read, mask)
    keep = both(is_written, counts if counts is None or zeros is None else counts | zeros)

    if job.output == "dense":
        assert ids is not None
        targets, dense = ids, inputs["table"]
        sources = places.coordinates[access.indexed[0]]
    else:
        targets = places.coordinates[cast(int, row_axis(job.shape, rows))]
        dense, sources = inputs["dense"], _dense_rows(access, shape, ids)
        if not access.summed:
            in_order = sorted(in_row, key=lambda d: cast(int, axes[d].table))
            dense = jnp.moveaxis(dense, in_order, range(-len(in_row), 0))

    weights = inputs.weights
    if weights is not None:
        weights = jnp.broadcast_to(weights, access.batch_shape).reshape(math.prod(shape), -1)
    dense, sources = _no_more_than_slots(dense, width, by_slot(sources).astype(np.int32))
    slots = Slots(
        select(None if keep is None else by_slot(keep), by_slot(targets).astype(np.int32), DROPPED),
        sources,
        dense,
        weights,
        targets.size,
        access.implementation,
    )
    if zeros is None:
        return slots
    return slots.reading_zeros(by_slot(zeros), None if weighed is None else by_slot(weighed))


def _dense_rows(access: Access, shape: Sequence[int], ids: jax.Array | None) -> jax.Array:
    """The number of each slot's row in the dense array."""
    own = [1 if access.summed and d >= access.bag_axes.start else n for d, n in enumerate(shape)]
    bags = lax.iota(np.int32, math.prod(own)).reshape(own)
    return bags if ids is None or access.segments is None else bags * access.segments.count + ids


def _no_more_than_slots(
    dense: jax.Array, width: int, sources: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`dense` as a matrix, and the slots' `sources` in it.

    If it has more rows than there are slots, as a second table may, only those in use are kept.
    """
    count = len(sources)
    if dense.size <= count * width:
        return replicated(dense).reshape(-1, width), sources
    if math.prod(dense.shape[1:]) != width:
        dense = replicated(dense).reshape(-1, width)
    taken = take_rows(dense, sources, "clip")
    return replicated(taken).reshape(count, width), lax.iota(np.int32, count)


def row_access(table: jax.Array, rows: jax.Array, mode: str) -> Access:
    return Access(*take_geometry(table.shape, rows.shape, 0), mode=mode)


def take_rows(table: jax.Array, rows: jax.Array, mode: str) -> jax.Array:
    """`table[rows]`, with no index checks. With mode "fill", a row out of range is zeros."""
    job = Job("dense", table.dtype, row_access(table, rows, mode), _UNCHECKED)
    return primitives.bind(job, Inputs(table, indices=(rows[:, None],)))


def _of_extreme(job: Job, inputs: Inputs[jax.Array], rows: int) -> Slots:
    """The slots for the gradient of a maximum or a minimum, where each column has its own index.

    It first finds the distinct rows among those indices, and then adds the elements into them.
    """
    access, places = job.access, places_of(job, inputs.indices)
    (axis,), lookups_per_index = access.indexed, job.notes.lookups_per_pick
    assert lookups_per_index is not None
    winners = jnp.broadcast_to(places.coordinates[axis], access.batch_shape).astype(np.int32)
    winners = select(both(places.inside, inputs.mask), winners, DROPPED)
    rows_only = Slots(
        winners.ravel(),
        jnp.zeros(winners.size, np.int32),
        jnp.zeros((1, 1), np.float32),
        None,
        min(math.ceil(lookups_per_index * winners.size), winners.size),
        access.implementation,
    )
    distinct, _ = summed([rows_only], rows, np.dtype(np.float32))
    shape = tuple(len(distinct) if a == axis else n for a, n in enumerate(job.shape))
    shorter = dataclasses.replace(
        access,
        table_shape=shape,
        mode="fill",
        wrap_negative_indices=False,
        is_repeatable=True,
        sums_in_blocks=True,
    )
    arrays = Inputs(
        indices=(compact.places_among(distinct, winners)[..., None],), dense=inputs.dense
    )
    sums = primitives.bind(Job("table", sum_dtype(job.dtype), shorter, _UNCHECKED), arrays)
    return from_sums(distinct, sums, rows, access.implementation)


# --- Their sum ---


def from_sums(
    distinct: jax.Array, sums: jax.Array, rows: int, implementation: Implementation
) -> Slots:
    slots = Slots.of_rows(jnp.where(distinct < rows, distinct, DROPPED), sums, implementation)
    return dataclasses.replace(slots, is_summed=True)


def as_rows(parts: Sequence[Slots], gradient: ShapedArray) -> tuple[jax.Array, jax.Array]:
    """The indices and values of a `SparseRows`, for a dense gradient of this type."""
    rows, *row = gradient.shape
    if parts := [part for part in parts if len(part.rows)]:
        indices, sums = summed(parts, rows, gradient.dtype)
    else:
        indices, sums = jnp.zeros(0, np.int32), jnp.zeros(0, gradient.dtype)
    values = sums.reshape(len(indices), *row)
    if (sharding := specs.sharding_to_match(gradient)) is not None:
        columns = jax.P(None, *sharding.spec.partitions[1:])
        values = jax.reshard(values, sharding.update(spec=columns))
    return indices, values


def added_to(sums: jax.Array, touched: jax.Array, slots: Slots) -> tuple[jax.Array, jax.Array]:
    """Adds `slots` into the dense matrix `sums`, and makes `touched` positive at their rows."""
    job, inputs = _as_scatter(slots, len(sums), sums.dtype)
    sums = primitives.bind(job, inputs.replace(base=sums.reshape(job.shape))).reshape(sums.shape)
    counting = Job("table", touched.dtype, row_access(touched, slots.rows, "fill"), _UNCHECKED)
    ones = Inputs(
        base=touched, indices=(slots.rows[:, None],), dense=jnp.ones_like(slots.rows, touched.dtype)
    )
    return sums, primitives.bind(counting, ones)


def _as_scatter(slots: Slots, rows: int, dtype: np.dtype) -> tuple[Job, Inputs[jax.Array]]:
    heads = 1 if slots.weights is None else slots.weights.shape[1]
    dense = slots.dense.reshape(len(slots.dense), heads, -1)
    access = dataclasses.replace(
        flat_access(len(slots.rows), (rows, *dense.shape[1:]), len(dense)),
        is_repeatable=True,
        sums_in_blocks=True,
        implementation=slots.implementation,
    )
    inputs = Inputs(
        indices=(slots.rows[:, None, None],),
        dense=dense,
        weights=slots.weights,
        segment_ids=slots.sources[:, None],
    )
    return Job("table", dtype, access, _UNCHECKED), inputs


def implementation_of(parts: Sequence[Slots]) -> Implementation:
    asked = {part.implementation for part in parts}
    return "xla" if "xla" in asked else "ffi" if "ffi" in asked else None


def summed(parts: Sequence[Slots], rows: int, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The distinct rows, and their sums as a matrix. There must be at least one part."""
    if len(parts) == 1 and (only := parts[0]).is_summed:
        return jnp.where(only.rows == DROPPED, np.int32(rows), only.rows), widened(
            only.dense, dtype
        )
    alike: dict[object, list[Slots]] = collections.defaultdict(list)
    for part in parts:
        alike[part.dense.dtype, part.weights is not None and part.weights.shape[1]].append(part)
    if len(alike) > 1:
        wide, wanted = sum_dtype(dtype), implementation_of(parts)
        each = [from_sums(*summed(group, rows, wide), rows, wanted) for group in alike.values()]
        return summed(each, rows, dtype)

    slots = _joined(parts)
    # The kernels round to a narrower type as they store, but do not widen.
    wide = sum_dtype(slots.dense.dtype)
    job, inputs = _as_scatter(slots, rows, dtype if sum_dtype(dtype) == wide else wide)
    job = dataclasses.replace(job, capacity=min(slots.most_rows, rows))

    def run(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        return compact.sum_distinct_rows(job, with_roles(inputs.roles, arrays))

    distinct, sums = _on_every_device(run, inputs.flat)
    return distinct, sums.reshape(job.capacity, -1).astype(dtype)


def _on_every_device(fn: Any, arrays: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    mesh = specs.explicit_mesh(jax.typeof(array).sharding for array in arrays)
    if mesh is None:
        return fn(*arrays)
    whole: dict[str, Any] = {"in_specs": jax.P(), "out_specs": jax.P()}
    return jax.shard_map(fn, mesh=mesh, axis_names=set(mesh.explicit_axes), **whole)(*arrays)


def _joined(parts: Sequence[Slots]) -> Slots:
    starts = np.cumsum([0, *(len(part.dense) for part in parts)], dtype=np.int32)
    shared: dict[str, Any] = {
        "most_rows": sum(part.most_rows for part in parts),
        "implementation": implementation_of(parts),
        "is_summed": False,
    }
    shifted = [
        dataclasses.replace(part, sources=part.sources + start, **shared)
        for part, start in zip(parts, starts, strict=False)
    ]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *shifted)
