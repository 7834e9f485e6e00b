"""`gather_sum`: weighted sums of gathered rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgather._api import arguments as args
from jaxgather._api.apply import apply, staged
from jaxgather._api.arguments import Mode, Options
from jaxgather._api.take import take_geometry
from jaxgather._core.access import Implementation
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs


def gather_sum(
    table: ArrayLike,
    indices: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    mode: Mode = None,
    wrap_negative_indices: bool = True,
    mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`out[*b, ...] = sum over k of weights[*b, k] * table[indices[*b, k], ...]`.

    An embedding bag, a sparse-dense product or an expert combine. The native kernels never store
    the gathered rows, forward or backward, and sum narrow floats in float32. `weights` and `mask`
    broadcast to `indices.shape`, and the result has `jnp.result_type(table, weights)`. A masked
    slot contributes nothing, and neither does an index out of range unless `mode` is `"clip"` or
    `"raise"`. `implementation` is as in `gather`.
    """
    mode = args.as_mode(mode, "fill")
    options = Options(
        mode,
        args.as_implementation(implementation),
        wrap_negative_indices=bool(wrap_negative_indices),
    )
    return _gather_sum(
        options,
        None,
        args.as_array("table", table),
        args.as_indices("indices", indices),
        None if weights is None else args.as_array("weights", weights),
        args.as_mask(mask),
    )


@staged
def _gather_sum(
    options: Options,
    _: None,
    table: jax.Array,
    indices: jax.Array,
    weights: jax.Array | None,
    mask: jax.Array | None,
) -> jax.Array:
    for name, array, use in (("table", table, "to index"), ("indices", indices, "to sum over")):
        if array.ndim == 0:
            raise ValueError(f"{name} needs an axis {use}, got a scalar; add one with [None]")
    dtype = table.dtype if weights is None else jnp.result_type(table, weights)
    if not jnp.issubdtype(dtype, jnp.number):
        raise TypeError(f"table must hold numbers, got {dtype}; cast it, or pass numeric weights")
    weights = args.ranked("weights", weights, indices.shape, "the shape of indices")
    mask = args.ranked("mask", mask, indices.shape, "the shape of indices")
    geometry = take_geometry(table.shape, indices.shape, 0)

    # The primitive takes real weights only, so complex ones make two sums.
    real = np.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.complexfloating) else dtype
    is_complex = jnp.iscomplexobj(table)

    def weighted(factors: jax.Array | None) -> jax.Array:
        factors = None if factors is None else factors.astype(sum_dtype(real))
        inputs = Inputs(table, indices=(indices[..., None],), mask=mask, weights=factors)
        return apply(geometry, inputs, options, summed_as=dtype if is_complex else real)

    if weights is None or not jnp.iscomplexobj(weights):
        return weighted(weights)
    first, second = weighted(weights.real), weighted(weights.imag)
    return lax.complex(first.real - second.imag, first.imag + second.real)
