"""Number types, and casts between them."""

import contextlib
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_WIDE = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


def needs_x64(arrays: Iterable[object]) -> bool:
    """Whether x64 is off, and yet one of these arrays or types has 64 bits."""
    return not jax.enable_x64.value and any(getattr(x, "dtype", None) in _WIDE for x in arrays)


def x64_if_needed(arrays: Iterable[object]) -> contextlib.AbstractContextManager[object]:
    """A context in which these arrays keep their types.

    An equation does not record that it was traced under `jax.enable_x64`. Only its types show that.
    """
    return jax.enable_x64(True) if needs_x64(arrays) else contextlib.nullcontext()


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The type that values are added in, so that narrow floats are rounded once."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype


def bit_width(dtype: np.dtype) -> int:
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.finfo(dtype).bits
    return jnp.iinfo(dtype).bits if jnp.issubdtype(dtype, jnp.integer) else 8 * dtype.itemsize


def really_rounded(array: jax.Array) -> jax.Array:
    """Returns the same values, but stops XLA:GPU from undoing the cast that made them.

    XLA:GPU drops a cast to narrow floats if a cast back follows at once.
    """
    if sum_dtype(array.dtype) == array.dtype:
        return array
    if array.dtype.itemsize == 1:  # `reduce_precision` cannot describe most of these types
        return lax.optimization_barrier(array)
    info = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, info.nexp, info.nmant)


def widened(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """`array.astype(dtype)`, which does not undo the cast that made `array`."""
    return (really_rounded(array) if dtype.itemsize > array.dtype.itemsize else array).astype(dtype)
