"""`index`: NumPy's advanced indexing, as one gather with an index array for each indexed axis."""

import dataclasses
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgather import _arguments as args
from jaxgather import _compat
from jaxgather._access import Arrays, Axis, Implementation, Shape, layout
from jaxgather._apply import apply, staged
from jaxgather._arguments import Mode, Options

# The entries of a parsed key, besides a `range` for a slice that is not the whole axis.
_NEW, _WHOLE, _ARRAY = "new axis", "whole axis", "array"

_STATIC_ITEMS = (int, np.integer, slice, types.NoneType, types.EllipsisType)


@dataclasses.dataclass(frozen=True)
class _Moving:
    """The entry for a `jax.ds`, whose start is in the list of arrays."""

    size: int
    step: int

    def __len__(self) -> int:
        return self.size


class _Key(NamedTuple):
    entries: tuple[Any, ...]
    operand_shape: Shape  # with an axis of size 1 for each scalar boolean
    adjacent: bool  # the arrays are, so their axes stay in place and do not move to the front


def index(
    a: ArrayLike,
    key: Any,
    *,
    mode: Mode = None,
    fill_value: Any = None,
    wrap_negative_indices: bool = True,
    mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`a.at[key].get(...)` on native kernels.

    `key` holds any number of integer arrays that broadcast together, mixed with integers, static
    slices, `jax.ds`, `...`, `None` and concrete boolean arrays. The result's axes are placed by
    NumPy's rule. The arrays are never broadcast or stacked in memory. `mask` broadcasts to their
    common shape. The other arguments are as in `gather`.
    """
    a = args.as_array("a", a)
    mode = args.as_mode(mode, "promise_in_bounds")
    options = Options(
        mode,
        args.as_implementation(implementation),
        args.as_fill(fill_value, a.dtype, mode),
        bool(wrap_negative_indices),
    )
    parsed, arrays, starts = _parse(key if isinstance(key, tuple) else (key,), a.shape, options)
    return _index(options, parsed, a, arrays, starts, args.as_mask(mask))


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice | _compat.DynamicSlice)


def _as_item(item: Any) -> Any:
    """A basic item as it is, a boolean one as a NumPy array, and any other as indices."""
    if _is_basic(item):
        return item
    leaves = jax.tree.leaves(item)
    if not leaves or any(getattr(x, "dtype", type(x)) not in (bool, np.bool_) for x in leaves):
        return args.as_indices("key", item)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TracedBooleanError(
            "key holds a traced boolean array, whose number of true entries is not known; use "
            "jnp.nonzero(..., size=n) for its indices, or pass it as mask="
        )
    return np.asarray(item)


class TracedBooleanError(IndexError, TypeError):
    """JAX raises an `IndexError` for this, and a `TypeError` for most misuse of tracers."""


def _axes_used(item: Any) -> int:
    return (
        0 if item is None or item is Ellipsis else item.ndim if isinstance(item, np.ndarray) else 1
    )


def _parse(
    key: tuple[Any, ...], shape: Shape, options: Options
) -> tuple[_Key, list[jax.Array], list[jax.Array]]:
    """The static part of the key, its index arrays, and the start of each `_Moving` entry."""
    items = [_as_item(item) for item in key]
    spare, ellipses = len(shape) - sum(map(_axes_used, items)), sum(i is Ellipsis for i in items)
    if spare < 0 or ellipses > 1:
        raise IndexError(
            f"key indexes {len(shape) - spare} axes with {ellipses} ellipses; a of shape {shape} "
            f"allows at most {len(shape)} axes and one ellipsis"
        )
    advanced = [i for i, item in enumerate(items) if not _is_basic(item)]
    adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)

    entries: list[Any] = []
    operand_shape: list[Any] = []
    arrays, starts, axis = [], [], 0
    rest: list[Any] = [] if ellipses else [Ellipsis]
    for given, item in zip([*key, *rest], [*items, *rest], strict=True):
        sizes = shape[axis : axis + (spare if item is Ellipsis else _axes_used(item))]
        if (
            _is_static_ds(item)
            and _compat.reads_static_ds_as_slice()
            and _jax_only_slices(key, items, options)
        ):
            item = slice(item.start, item.start + item.size, item.stride)
        if item is None:
            entries.append(_NEW)
        elif item is Ellipsis:
            entries += [_WHOLE] * spare
        elif isinstance(item, slice):
            entries.append(_as_range(item, sizes[0]))
        elif isinstance(item, _compat.DynamicSlice):
            entries.append(_as_moving(item, sizes[0]))
            starts += [] if entries[-1] == _WHOLE else [args.as_indices("key", item.start)]
        elif isinstance(item, np.ndarray):
            if any(have not in (0, want) for have, want in zip(item.shape, sizes, strict=True)):
                raise IndexError(
                    f"key holds a boolean array of shape {item.shape} for axes of shape {sizes}"
                )
            entries += [_ARRAY] * max(item.ndim, 1)
            arrays += [jnp.asarray(found) for found in np.nonzero(np.atleast_1d(item))]
            operand_shape += [] if item.ndim else [1]
        else:
            _check_integer(given, axis, sizes[0], options)
            entries.append(_ARRAY)
            arrays.append(item)
        axis += len(sizes)
        operand_shape += sizes
    return _Key(tuple(entries), tuple(operand_shape), adjacent), arrays, starts


def _check_integer(item: Any, axis: int, size: Any, options: Options) -> None:
    """What JAX refuses without running anything."""
    if size == 0 and not isinstance(item, list | tuple | range) and np.ndim(item) == 0:
        raise IndexError(f"key holds an index that is out of bounds for axis {axis} with size 0")
    is_promised = options.mode == "promise_in_bounds" and isinstance(item, int | np.integer)
    if is_promised and jax.config.values["jax_check_static_indices"]:
        lowest = -size if options.wrap_negative_indices else 0
        if not lowest <= int(item) < size:
            raise IndexError(f"index {item} out of bounds for axis {axis} with size {size}")


def _is_static_ds(item: Any) -> bool:
    return (
        isinstance(item, _compat.DynamicSlice)
        and all(isinstance(part, int | np.integer) for part in (item.start, item.size))
        and item.start >= 0
    )


def _jax_only_slices(key: tuple[Any, ...], items: list[Any], options: Options) -> bool:
    """Whether JAX would serve this key by `lax.slice` or `lax.dynamic_slice`, with no gather."""
    arrays = [item for item in items if not _is_basic(item)]
    if options.mode not in ("clip", "promise_in_bounds"):
        return False
    if any(array.ndim or array.dtype == np.bool_ for array in arrays):
        return False
    is_static = all(isinstance(x, _STATIC_ITEMS) or _is_static_ds(x) for x in key)
    return is_static or all(
        getattr(x, "step", getattr(x, "stride", 1)) in (None, 1, -1) for x in items
    )


def _as_moving(item: Any, axis_size: Any) -> Any:
    (size,) = args.as_shape("the size of a jax.ds in key", [item.size])
    if np.ndim(item.start) or size < 0:
        raise IndexError(f"key holds {item}, which needs a scalar start and a size of 0 or more")
    return _WHOLE if size == axis_size and item.stride == 1 else _Moving(size, item.stride)


def _as_range(item: slice, size: Any) -> Any:
    if all(part is None for part in (item.start, item.stop, item.step)):
        return _WHOLE
    try:
        steps = range(*item.indices(size))
    except (TypeError, jax.errors.InconclusiveDimensionOperation):
        raise IndexError(
            f"key holds {item} for an axis of size {size}, and both must be static; "
            "jax.ds and gather_windows take traced starts"
        ) from None
    return _WHOLE if steps == range(size) else steps


@staged
def _index(
    options: Options,
    key: _Key,
    a: jax.Array,
    arrays: list[jax.Array],
    starts: list[jax.Array],
    mask: Any,
) -> jax.Array:
    shapes = [array.shape for array in arrays]
    try:
        common = lax.broadcast_shapes((), *shapes)
    except (TypeError, ValueError):
        raise ValueError(
            f"the index arrays in key must broadcast together, got shapes {shapes}; "
            "for every combination, use jnp.ix_"
        ) from None

    # The result's axes as (extent, operand axis or None, what indexes it), before the arrays' own.
    result: list[tuple[Any, int | None, Any]] = []
    indexed_by_arrays, place = [], 0
    operand_axes = iter(range(len(key.operand_shape)))
    for entry in key.entries:
        axis = None if entry == _NEW else next(operand_axes)
        if entry == _ARRAY:
            indexed_by_arrays.append(axis)
            place = len(result) if key.adjacent else 0
        else:
            extent = (
                1 if axis is None else key.operand_shape[axis] if entry == _WHOLE else len(entry)
            )
            result.append((extent, axis, entry))
    result[place:place] = [(extent, None, _ARRAY) for extent in common]

    # A slice with a step is one more index array, along a batch axis of its own.
    def is_window(entry: Any) -> bool:
        return entry == _WHOLE or (isinstance(entry, range | _Moving) and entry.step == 1)

    batch = [d for d, (_, _, entry) in enumerate(result) if not is_window(entry)]
    axes = [
        Axis(extent, axis, None) if d not in batch else Axis(extent, None, batch.index(d))
        for d, (extent, axis, _) in enumerate(result)
    ]

    def spread(array: Any, over: Any) -> jax.Array:
        return lax.expand_dims(array, [b for b, d in enumerate(batch) if d not in over])

    own = range(place, place + len(common))
    columns = {
        axis: spread(args.ranked("key", array, common, "their common shape"), own)
        for axis, array in zip(indexed_by_arrays, arrays, strict=True)
    }
    moving_starts = iter(starts)
    for d, (_, axis, entry) in enumerate(result):
        if isinstance(entry, _Moving) and entry.step != 1:
            steps = _steps(next(moving_starts), entry, key.operand_shape[axis or 0], options)
            columns[axis] = spread(steps, [d])
        elif isinstance(entry, _Moving):
            columns[axis] = spread(next(moving_starts), [])
        elif isinstance(entry, range) and entry.step != 1:
            columns[axis] = spread(jnp.arange(entry.start, entry.stop, entry.step), [d])
        elif isinstance(entry, range) and entry.start and entry:
            columns[axis] = spread(jnp.asarray(entry.start), [])

    has_slots = all(axis.extent != 0 for axis in axes)
    if has_slots and 0 in key.operand_shape and mask is None and options.mode != "fill":
        raise IndexError(
            f"key indexes an empty axis of an array of shape {a.shape}, so every index is out of "
            'bounds; mode="fill" gives fill_value for them'
        )
    if mask is not None:
        mask = spread(args.ranked("mask", mask, common, "the index arrays' common shape"), own)
    indexed: Any = list(columns)
    fields = layout(axes, indexed, key.operand_shape)
    indices = tuple(column[..., None] for column in columns.values())
    return apply(fields, Arrays(a.reshape(key.operand_shape), indices=indices, mask=mask), options)


def _steps(start: jax.Array, entry: _Moving, size: Any, options: Options) -> jax.Array:
    """The indices of a strided `jax.ds`. Only its start counts from the end of the axis."""
    # Far enough outside that no step comes back in, and near enough that none overflows.
    far = size + entry.size * entry.step
    info = jnp.iinfo(start.dtype)
    start = jnp.clip(start, max(-far - 1, info.min), min(far, info.max)).astype(int)
    steps = start + entry.step * jnp.arange(entry.size)
    if not options.wrap_negative_indices:
        return steps
    # The gather adds `size` to each negative index, so those that a negative start reaches, and
    # that lie past the end, need it added here.
    return jnp.where((start < 0) & (steps >= 0), steps + size, steps)
