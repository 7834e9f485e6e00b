"""Calls the CPU's sort and prefix sums, which `ffi/indices.h` describes. No export holds them."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgather._backends import machine
from jaxgather._backends.platforms import cpu_extension

WORKSPACE_BYTES = 16  # for each element of a row that is being sorted
UNDECLARED_BYTES = 1 << 20  # a smaller workspace comes from the heap, as the counters do


def sort(
    keys: Sequence[jax.Array], arrays: Sequence[jax.Array], axis: int
) -> tuple[jax.Array, list[jax.Array]]:
    """The stable order of `keys` along `axis`, as in `lax.sort`, and the `arrays` in that order."""
    keys = [jnp.moveaxis(part, axis, -1) for key in keys for part in _real_parts(key)]
    arrays = [jnp.moveaxis(array, axis, -1) for array in arrays]
    *rows, length = keys[0].shape
    scratch = WORKSPACE_BYTES * length * min(math.prod(rows), machine.threads())
    types = [
        *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays),
        jax.ShapeDtypeStruct(keys[0].shape, np.int32),
        jax.ShapeDtypeStruct((scratch + 4096 if scratch > UNDECLARED_BYTES else 0,), np.uint8),
    ]
    formats = np.array([_format_of(key.dtype) for key in keys], np.int64).ravel()
    call = jax.ffi.ffi_call("jaxgather_sort", types)
    *made, order, _ = call(*keys, *arrays, numbers=formats, number=np.int64(length))
    return jnp.moveaxis(order, -1, axis), [jnp.moveaxis(array, -1, axis) for array in made]


def _real_parts(key: jax.Array) -> list[jax.Array]:
    if jnp.iscomplexobj(key):
        return [key.real, key.imag]
    is_float8 = key.dtype.itemsize == 1 and jnp.issubdtype(key.dtype, jnp.floating)
    return [key.astype(np.float32) if is_float8 else key]


def _format_of(dtype: np.dtype) -> tuple[int, int, int]:
    """Whether it is signed, and a float's bits of infinity and of the least number above zero."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return dtype.kind == "i", 0, 0
    # XLA:CPU takes a subnormal number for zero. It compares float16 as float32, which has none.
    info = jnp.finfo(dtype)
    return True, (1 << info.nexp) - 1 << info.nmant, 1 if dtype == np.float16 else 1 << info.nmant


def prefix_sums(terms: jax.Array, axis: int, reverse: bool) -> jax.Array:
    shape = math.prod(terms.shape[:axis]), terms.shape[axis], math.prod(terms.shape[axis + 1 :])
    call = jax.ffi.ffi_call("jaxgather_prefix_sums", jax.ShapeDtypeStruct(terms.shape, terms.dtype))
    return call(terms, numbers=np.array(shape, np.int64), number=np.int64(reverse))


def register() -> None:
    if extension := cpu_extension():
        for target, capsule in extension.index_handlers().items():
            jax.ffi.register_ffi_target(target, capsule, "cpu")
