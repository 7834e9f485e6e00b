"""Whether two programs gave the same result, but for the order of their sums."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxgather._core.dtypes import sum_dtype

# Relative tolerances, by the byte size of the narrowest float in a program. The one for float32
# allows for a GPU's matrix products, which round their operands to ten bits.
_TOLERANCES = {8: 1e-8, 4: 2e-3, 2: 2**-5, 1: 2**-2}
_NOISE = 0.01  # this fraction of the largest mean magnitude is added to every array's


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
def are_close(
    found: list[jax.Array], expected: list[jax.Array], tolerance: float
) -> list[jax.Array]:
    """Whether each pair of arrays is close. Integers, NaN and infinity must be equal.

    An element's terms may have cancelled, so its tolerance also scales with its array's mean
    magnitude. The terms of a whole array may cancel too, as in the gradient of a bias before a
    normalisation, so it also scales with the largest mean magnitude of any array.
    """
    means = {
        n: _mean_magnitude(x)
        for n, x in enumerate(expected)
        if jnp.issubdtype(x.dtype, jnp.inexact)
    }
    largest = jnp.asarray([0.0, *(means[n] for n in means if expected[n].ndim)]).max()

    def is_close(n: int) -> jax.Array:
        if n not in means:
            return jnp.all(found[n] == expected[n])
        a, b = (x[n].astype(sum_dtype(x[n].dtype)) for x in (found, expected))
        size = jnp.where(jnp.isfinite(b), jnp.abs(b), 0) + means[n] + _NOISE * largest
        return jnp.all(
            (jnp.abs(a - b) <= tolerance * size) | (a == b) | (jnp.isnan(a) & jnp.isnan(b))
        )

    return list(map(is_close, range(len(expected))))


def _mean_magnitude(array: jax.Array) -> jax.Array:
    """The mean absolute value of the elements that are finite and not zero."""
    array = array.astype(sum_dtype(array.dtype))
    sizes = jnp.where(jnp.isfinite(array), jnp.abs(array), 0)
    return (sizes / jnp.maximum(jnp.count_nonzero(sizes), 1).astype(sizes.dtype)).sum()
