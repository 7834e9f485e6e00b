"""`index`: NumPy's advanced indexing, as one gather with an index array for each indexed axis."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgather import _arguments as args
from jaxgather._access import Arrays, Axis, Implementation, Shape, layout
from jaxgather._apply import apply, staged
from jaxgather._arguments import Mode, Options

# The entries of a parsed key, besides a `range` for a slice that is not the whole axis.
_NEW, _WHOLE, _ARRAY = "new axis", "whole axis", "array"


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
    slices, `...`, `None` and concrete boolean arrays, and the result's axes are placed by NumPy's
    rule. The arrays are never broadcast or stacked in memory. `mask` broadcasts to their common
    shape. The other arguments are as in `gather`.
    """
    a = args.as_array("a", a)
    mode = args.as_mode(mode, "promise_in_bounds")
    options = Options(
        mode,
        args.as_implementation(implementation),
        args.as_fill(fill_value, a.dtype, mode),
        bool(wrap_negative_indices),
    )
    parsed, arrays = _parse(key if isinstance(key, tuple) else (key,), a.shape)
    return _index(options, parsed, a, arrays, args.as_mask(mask))


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


def _as_item(item: Any) -> Any:
    """A basic item as it is, a boolean one as a NumPy array, and any other as indices."""
    if _is_basic(item):
        return item
    leaves = jax.tree.leaves(item)
    if not leaves or any(np.dtype(getattr(x, "dtype", type(x))) != np.bool_ for x in leaves):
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


def _parse(key: tuple[Any, ...], shape: Shape) -> tuple[_Key, list[jax.Array]]:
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
    arrays, axis = [], 0
    for item in items if ellipses else [*items, Ellipsis]:
        sizes = shape[axis : axis + (spare if item is Ellipsis else _axes_used(item))]
        axis += len(sizes)
        if item is None:
            entries.append(_NEW)
        elif item is Ellipsis:
            entries += [_WHOLE] * spare
        elif isinstance(item, slice):
            entries.append(_as_range(item, sizes[0]))
        elif isinstance(item, np.ndarray):
            if item.shape != sizes:
                raise IndexError(
                    f"key holds a boolean array of shape {item.shape} for axes of shape {sizes}"
                )
            sizes = sizes or (1,)
            entries += [_ARRAY] * len(sizes)
            arrays += [jnp.asarray(found) for found in np.nonzero(np.atleast_1d(item))]
        else:
            entries.append(_ARRAY)
            arrays.append(item)
        operand_shape += sizes
    return _Key(tuple(entries), tuple(operand_shape), adjacent), arrays


def _as_range(item: slice, size: Any) -> Any:
    if all(part is None for part in (item.start, item.stop, item.step)):
        return _WHOLE
    try:
        steps = range(*item.indices(size))
    except (TypeError, jax.errors.InconclusiveDimensionOperation):
        raise IndexError(
            f"key holds {item} for an axis of size {size}, and both must be static; "
            "gather_windows takes traced starts"
        ) from None
    return _WHOLE if steps == range(size) else steps


@staged
def _index(
    options: Options, key: _Key, a: jax.Array, arrays: list[jax.Array], mask: Any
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
        return entry == _WHOLE or (isinstance(entry, range) and entry.step == 1)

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
    for d, (_, axis, entry) in enumerate(result):
        if isinstance(entry, range) and entry.step != 1:
            columns[axis] = spread(jnp.arange(entry.start, entry.stop, entry.step), [d])
        elif isinstance(entry, range) and entry.start and entry:
            columns[axis] = spread(jnp.asarray(entry.start), [])

    if mask is not None:
        mask = spread(args.ranked("mask", mask, common, "the index arrays' common shape"), own)
    indexed: Any = list(columns)
    fields = layout(axes, indexed, key.operand_shape)
    indices = tuple(column[..., None] for column in columns.values())
    return apply(fields, Arrays(a.reshape(key.operand_shape), indices=indices, mask=mask), options)
