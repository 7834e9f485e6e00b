"""Groups slots by their index, so that work can be done once for each distinct index.

An index into `n` rows has `n + 2` *bins*: one for each row, then one for all indices that are too
large and one for all that are too small. The original site is run on one index from each bin, and
treats it as it would treat every slot in that bin. So fills, clipping and dropped gradients need no
special handling.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from jaxgather._backends import places
from jaxgather._backends.cuda_costs import CROWDED
from jaxgather._compiler.graph import Graph, Labelled
from jaxgather._core import primitives
from jaxgather._core.access import Access, Axis, Output, Shape, geometry_of
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job
from jaxgather._core.notes import Checked, Notes
from jaxgather._tracing.sites import Site, type_of

T = TypeVar("T")
Axes = tuple[int, ...]  # for each axis of an index, the axis of some array that it runs along
COUNT = "a count for each row"
MOST_COMPARED_ROWS = 128  # a device counts the slots of so few rows by comparing each with each


class Index(NamedTuple):
    """An array of indices into a table of `rows` rows. Its axes of size 1 are ignored."""

    array: Var
    rows: int
    wraps: bool
    paired: tuple[bool, ...]  # whether each entry along an axis has a table of its own

    @property
    def shape(self) -> Shape:
        return tuple(n for n in type_of(self.array).shape if n != 1)

    @property
    def slots(self) -> int:
        """The number of slots that read one table."""
        return math.prod(self.slot_axes(self.shape))

    @property
    def is_crowded(self) -> bool:
        """Whether a device's atomic additions for its slots would mostly wait for each other."""
        return self.slots > CROWDED * self.rows

    def slot_axes(self, axes: Sequence[T]) -> list[T]:
        return [axis for axis, is_paired in zip(axes, self.paired, strict=True) if not is_paired]

    def binned_shape(self, shape: Sequence[int], axes: Sequence[int | None]) -> Shape:
        """`shape`, with the number of bins along its first slot axis, and 1 along the others."""
        first, *others = self.slot_axes(axes)
        return tuple(
            self.rows + 2 if d == first else 1 if d in others else n for d, n in enumerate(shape)
        )

    def job(self, output: Output, dtype: np.dtype, shape: Shape, axes: Axes) -> tuple[Job, Axes]:
        """A gather or a scatter between an array of this `shape` and a table with one row per bin.

        Its indices are the bins of the slots. Also returns the order of the table's axes, which may
        be transposed, since a kernel needs the row to come after the bin.
        """
        slots, batch, order = self.slot_axes(axes), sorted(axes), range(len(shape))
        has_row = any(shape[d] != 1 for d in order if d > slots[0] and d not in axes)
        moved = tuple(order if has_row else sorted(order, key=lambda d: d not in axes))
        walks = [
            Axis(n, None if d in slots else moved.index(d), batch.index(d) if d in axes else None)
            for d, n in enumerate(shape)
        ]
        table = tuple(self.binned_shape(shape, axes)[d] for d in moved)
        access = Access(*geometry_of(walks, [moved.index(slots[0])], table), mode="clip")
        return Job(output, dtype, access, Notes(checked=Checked(0))), moved


def index_of(graph: Graph, site: Site) -> tuple[Index, Axes] | None:
    """The index of a plain gather or scatter that has only one, and its axes in the dense array."""
    access = site.job.access
    if not site.can_rewrite or access.summed or access.padded or places.needs_int64(access):
        return None
    if [access.slice_sizes[a] for a in access.indexed] != [1]:
        return None
    batch = [d for d, axis in enumerate(access.axes) if axis.batch is not None]
    origin = graph.origin(Labelled.of(site.inputs.indices[0], [*batch, None]))
    array, axes = graph.canonical(origin.atom), tuple(a for a in origin.labels if a is not None)
    paired = tuple(access.axes[d].table is not None for d in axes)
    if not isinstance(array, Var) or all(paired):
        return None
    rows = access.table_shape[access.indexed[0]]
    return Index(array, rows, access.wrap_negative_indices, paired), axes


class Distinct(NamedTuple, Generic[T]):
    bins: T  # the bin of each slot
    counts: T  # the number of slots in each bin
    # An index for each bin. An empty bin gets the first slot's index, so that we read no row that
    # the program does not read: such a row could put `0 * inf` into a gradient.
    indices: T


def distinct(index: Index, by_comparing: bool, array: jax.Array) -> Distinct[jax.Array]:
    int32, rows, axes = np.dtype(np.int32), index.rows, tuple(range(len(index.shape)))
    (job, _), slot_axes = index.job("table", int32, index.shape, axes), index.slot_axes(axes)
    wrapping = dataclasses.replace(job.access, wrap_negative_indices=index.wraps)
    start = places.start_of(wrapping, array.reshape(index.shape), jnp.asarray(rows, int32))
    # XLA would take seconds to count constant indices while it compiles.
    at = lax.optimization_barrier(jnp.where(start < 0, rows + 1, jnp.minimum(start, rows)))
    if by_comparing:
        shape = (*at.shape, rows + 2)
        are_equal = at[..., None] == lax.broadcasted_iota(int32, shape, at.ndim)
        counts = are_equal.sum(slot_axes, int32, keepdims=True).swapaxes(slot_axes[0], -1)[..., 0]
    else:
        job = job.with_notes(is_fused=True).with_fused(COUNT)
        counts = primitives.bind(job, Inputs(indices=(at[..., None],), dense=jnp.ones_like(at)))
    first = at[tuple(slice(1) if d in slot_axes else slice(None) for d in axes)]
    own = jnp.where(counts > 0, lax.broadcasted_iota(int32, counts.shape, slot_axes[0]), first)
    return Distinct(at, counts, jnp.where(own > rows, -1, own))


def slots_per_row(job: Job) -> float:
    """How crowded the hoisted table is whose slots `job` counts. It is 0 for any other job."""
    if COUNT not in job.notes.fused:
        return 0
    bins = job.access.table_shape[job.access.indexed[0]]
    return job.access.density * bins / max(bins - 2, 1)


def job_on_bins(site: Site, index: Index, axes: Axes) -> tuple[Job, list[int | None]]:
    """The site's job with one slot for each bin, and the axis order that its indices need."""
    access = site.job.access
    shape = index.binned_shape([axis.extent for axis in access.axes], axes)
    walks = [axis._replace(extent=n) for axis, n in zip(access.axes, shape, strict=True)]
    access = access.with_axes(walks, access.indexed, access.table_shape).without_hints()
    job = site.job.with_access(dataclasses.replace(access, wrap_negative_indices=False))
    job = job.with_notes(checked=job.notes.checked & ~Checked.INDICES)  # the originals are checked
    batch = [d for d, axis in enumerate(walks) if axis.batch is not None]
    return job.with_notes(is_fused=True).with_fused("one slot for each row"), [*batch, None]


@jax.custom_jvp
def without_unread_tangents(rows: jax.Array, counts: jax.Array) -> jax.Array:
    """An identity that zeroes the tangents of empty bins.

    An empty bin reads another bin's row, and must not turn that row's infinite gradient into NaN.
    """
    return rows


@without_unread_tangents.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    rows, counts = primals
    if not jnp.issubdtype(rows.dtype, jnp.inexact):
        return rows, tangents[0]
    return without_unread_tangents(rows, counts), jnp.where(counts > 0, tangents[0], 0)
