"""What a call reads or writes, apart from the values: the parameters of our primitives.

An `Access` is `hlo.gather`'s dimension numbers with three freedoms added.

- The index vector may come as several arrays, each `[*batch, some components]`. They, the mask and
  the weights have the rank of `batch_shape` and broadcast to it.
- An operand batching axis may be longer than its batch axis, whose extent then crops it.
- In the padded modes a window is read from a larger, virtual operand.

It relates an *operand* to a *dense* array: a gather's result, or a scatter's updates.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherDimensionNumbers

T = TypeVar("T")
Shape = tuple[Any, ...]  # integers, or symbolic sizes under `jax.export`
Implementation = Literal["ffi", "xla"] | None

# The three primitives are the partial derivatives of `sum(weights * operand[indices] * dense)`,
# and each is known by the array that it makes.
Output = Literal["dense", "operand", "weights"]

PADDED_MODES = ("pad", "edge", "wrap")


class Axis(NamedTuple):
    """An axis of the gathered array, and the axis that it walks in the operand and in the batch."""

    extent: Any
    operand: int | None
    batch: int | None


class Fill(NamedTuple):
    """The values of slots that are not read, as bytes so that 0.0 and -0.0 are different keys."""

    outside: bytes = b""
    masked: bytes = b""

    def values(self, dtype: np.dtype) -> tuple[np.ndarray, ...]:
        return tuple(np.frombuffer(b or bytes(dtype.itemsize), dtype).reshape(()) for b in self)


class Arrays(NamedTuple, Generic[T]):
    """A call's inputs, or something known of each. `base` is what a scatter adds to."""

    operand: T | None = None
    base: T | None = None
    indices: tuple[T, ...] = ()
    dense: T | None = None
    mask: T | None = None
    weights: T | None = None

    def items(self) -> Iterator[tuple[str, T]]:
        for role, held in zip(self._fields, self, strict=True):
            group: Any = held if role == "indices" else () if held is None else (held,)
            yield from ((role, value) for value in group)

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(role for role, _ in self.items())

    @property
    def flat(self) -> list[T]:
        return [value for _, value in self.items()]


def with_roles(roles: Sequence[str], values: Sequence[Any]) -> Arrays[Any]:
    pairs = list(zip(roles, values, strict=True))
    indices = tuple(value for role, value in pairs if role == "indices")
    return Arrays(**{**dict(pairs), "indices": indices})


@dataclasses.dataclass(frozen=True)
class Access:
    dimension_numbers: GatherDimensionNumbers
    slice_sizes: Shape
    operand_shape: Shape
    batch_shape: Shape
    mode: str  # "clip", "fill", "promise_in_bounds" or one of PADDED_MODES
    wrap_negative_indices: bool = False
    fill: Fill = Fill()  # noqa: RUF009 (immutable)
    # The dense array lacks the last batch axis, which is summed over. The offset dimensions then
    # come after the batch and are the operand's last axes, whole.
    summed: bool = False
    unique_indices: bool = False
    indices_are_sorted: bool = False
    implementation: Implementation = None

    def replace(self, **changes: Any) -> "Access":
        return dataclasses.replace(self, **changes)

    @property
    def padded(self) -> bool:
        return self.mode in PADDED_MODES

    @property
    def axes(self) -> list[Axis]:
        """The axis table: one row for each axis of the gathered array, before any sum."""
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
    def dense_axes(self) -> list[Axis]:
        last = len(self.batch_shape) - 1
        return [axis for axis in self.axes if not (self.summed and axis.batch == last)]

    def shape_of(self, output: Output) -> Shape:
        if output == "dense":
            return tuple(axis.extent for axis in self.dense_axes)
        return self.operand_shape if output == "operand" else self.batch_shape

    @property
    def gathered_size(self) -> Any:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def density(self) -> float:
        """Elements gathered for each element of the operand. The sizes must be static."""
        return self.gathered_size / max(math.prod(self.operand_shape), 1)

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.operand_shape, *self.batch_shape, *self.slice_sizes)

    @property
    def may_collide(self) -> bool:
        """Whether two slots can land on the same element of the operand."""
        repeats = any(axis.operand is None and axis.extent != 1 for axis in self.axes)
        return repeats or self.mode in ("edge", "wrap")

    def last_start(self, operand_axis: int) -> Any:
        """The largest coordinate in bounds: of a window's start, or if padded of an element."""
        window = 1 if self.padded else self.slice_sizes[operand_axis]
        return self.operand_shape[operand_axis] - window

    def bounds(self, output: Output) -> Literal["clip", "drop", "wrap"]:
        """The rule out of bounds. As in `lax`, a broken promise clips reads and drops writes."""
        if self.mode == "promise_in_bounds":
            return "drop" if output == "operand" else "clip"
        return (
            "wrap" if self.mode == "wrap" else "clip" if self.mode in ("clip", "edge") else "drop"
        )

    def batched(self, size: Any, operand_axis: int | None) -> "Access":
        """With a new first batch axis, which also walks a new operand axis if one is given."""
        axes = [
            Axis(axis.extent, _shifted(axis.operand, operand_axis), _shifted(axis.batch, 0))
            for axis in self.axes
        ]
        operand_shape = list(self.operand_shape)
        if operand_axis is not None:
            operand_shape.insert(operand_axis, size)
        indexed = [_shifted(a, operand_axis) for a in self.dimension_numbers.start_index_map]
        return self.replace(
            **layout([Axis(size, operand_axis, 0), *axes], indexed, tuple(operand_shape)),
            # Two members of a batch that share an operand may well pick the same element.
            unique_indices=self.unique_indices and operand_axis is not None,
            indices_are_sorted=False,
        )


def _shifted(axis: Any, inserted: int | None) -> Any:
    return axis if axis is None or inserted is None or axis < inserted else axis + 1


def layout(axes: Sequence[Axis], indexed: Sequence[int], operand_shape: Shape) -> dict[str, Any]:
    """The fields of the `Access` that has this axis table, whose windows are in operand order."""
    windows = {axis.operand: axis.extent for axis in axes if axis.batch is None}
    paired = {a.operand: a.batch for a in axes if a.batch is not None and a.operand is not None}
    rank = len(operand_shape)
    return {
        "dimension_numbers": GatherDimensionNumbers(
            offset_dims=tuple(d for d, axis in enumerate(axes) if axis.batch is None),
            collapsed_slice_dims=tuple(a for a in range(rank) if a not in {*windows, *paired}),
            start_index_map=tuple(indexed),
            operand_batching_dims=tuple(sorted(paired)),
            start_indices_batching_dims=tuple(paired[a] for a in sorted(paired)),
        ),
        "slice_sizes": tuple(windows.get(a, 1) for a in range(rank)),
        "operand_shape": operand_shape,
        "batch_shape": tuple(axis.extent for axis in axes if axis.batch is not None),
    }


@dataclasses.dataclass(frozen=True)
class Job:
    """One call of a primitive: which array it makes, in what type, and from what access."""

    output: Output
    dtype: np.dtype
    access: Access

    @property
    def shape(self) -> Shape:
        return self.access.shape_of(self.output)

    @property
    def name(self) -> str:
        if self.output == "dense":
            return "gather_sum" if self.access.summed else "gather"
        return "scatter_add" if self.output == "operand" else "gather_dot"

    @property
    def only_copies(self) -> bool:
        return self.name == "gather"

    def dtype_of(self, role: Output, arrays: Arrays[Any]) -> np.dtype:
        return self.dtype if role == self.output else getattr(arrays, role).dtype


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The type that values are added in, so that narrow floats are rounded once."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype


def bit_width(dtype: np.dtype) -> int:
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.finfo(dtype).bits
    return jnp.iinfo(dtype).bits if jnp.issubdtype(dtype, jnp.integer) else 8 * dtype.itemsize
