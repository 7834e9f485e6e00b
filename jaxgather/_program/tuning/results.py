"""Whether two programs gave the same result, but for the order of their sums."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

# By the bytes of the narrowest float in a program. That of float32 allows for a GPU's matrix
# products, which round their operands to ten bits.
_TOLERANCES = {8: 1e-8, 4: 2e-3, 2: 2**-5, 1: 2**-2}


def tolerance_of(jaxpr: Jaxpr) -> float:
    return _TOLERANCES[min(_float_sizes(jaxpr), default=8)]


def _float_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    for eqn in jaxpr.eqns:
        for var in eqn.outvars:
            dtype = getattr(var.aval, "dtype", None)
            if dtype is not None and jnp.issubdtype(dtype, jnp.inexact):
                yield np.dtype(jnp.finfo(dtype).dtype).itemsize
        for inner in jaxprs_in_params(eqn.params):
            yield from _float_sizes(inner)


@jax.jit
def are_close(found: jax.Array, expected: jax.Array, tolerance: float) -> jax.Array:
    """An element may also be off by a share of the mean size, since its terms may have cancelled.

    Integers, NaN and infinity must be equal.
    """
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        return jnp.all(found == expected)
    if expected.dtype.itemsize < 4:
        found, expected = found.astype(np.float32), expected.astype(np.float32)
    sizes = jnp.where(jnp.isfinite(expected), jnp.abs(expected), 0)
    mean = (sizes / jnp.maximum(jnp.count_nonzero(sizes), 1).astype(sizes.dtype)).sum()
    is_near = jnp.abs(found - expected) <= tolerance * (sizes + mean)
    return jnp.all(is_near | (found == expected) | (jnp.isnan(found) & jnp.isnan(expected)))
