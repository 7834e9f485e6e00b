"""Turns arguments as users write them into arrays and hashable options, or says what is wrong."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, SupportsIndex, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxgather._backends.segments import as_int32, check_count
from jaxgather._compat import Tracer
from jaxgather._core.access import Fill, Implementation, Shape
from jaxgather._core.notes import Notes

MaybeArray = TypeVar("MaybeArray", jax.Array, jax.Array | None)
Mode = str | lax.GatherScatterMode | None
OutSharding = NamedSharding | PartitionSpec | None

LAX_MODES = ("clip", "fill", "drop", "promise_in_bounds", "raise")

_INDEX_TYPES = {np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
_PLAIN_TYPES = frozenset({str, bool, type(None)})
_ENUM_NAMES = {mode: mode.name.lower() for mode in lax.GatherScatterMode}
_ENUM_NAMES[lax.GatherScatterMode.FILL_OR_DROP] = "fill"


class Options(NamedTuple):
    """What every function passes on to its access."""

    mode: str
    implementation: Implementation
    fill: Fill = Fill()
    wrap_negative_indices: bool = False
    unique_indices: bool = False
    indices_are_sorted: bool = False
    out_sharding: NamedSharding | None = None
    is_repeatable: bool = False
    sums_in_blocks: bool = False
    notes: Notes = Notes()


def as_array(name: str, value: object) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if not isinstance(value, np.ndarray | np.generic | int | float | complex) and not any(
        hasattr(value, protocol) for protocol in ("__jax_array__", "__array__")
    ):
        raise TypeError(
            f"{name} must be an array or a scalar, got {type(value).__name__}; "
            "convert it with jnp.asarray"
        )
    return jnp.asarray(value)


def as_indices(
    name: str, value: object, periods: Callable[[Shape], Shape] | None = None
) -> jax.Array:
    """`value` as an array of integers.

    In mode "wrap", `periods` gives the sizes of the indexed axes from the indices' shape.
    Indices from the host stay in NumPy, since `jit` moves them faster than `jnp.asarray` does.
    """
    # The usual cases come first, because an eager call pays for each test.
    if isinstance(value, jax.Array) and value.dtype in _INDEX_TYPES:
        return value
    if type(value) is int and abs(value) < 2**31:
        return cast(jax.Array, np.int32(value))
    if isinstance(value, (list, tuple, range, int)):
        value = _from_python(name, value)
    if isinstance(value, (np.ndarray, np.generic)):
        value = _narrowed(np.asarray(value), periods)
        if value.dtype in _INDEX_TYPES:
            return cast(jax.Array, value)
    array = as_array(name, value)
    if array.dtype in _INDEX_TYPES:
        return array
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise IndexTypeError(
            f"{name} must have an integer type, got {array.dtype}; cast it with .astype(int)"
        )
    return array.astype(np.int8)  # from a type narrower than a byte


class IndexTypeError(TypeError, ValueError):
    """For indices that are not integers, JAX raises either type, depending on the function."""


class IndexOverflowError(IndexTypeError, IndexError, OverflowError):
    """For a huge integer, NumPy raises an `IndexError` and JAX an `OverflowError`."""


def _from_python(name: str, value: int | Sequence[object]) -> jax.Array | np.ndarray:
    """An integer, or nested sequences of integers and arrays, as one array."""
    leaves = list(value) if isinstance(value, range) else jax.tree.leaves(value)
    integers = [int(leaf) for leaf in leaves if isinstance(leaf, int | np.integer)]
    holds_arrays = any(isinstance(leaf, jax.Array) for leaf in leaves)
    widest = [jax.dtypes.canonicalize_dtype(int)] if holds_arrays else [np.int64, np.uint64]
    low, high = min(integers, default=0), max(integers, default=0)
    fitting = [t for t in widest if np.iinfo(t).min <= low and high <= np.iinfo(t).max]
    if not fitting:
        raise IndexOverflowError(
            f"{name} holds {max(low, high, key=abs)}, which is too large for an index of type "
            f"{np.dtype(widest[0])}; clip it, or take it modulo the size of the axis"
        )
    if holds_arrays:
        return jnp.asarray(value)
    # NumPy would make floats of an empty sequence, and of integers that no one type holds.
    only_integers = (
        all(type(leaf) is int for leaf in leaves) or np.size(cast(ArrayLike, value)) == 0
    )
    return np.asarray(value, fitting[0] if only_integers else None)


def _narrowed(indices: np.ndarray, periods: Callable[[Shape], Shape] | None) -> np.ndarray:
    """Narrows 64-bit indices to JAX's type, clipping or wrapping those that do not fit.

    Without x64, JAX would keep the low 32 bits, which can bring a huge index into range.
    """
    if indices.itemsize < 8 or indices.dtype.kind not in "iu":
        return indices
    narrow = jax.dtypes.canonicalize_dtype(indices.dtype)
    if narrow == indices.dtype:
        return indices
    narrowed = indices.astype(narrow)
    if not np.count_nonzero(narrowed != indices):
        return narrowed
    if periods is None:
        return np.clip(indices, np.iinfo(narrow).min, np.iinfo(narrow).max).astype(narrow)
    sizes = np.maximum(periods(indices.shape), 1).astype(indices.dtype)
    return (indices % sizes).reshape(indices.shape).astype(narrow)


def as_mask(value: object) -> jax.Array | None:
    if value is None:
        return None
    mask = jnp.asarray(value) if isinstance(value, list | tuple) else as_array("mask", value)
    if mask.dtype != np.bool_:
        raise TypeError(f"mask must be boolean, got {mask.dtype}; compare it, as in mask != 0")
    return mask


def with_rank_of(name: str, array: MaybeArray, shape: Shape, described: str) -> MaybeArray:
    """`array` with the rank of `shape`, to which it must broadcast. None stays None."""
    if array is None:
        return None
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(
            f"{name} has shape {array.shape}, which must broadcast to {described}, {shape}"
        )
    return lax.expand_dims(array, range(len(shape) - array.ndim))


def as_mode(mode: Mode, default: str, allowed: Sequence[str] = LAX_MODES) -> str:
    name = _ENUM_NAMES[mode] if isinstance(mode, lax.GatherScatterMode) else mode
    if name is not None and name not in allowed:
        raise ValueError(
            f"mode must be one of {', '.join(map(repr, allowed))} or None, got {mode!r}"
        )
    return default if name is None else "fill" if name == "drop" else name


def as_implementation(implementation: Implementation) -> Implementation:
    if implementation not in (None, "ffi", "xla"):
        raise ValueError(f"implementation must be None, 'ffi' or 'xla', got {implementation!r}")
    return implementation


def sum_options(mode: Mode, wrap_negative_indices: bool, implementation: Implementation) -> Options:
    return Options(
        as_mode(mode, "fill"),
        as_implementation(implementation),
        wrap_negative_indices=bool(wrap_negative_indices),
    )


def as_axis(axis: SupportsIndex, rank: int, name: str = "axis") -> int:
    try:
        number = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name} must be a static integer, got {axis!r}") from None
    if not -rank <= number < rank:
        raise ValueError(f"{name} {number} is out of bounds for an array of dimension {rank}")
    return number % rank


def as_shape(name: str, sizes: Iterable[SupportsIndex]) -> Shape:
    try:
        return tuple(
            cast(int, n) if jax.export.is_symbolic_dim(n) else operator.index(n)
            for n in cast(Shape, sizes)
        )
    except TypeError:
        raise TypeError(f"{name} must be a sequence of static integers, got {sizes!r}") from None


def as_count(name: str, value: object) -> int:
    """`value` as a number of segments, which must be static and not negative."""
    try:
        (count,) = as_shape(name, [cast(SupportsIndex, value)])
    except TypeError:
        raise TypeError(
            f"{name} must be a static integer, got {value!r}; under jit, make it a static argument"
        ) from None
    if isinstance(count, int) and count < 0:
        raise ValueError(f"{name} must not be negative, got {count}")
    return count


def as_segments(
    num_segments: object, segment_ids: object, offsets: object
) -> tuple[int | None, jax.Array | None, jax.Array | None]:
    """The number of segments, the ids and the offsets. All are None if there are no segments."""
    if segment_ids is not None and offsets is not None:
        raise ValueError("segment_ids and offsets both give the segments; pass only one of them")
    if segment_ids is not None and num_segments is None:
        raise ValueError("segment_ids needs num_segments, a static integer: the result's length")
    if segment_ids is None and offsets is None:
        if num_segments is not None:
            raise ValueError("num_segments needs segment_ids; pass them, or leave it out")
        return None, None, None
    count = None if num_segments is None else as_count("num_segments", num_segments)
    if count is not None and offsets is None:
        return check_count("num_segments", count), as_indices("segment_ids", segment_ids), None
    bounds = as_indices("offsets", offsets)
    if bounds.ndim != 1 or bounds.shape[0] == 0:
        raise ValueError(
            "offsets must be a vector with the start of each segment and the end of the last, "
            f"got shape {bounds.shape}"
        )
    if count not in (None, bounds.shape[0] - 1):
        raise ValueError(
            f"num_segments is {count}, but offsets holds {bounds.shape[0] - 1} segments; it needs "
            "the start of each and the end of the last"
        )
    return check_count("num_segments", bounds.shape[0] - 1), None, bounds


def for_slots(
    name: str, slots: int, segment_ids: jax.Array | None, offsets: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None]:
    """The ids and the offsets in int32, checked against the `slots` of the argument `name`."""
    if offsets is not None:
        check_count(f"the length of {name}", slots)
        return None, as_int32(offsets)
    if segment_ids is not None and segment_ids.shape != (slots,):
        raise ValueError(
            f"segment_ids has shape {segment_ids.shape}, but needs one id for each of {name}, "
            f"{(slots,)}"
        )
    return None if segment_ids is None else as_int32(segment_ids), None


def as_sharding(out_sharding: OutSharding) -> NamedSharding | None:
    if out_sharding is None:
        return None
    if isinstance(out_sharding, NamedSharding):
        mesh, spec = out_sharding.mesh.abstract_mesh, out_sharding.spec
    elif isinstance(out_sharding, PartitionSpec):
        mesh, spec = jax.sharding.get_abstract_mesh(), out_sharding
    else:
        raise TypeError(
            f"out_sharding must be a PartitionSpec or a NamedSharding, got {out_sharding!r}"
        )
    names = set(jax.tree.leaves(tuple(spec.partitions)))
    if not names <= set(mesh.explicit_axes):
        raise ValueError(
            f"out_sharding {spec} may name only Explicit axes of the mesh, which are "
            f"{mesh.explicit_axes}; set one with jax.set_mesh"
        )
    return NamedSharding(mesh, spec) if mesh.explicit_axes else None


@functools.lru_cache(maxsize=1024)
def _cached_options(make: Callable[..., Options], *settings: Hashable) -> Options:
    return make(*settings)


def options_from(make: Callable[..., Options], dtype: np.dtype, *settings: object) -> Options:
    """`make(dtype, *settings)`, cached for plain settings because each eager call runs it."""
    is_plain = _PLAIN_TYPES.issuperset(map(type, settings))
    return _cached_options(make, dtype, *settings) if is_plain else make(dtype, *settings)


def as_fill(fill_value: ArrayLike | None, dtype: np.dtype, mode: str) -> Fill:
    if fill_value is None:
        return _default_fill(dtype) if mode == "fill" else Fill()
    if isinstance(fill_value, Tracer) or np.ndim(fill_value) != 0:
        raise TypeError(
            f"fill_value must be a static scalar, got {fill_value!r}; "
            "for a traced value, select it afterwards with jnp.where"
        )
    with np.errstate(all="ignore"):
        value = np.asarray(fill_value).astype(_stored_dtype(dtype)).tobytes()
    return Fill(value, value)


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint32) if jnp.issubdtype(dtype, jax.dtypes.prng_key) else dtype


@functools.cache
def _default_fill(dtype: np.dtype) -> Fill:
    dtype = _stored_dtype(dtype)
    value: float = True
    if jnp.issubdtype(dtype, jnp.inexact):
        value = np.nan
    elif jnp.issubdtype(dtype, jnp.integer):
        value = jnp.iinfo(dtype).min or jnp.iinfo(dtype).max
    return Fill(outside=np.asarray(value, dtype).tobytes())
