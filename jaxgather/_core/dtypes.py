"""Facts about number types."""

import jax.numpy as jnp
import numpy as np


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The type that values are added in, so that narrow floats are rounded once."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype


def bit_width(dtype: np.dtype) -> int:
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.finfo(dtype).bits
    return jnp.iinfo(dtype).bits if jnp.issubdtype(dtype, jnp.integer) else 8 * dtype.itemsize
