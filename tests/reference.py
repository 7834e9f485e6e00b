"""NumPy loops written from the StableHLO specification and our manual. They share no code with
jaxgather, and use Python's integers, which do not overflow.

Each gives the *sources* of a gather: for every element of the result, the flat position that it
has in the operand, or OUTSIDE, or MASKED. Values, gradients and sums all follow from those.
"""

import math

import jax.numpy as jnp
import numpy as np

OUTSIDE, MASKED = -1, -2


def _flat(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def _kept(mask, shape):
    return np.broadcast_to(True if mask is None else mask, shape)


def _place(index, size, mode, wrap_negative=False, window=1):
    index = int(index)
    if wrap_negative and index < 0:
        index += size
    if mode == "wrap":
        return index % size
    if mode in ("clip", "edge"):
        return min(max(index, 0), size - window)
    return index if 0 <= index <= size - window else None


def gather(shape, indices, numbers, slice_sizes, mode, mask=None):
    flat, batch_shape = _flat(shape), indices.shape[:-1]
    unseen = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window = [size for a, size in enumerate(slice_sizes) if a not in unseen]
    sources = np.full((*batch_shape, *window), OUTSIDE)
    kept = _kept(mask, batch_shape)
    for batch in np.ndindex(batch_shape):
        corner = [0] * len(shape)
        for a, b in zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        ):
            corner[a] = batch[b]
        for index, a in zip(indices[batch], numbers.start_index_map, strict=True):
            corner[a] = _place(index, shape[a], mode, window=slice_sizes[a])
        if not kept[batch]:
            sources[batch] = MASKED
        elif None not in corner:
            block = tuple(slice(c, c + n) for c, n in zip(corner, slice_sizes, strict=True))
            sources[batch] = flat[block].reshape(window)
    return np.moveaxis(sources, range(len(batch_shape), sources.ndim), numbers.offset_dims)


def windows(shape, starts, window, dimension_map, mode, mask=None):
    flat, batch_shape = _flat(shape), starts.shape[:-1]
    sources = np.full((*batch_shape, *window), MASKED)
    for batch in np.argwhere(_kept(mask, batch_shape)):
        corner = dict(zip(dimension_map, starts[tuple(batch)].tolist(), strict=True))
        lines = []
        for a, (size, n) in enumerate(zip(shape, window, strict=True)):
            start = corner.get(a, 0)
            if mode in ("clip", "fill"):
                start = _place(start, size, mode, window=n)
            places = [None if start is None else _place(start + k, size, mode) for k in range(n)]
            lines.append([size if place is None else place for place in places])
        padded = np.pad(flat, (0, 1), constant_values=OUTSIDE)
        sources[tuple(batch)] = padded[np.ix_(*(np.array(line, int) for line in lines))]
    return sources


def _places(indices, size, mode, wrap_negative):
    """The same shape as `indices`, with `size` for those outside."""
    places = (_place(i, size, mode, wrap_negative) for i in np.ravel(indices).tolist())
    return np.array([size if p is None else p for p in places], int).reshape(np.shape(indices))


def _with_outside(shape, axes):
    widths = [(0, int(a in axes)) for a in range(len(shape))]
    return np.pad(_flat(shape), widths, constant_values=OUTSIDE) if shape else _flat(shape)


def take(shape, indices, axis, mode, wrap_negative, mask=None):
    places = _places(indices, shape[axis], mode, wrap_negative)
    sources = np.take(_with_outside(shape, [axis]), places, axis)
    kept = _kept(mask, places.shape).reshape(places.shape + (1,) * (len(shape) - axis - 1))
    return np.where(kept, sources, MASKED)


def along(shape, indices, axis, mode, wrap_negative, mask=None, crop=False):
    flat = _with_outside(shape, [axis])
    if crop:
        flat = flat[tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))]
    sources = np.take_along_axis(flat, _places(indices, shape[axis], mode, wrap_negative), axis)
    return np.where(_kept(mask, sources.shape), sources, MASKED)


def index(shape, key, mode, wrap_negative, mask=None):
    """`key` has one entry for each axis, and any number of `None`."""
    axes = iter(range(len(shape)))
    placed = [(item, None if item is None else next(axes)) for item in key]
    arrays = [a for item, a in placed if isinstance(item, np.ndarray)]
    new = [
        _places(item, shape[a], mode, wrap_negative) if a in arrays else item for item, a in placed
    ]
    flat = _with_outside(shape, arrays)
    if mask is not None and arrays:
        # One more entry on the first indexed axis, to which masked slots are sent.
        first = next(k for k, (_, a) in enumerate(placed) if a in arrays)
        widths = [(0, int(a == arrays[0])) for a in range(len(shape))]
        flat = np.pad(flat, widths, constant_values=MASKED)
        new[first] = np.where(mask, new[first], -1)
    return np.asarray(flat[tuple(new)])


def default_fill(dtype):
    if dtype == np.bool_:
        return True
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.nan
    return (
        jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.signedinteger) else jnp.iinfo(dtype).max
    )


def read(operand, sources, outside, masked):
    fills = np.array([masked, outside], operand.dtype)
    return np.concatenate([operand.ravel(), fills])[sources]


def exact(array):
    """In a type that adds the tests' values without rounding."""
    array = np.asarray(array)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return array.astype(np.complex128)
    return array.astype(np.float64 if jnp.issubdtype(array.dtype, jnp.floating) else np.int64)


def add(base, sources, updates):
    total, updates = exact(base).ravel(), exact(updates)
    np.add.at(total, sources[sources >= 0], np.broadcast_to(updates, sources.shape)[sources >= 0])
    return total.reshape(base.shape)


def reduce_by_segment(terms, counts, ids, segments, reduce):
    """For `[slots, columns]` of terms: the result, which terms make it, and how many count."""
    result = np.zeros(
        (segments, terms.shape[1]), np.result_type(terms, *[float] * (reduce == "mean"))
    )
    shares, sizes = np.zeros(terms.shape, int), np.zeros(result.shape, int)
    for s, column in np.ndindex(result.shape):
        slots = [e for e, own in enumerate(ids) if own == s and counts[e, column]]
        sizes[s, column] = len(slots)
        if slots and reduce in ("max", "min"):
            slots = [slots[getattr(np, f"arg{reduce}")(terms[slots, column])]]
        total = terms[slots, column].sum()
        result[s, column] = total / max(len(slots), 1) if reduce == "mean" else total
        shares[slots, column] = 1
    return result, shares, sizes


def assert_same_bits(actual, expected, nan_payloads=True):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    a, b = (np.frombuffer(x.tobytes(), f"V{x.itemsize}") for x in (actual, expected))
    same = a == b
    if not nan_payloads and jnp.issubdtype(actual.dtype, jnp.inexact):
        with np.errstate(invalid="ignore"):
            same |= (np.isnan(exact(actual)) & np.isnan(exact(expected))).ravel()
    assert same.all(), (
        f"{np.sum(~same)} of {same.size} differ, first at {np.argmin(same)}\n{actual}\n{expected}"
    )
