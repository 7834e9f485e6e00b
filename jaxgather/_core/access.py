"""What a call reads or writes, apart from the values: the parameters of our primitives.

An `Access` is `hlo.gather`'s dimension numbers with three extensions.

- The index vector may come as several arrays, each `[*batch, some coordinates]`. They, the mask
  and the weights have the rank of `batch_shape` and broadcast to it.
- A batching axis of the table may be longer than its batch axis, whose extent then crops it.
- In the padded modes a window is read from a larger, virtual table.

It relates a *table*, which `lax` calls the operand, to a *dense* array: a gather's result, or a
scatter's updates. In a summed access the slots of a *bag* share one dense row, or if it is *ragged*
the slots of each of its segments do.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jax.lax import GatherDimensionNumbers

from jaxgather._core.reducers import SUM, Reducer

Shape = tuple[int, ...]  # under `jax.export` a size may be symbolic, and then acts as an integer
Implementation = Literal["ffi", "xla"] | None

# The three primitives are the partial derivatives of `sum(weights * table[indices] * dense)`, and
# each is known by the array that it makes.
Output = Literal["dense", "table", "weights"]

# A *match* is a ragged sum that compares the table's keys with the dense array's, element by
# element. Where they differ, "select" leaves the term out and "multiply" multiplies it by zero.
# "count" counts the equal elements, with the table itself as its keys.
Match = Literal["select", "multiply", "count"]

PADDED_MODES = ("pad", "edge", "wrap")


class Axis(NamedTuple):
    """An axis of the gathered array, and the axes of the table and of the batch that it walks.

    An axis *walks* another if a step along it is a step along the other.
    """

    extent: int
    table: int | None
    batch: int | None


class Fill(NamedTuple):
    """The fill values of unread slots. They are bytes, so that caches tell 0.0 from -0.0."""

    outside: bytes = b""
    masked: bytes = b""

    def values(self, dtype: np.dtype) -> tuple[np.ndarray, ...]:
        return tuple(np.frombuffer(b or bytes(dtype.itemsize), dtype).reshape(()) for b in self)


@dataclasses.dataclass(frozen=True)
class Segments:
    """How the bags of a ragged access are divided, by segment ids or by offsets.

    The batch is `[*outer, *bag, *heads]`, and the dense array `[*outer, count, *heads, *row]`. Each
    head walks a whole axis of the table, just before the row's, and only weights vary along it.
    Offsets need a bag of one axis, along which they have `count + 1` entries.
    """

    count: int
    outer_rank: int = 0
    head_rank: int = 0
    mode: str = "fill"  # for an id out of range; or "clip" or "promise_in_bounds"
    are_sorted: bool = False  # a hint


class Geometry(NamedTuple):
    """The fields of an access that say which axis goes where."""

    dimension_numbers: GatherDimensionNumbers
    slice_sizes: Shape
    table_shape: Shape
    batch_shape: Shape


def geometry_of(axes: Sequence[Axis], indexed: Sequence[int], table_shape: Shape) -> Geometry:
    """The inverse of `Access.axes`. The windows among `axes` must be in the table's order."""
    windows = {axis.table: axis.extent for axis in axes if axis.batch is None}
    paired = {a.table: a.batch for a in axes if a.batch is not None and a.table is not None}
    rank = len(table_shape)
    numbers = GatherDimensionNumbers(
        offset_dims=tuple(d for d, axis in enumerate(axes) if axis.batch is None),
        collapsed_slice_dims=tuple(a for a in range(rank) if a not in {*windows, *paired}),
        start_index_map=tuple(indexed),
        operand_batching_dims=tuple(sorted(paired)),
        start_indices_batching_dims=tuple(paired[a] for a in sorted(paired)),
    )
    slice_sizes = tuple(windows.get(a, 1) for a in range(rank))
    batch_shape = tuple(axis.extent for axis in axes if axis.batch is not None)
    return Geometry(numbers, slice_sizes, table_shape, batch_shape)


@dataclasses.dataclass(frozen=True)
class Access:
    dimension_numbers: GatherDimensionNumbers
    slice_sizes: Shape
    table_shape: Shape
    batch_shape: Shape
    mode: str  # "clip", "fill", "promise_in_bounds" or one of PADDED_MODES
    wrap_negative_indices: bool = False
    fill: Fill = Fill()  # noqa: RUF009 (immutable)
    # If true, the `bag_axes` are summed over, and so the dense array lacks them. The offset
    # dimensions then come after the batch, and are the table's last axes, whole.
    summed: bool = False
    segments: Segments | None = None
    reducer: Reducer = SUM  # any other needs segments, and has no derivative rule
    # If true, a max or a min gives the position in its bag of the first slot that wins, or -1.
    gives_positions: bool = False
    match: Match | None = None
    # Two promises to the user: the same bits on every run, and long sums that are added in blocks.
    is_repeatable: bool = False
    sums_in_blocks: bool = False
    unique_indices: bool = False
    indices_are_sorted: bool = False
    implementation: Implementation = None

    def with_axes(
        self, axes: Sequence[Axis], indexed: Sequence[int], table_shape: Shape
    ) -> "Access":
        return dataclasses.replace(self, **geometry_of(axes, indexed, table_shape)._asdict())

    def with_fill(self, fill: Fill) -> "Access":
        return dataclasses.replace(self, fill=fill)

    @property
    def on_gathered_rows(self) -> "Access":
        """The same sums over a table that has been gathered already, and so needs no index."""
        axes = [axis._replace(table=d) for d, axis in enumerate(self.axes)]
        return self.with_axes(axes, [], tuple(axis.extent for axis in axes))

    def without_hints(self) -> "Access":
        return dataclasses.replace(self, unique_indices=False, indices_are_sorted=False)

    @property
    def indexed(self) -> tuple[int, ...]:
        """The table axis that each coordinate of the index vector indexes."""
        return self.dimension_numbers.start_index_map

    @property
    def padded(self) -> bool:
        return self.mode in PADDED_MODES

    @property
    def axes(self) -> list[Axis]:
        """The axes of the gathered array, before any sum."""
        return list(self._axes)

    @functools.cached_property
    def _axes(self) -> list[Axis]:
        numbers = self.dimension_numbers
        unseen = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
        paired = dict(
            zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        )
        windows = (Axis(n, a, None) for a, n in enumerate(self.slice_sizes) if a not in unseen)
        batches = (Axis(n, paired.get(b), b) for b, n in enumerate(self.batch_shape))
        rank = len(numbers.offset_dims) + len(self.batch_shape)
        return [next(windows if d in numbers.offset_dims else batches) for d in range(rank)]

    @property
    def bag_axes(self) -> range:
        """The axes that are summed over. The batch and the gathered array number them alike."""
        rank = len(self.batch_shape)
        if self.segments is None:
            return range(rank - self.summed, rank)
        return range(self.segments.outer_rank, rank - self.segments.head_rank)

    @property
    def bag_size(self) -> int:
        return math.prod(self.batch_shape[b] for b in self.bag_axes)

    @property
    def dense_axes(self) -> list[Axis]:
        axes, bag = self.axes, self.bag_axes
        segments = [] if self.segments is None else [Axis(self.segments.count, None, None)]
        return [*axes[: bag.start], *segments, *axes[bag.stop :]]

    @property
    def has_whole_rows(self) -> bool:
        """Whether the axes after the batch are the table's last ones, whole and not indexed."""
        row = self.axes[len(self.batch_shape) :]
        start = len(self.table_shape) - len(row)
        whole = [Axis(n, a, None) for a, n in enumerate(self.table_shape)][start:]
        return row == whole and all(a < start for a in self.indexed)

    def shape_of(self, output: Output) -> Shape:
        if output == "dense":
            return tuple(axis.extent for axis in self.dense_axes)
        return self.table_shape if output == "table" else self.batch_shape

    @functools.cached_property
    def gathered_size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def row_length(self) -> int:
        """How many neighbouring elements of the table each slot has."""
        length = 1
        for size, taken in zip(self.table_shape[::-1], self.slice_sizes[::-1], strict=True):
            length *= taken
            if taken != size:
                break
        return length

    @property
    def density(self) -> float:
        """Elements gathered for each element of the table. The sizes must be static."""
        return self.gathered_size / max(math.prod(self.table_shape), 1)

    @property
    def _sizes(self) -> Shape:
        segments = () if self.segments is None else (self.segments.count,)
        return (*self.table_shape, *self.batch_shape, *self.slice_sizes, *segments)

    @functools.cached_property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self._sizes)

    @property
    def is_empty(self) -> bool:
        return 0 in self._sizes

    @property
    def may_collide(self) -> bool:
        """Whether two slots can land on the same element of the table."""
        repeats = any(axis.table is None and axis.extent != 1 for axis in self.axes)
        return repeats or self.mode in ("edge", "wrap")

    def last_start(self, table_axis: int) -> int:
        """The largest coordinate in bounds: a window's start, or in a padded mode an element's."""
        window = 1 if self.padded else self.slice_sizes[table_axis]
        return self.table_shape[table_axis] - window

    def bounds(self, output: Output) -> Literal["clip", "drop", "wrap"]:
        """The rule for an index out of bounds.

        As in `lax`, "promise_in_bounds" clips reads and drops writes.
        """
        if self.mode == "promise_in_bounds":
            return "drop" if output == "table" else "clip"
        return (
            "wrap" if self.mode == "wrap" else "clip" if self.mode in ("clip", "edge") else "drop"
        )

    def with_table_axis(self, size: int, position: int) -> tuple[list[Axis], list[int], Shape]:
        """The axes, the indexed axes and the table's shape, once the table has one more axis."""
        axes = [
            a if a.table is None else a._replace(table=a.table + (a.table >= position))
            for a in self.axes
        ]
        shape = (*self.table_shape[:position], size, *self.table_shape[position:])
        return axes, [a + (a >= position) for a in self.indexed], shape

    def batched(self, size: int, table_axis: int | None, *, in_bag: bool = False) -> "Access":
        """This access with a new first batch axis, which walks a new `table_axis` if one is given.

        `in_bag` adds it to a ragged bag with no outer axes, and so keeps the dense array's shape.
        """
        segments = self.segments
        if segments is not None and not in_bag:
            segments = dataclasses.replace(segments, outer_rank=segments.outer_rank + 1)
        axes, indexed, shape = self.axes, list(self.indexed), self.table_shape
        if table_axis is not None:
            axes, indexed, shape = self.with_table_axis(size, table_axis)
        axes = [a if a.batch is None else a._replace(batch=a.batch + 1) for a in axes]
        return dataclasses.replace(
            self.with_axes([Axis(size, table_axis, 0), *axes], indexed, shape),
            # Two members of a batch that share a table may well index the same element.
            unique_indices=self.unique_indices and table_axis is not None,
            indices_are_sorted=False,
            segments=segments,
        )


def flat_access(slots: int, table_shape: Shape, count: int) -> Access:
    """The simplest ragged access: one bag, into `count` segments, of a table [rows, heads, width].

    Any sum of whole rows can be put in this form.
    """
    _, heads, width = table_shape
    axes = [Axis(slots, None, 0), Axis(heads, 1, 1), Axis(width, 2, None)]
    geometry = geometry_of(axes, [0], table_shape)
    return Access(*geometry, mode="fill", summed=True, segments=Segments(count, head_rank=1))
