"""Reads and adds at the coordinates of an access, by an ordinary gather or scatter of `lax`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather import _compat
from jaxgather._backends.places import Places, both, select, steps_along, through_gate
from jaxgather._core.access import Access, Axis, geometry_of
from jaxgather._core.dtypes import widened
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import LONG_SUM, Job

Scatter = Callable[..., jax.Array]

BLOCK = 1024  # slots


def may_merge_wrongly(indices: jax.Array) -> bool:
    """Whether this XLA may miscompile a gather or a scatter with these indices.

    XLA turns one with a single slot into a dynamic slice, which some versions merge wrongly with
    another.
    """
    has_several = any(isinstance(n, int) and n > 1 for n in indices.shape[:-1])
    return _compat.MERGES_SLICES_WRONGLY and not has_several


def may_be_padded(extent: int, devices: int) -> bool:
    """Whether an axis of slots may be split unevenly over some devices, and copied to the rest.

    XLA's partitioner then gives the padding the index 0, and scatters whatever its updates hold.
    """
    shards = (n for n in range(2, devices) if devices % n == 0)
    return isinstance(extent, int) and extent < 2**31 and any(extent % n for n in shards)


class LaxForm(NamedTuple):
    """An ordinary gather, whose result has our axis `order[d]` as its axis `d`."""

    numbers: lax.GatherDimensionNumbers
    slice_sizes: tuple[int, ...]
    indices: jax.Array
    order: list[int]

    def isolated(self, array: jax.Array) -> jax.Array:
        """Puts a barrier on an operand or a result, if XLA could merge slices wrongly across it."""
        return lax.optimization_barrier(array) if may_merge_wrongly(self.indices) else array

    def scatter(self, op: Scatter, base: jax.Array, updates: jax.Array, **hints: bool) -> jax.Array:
        """`op` is `lax.scatter_add`, `lax.scatter_max` or the like."""
        numbers = lax.ScatterDimensionNumbers(*self.numbers)
        updates = lax.transpose(updates, self.order)
        return op(base, self.indices, updates, numbers, mode="drop", **hints)

    def with_padding_zeroed(self, updates: jax.Array, devices: int) -> tuple["LaxForm", jax.Array]:
        """Selects zeros past the end of each axis of slots, which only a shard's padding reaches.

        XLA would fold that away on an axis of size 1, so such an axis is dropped.
        """
        windows, paired = self.numbers.offset_dims, self.numbers.start_indices_batching_dims
        updates = lax.transpose(updates, self.order)
        slots = [d for d in range(updates.ndim) if d not in windows]
        uneven = [d for d in slots if may_be_padded(updates.shape[d], devices)]
        for d in uneven:
            is_real = lax.broadcasted_iota(np.int32, updates.shape, d) < updates.shape[d]
            updates = select(is_real, updates, np.zeros((), updates.dtype))
        lone = [d for d in uneven if updates.shape[d] == 1]
        lone_in_batch = list(map(slots.index, lone))
        numbers = self.numbers._replace(
            offset_dims=tuple(d - sum(x < d for x in lone) for d in windows),
            start_indices_batching_dims=tuple(
                b - sum(x < b for x in lone_in_batch) for b in paired
            ),
        )
        indices, updates = lax.squeeze(self.indices, lone_in_batch), lax.squeeze(updates, lone)
        return LaxForm(numbers, self.slice_sizes, indices, list(range(updates.ndim))), updates


def lax_form(access: Access, coordinates: dict[int, jax.Array]) -> LaxForm:
    axes, coordinates = access.axes, dict(coordinates)
    dtype = next((c.dtype for c in coordinates.values()), np.dtype(np.int32))
    windows, pairs = [], {}
    for d, axis in enumerate(axes):
        if axis.table is None or (access.padded and axis.table in coordinates):
            continue
        if all(c.shape[d] == 1 for c in coordinates.values()):
            windows.append(d)  # this includes a batching axis along which no index changes
        elif axis.extent == access.table_shape[axis.table]:
            pairs[d] = axis.table
        else:
            # `lax` cannot pair a cropped axis, so it gets a coordinate that counts along it.
            coordinates[axis.table] = steps_along(dtype, axes, d)

    in_table_order = iter(sorted(windows, key=lambda d: axes[d].table or 0))
    order = [next(in_table_order) if d in windows else d for d in range(len(axes))]
    batch = [d for d in order if d not in windows]
    reordered = [
        Axis(axes[d].extent, axes[d].table, None)
        if d in windows
        else Axis(axes[d].extent, pairs.get(d), batch.index(d))
        for d in order
    ]
    numbers, slice_sizes, _, shape = geometry_of(reordered, list(coordinates), access.table_shape)
    columns = [
        lax.broadcast_in_dim(lax.squeeze(c, windows), (*shape, 1), range(len(shape)))
        for c in coordinates.values()
    ]
    indices = lax.concatenate(columns, len(shape)) if columns else jnp.zeros((*shape, 0), dtype)
    return LaxForm(numbers, slice_sizes, indices, order)


def read(access: Access, table: jax.Array, places: Places) -> jax.Array:
    if not access.indexed and access == access.on_gathered_rows:
        return table
    form = lax_form(access, places.coordinates)
    rows = lax.gather(
        form.isolated(jnp.asarray(table)),
        form.indices,
        form.numbers,
        form.slice_sizes,
        mode="clip",
        unique_indices=access.unique_indices,
        indices_are_sorted=access.indices_are_sorted,
    )
    return lax.transpose(form.isolated(rows), np.argsort(form.order).tolist())


def gated_rows(job: Job, inputs: Inputs[jax.Array], places: Places) -> jax.Array:
    """The table's rows as a factor of a product, with zeros where the table's gate is false.

    Gated dot products also get zeros for rows out of range. Another shard may hold such a row, and
    the clipped one must not make a NaN here.
    """
    rows = read(
        job.access.without_hints() if job.access.segments else job.access, inputs["table"], places
    )
    inside = None if inputs.dense_gate is None or job.output != "weights" else places.inside
    return through_gate(job.access, inputs.table_gate, rows, inside)


def add(
    job: Job,
    access: Access,
    base: jax.Array | None,
    places: Places,
    updates: jax.Array,
    keep: jax.Array | None,
) -> jax.Array:
    """Scatter-adds `updates` into the table of `access`, in the type of `updates`.

    It drops the slots that are out of bounds, or where `keep` is false.
    """
    shape, coordinates = access.table_shape, dict(places.coordinates)
    if not coordinates:
        # XLA miscompiles a scatter with an empty index vector, so index a new axis of size 1.
        axes, _, longer = access.with_table_axis(1, 0)
        access = access.with_axes(axes, [0], longer)
        coordinates = {0: jnp.zeros([1] * len(axes), np.int32)}
    has_windows = not access.padded and any(access.slice_sizes[a] != 1 for a in coordinates)
    if keep is not None or has_windows:
        keep = both(keep, places.inside)
    whole = _Updates(access, coordinates, updates, keep)
    total = None if base is None else widened(base, updates.dtype).reshape(access.table_shape)
    if job.must_sum_in_blocks and _has_room_for_copies(access):
        sums = _into_copies(whole).added_to(None, job.notes.device_count).sum(0)
        return (sums if total is None else total + sums).reshape(shape)
    for part in _in_blocks(whole) if job.must_sum_in_blocks else [whole]:
        total = part.added_to(total, job.notes.device_count)
    assert total is not None
    return total.reshape(shape)


class _Updates(NamedTuple):
    access: Access
    coordinates: dict[int, jax.Array]
    values: jax.Array
    keep: jax.Array | None

    def added_to(self, base: jax.Array | None, devices: int) -> jax.Array:
        access, coordinates = self.access, dict(self.coordinates)
        if self.keep is not None:
            # XLA drops a window that overhangs, but StableHLO drops only the elements outside. A
            # window that starts where its axis ends is dropped whole by both.
            first, start = next(iter(coordinates.items()))
            end = jnp.asarray(access.table_shape[first], start.dtype)
            coordinates[first], access = jnp.where(self.keep, start, end), access.without_hints()
        form, values = lax_form(access, coordinates).with_padding_zeroed(self.values, devices)
        zeros = jnp.zeros(access.table_shape, self.values.dtype)
        return form.scatter(
            lax.scatter_add,
            zeros if base is None else form.isolated(base),
            values,
            unique_indices=access.unique_indices,
            indices_are_sorted=access.indices_are_sorted,
        )


def _longest_axis_of_slots(axes: Sequence[Axis]) -> int:
    return max(range(len(axes)), key=lambda d: axes[d].extent if axes[d].table is None else 0)


def _has_room_for_copies(access: Access) -> bool:
    """Whether the table is tiny beside the updates, and int32 can count the slots."""
    return access.density > LONG_SUM and max(access.batch_shape) < 2**31


def _into_copies(updates: _Updates) -> _Updates:
    """The same updates, with a copy of the table for each of up to `BLOCK` runs of slots."""
    access, d = updates.access, _longest_axis_of_slots(updates.access.axes)
    extent, dtype = access.axes[d].extent, next(iter(updates.coordinates.values())).dtype
    run = -(-extent // BLOCK)
    copy = lax.div(steps_along(dtype, access.axes, d), dtype.type(run))
    axes, indexed, shape = access.with_table_axis(-(-extent // run), 0)
    return updates._replace(
        access=access.with_axes(axes, [0, *indexed], shape).without_hints(),
        coordinates={0: copy} | {a + 1: x for a, x in updates.coordinates.items()},
    )


def _in_blocks(updates: _Updates) -> list[_Updates]:
    """The same sum as two scatters, since a scatter's error grows with the length of a segment.

    Each block of slots that all have the same index is summed beforehand. The second scatter adds
    those partial sums, and the first adds all the other slots.
    """
    access, axes, keep = updates.access, updates.access.axes, updates.keep
    d = _longest_axis_of_slots(axes)
    extent, count = axes[d].extent, axes[d].extent // BLOCK
    if axes[d].table is not None or not count:
        return [updates]

    def blocks(array: jax.Array) -> jax.Array:
        before, after = array.shape[:d], array.shape[d + 1 :]
        whole = jnp.broadcast_to(array, (*before, extent, *after))
        return lax.slice_in_dim(whole, 0, count * BLOCK, axis=d).reshape(
            *before, count, BLOCK, *after
        )

    firsts, is_uniform = {}, None
    for a, coordinate in updates.coordinates.items():
        info = np.iinfo(coordinate.dtype)
        low, high = (
            blocks(coordinate if keep is None else jnp.where(keep, coordinate, bound))
            for bound in (info.dtype.type(info.max), info.dtype.type(info.min))
        )
        firsts[a] = low.min(d + 1)
        is_uniform = both(is_uniform, firsts[a] == high.max(d + 1))
    assert is_uniform is not None
    sums = blocks(select(keep, updates.values, np.zeros((), updates.values.dtype))).sum(d + 1)
    tail = [(0, extent % BLOCK if a == d else 0) for a in range(len(axes))]
    is_summed = jnp.pad(jnp.repeat(is_uniform, BLOCK, d), tail)
    axes[d] = axes[d]._replace(extent=count)
    shorter = access.with_axes(axes, access.indexed, access.table_shape)
    return [
        updates._replace(keep=both(keep, ~is_summed)),
        _Updates(shorter, firsts, sums, is_uniform),
    ]
