"""What the public functions share once they have an axis table: checking, staging and binding."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgather import _primitives
from jaxgather._access import Access, Arrays, Axis, Job, Output, layout
from jaxgather._arguments import Options
from jaxgather._checked import checked

# From JAX 0.11, `inline=True` waits until lowering, where a function cannot see its caller.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def staged(body: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Makes an eager call of `body(options, static, *arrays)` one cached dispatch.

    Inlining keeps the operand's producer in sight. A check stays outside, where it can raise an
    `IndexError` on concrete indices.
    """
    jitted = jax.jit(body, static_argnums=(0, 1), inline=_INLINE)

    @functools.wraps(body)
    def call(options: Options, *args: Any) -> jax.Array:
        if options.mode != "raise":
            return jitted(options, *args)
        # The check reads its verdict on the host, and its bounds go to the device as scalars.
        with jax.transfer_guard("allow"):
            return body(options, *args)

    return call


def apply(
    fields: dict[str, Any],
    arrays: Arrays[Any],
    options: Options,
    output: Output = "dense",
    dtype: Any = None,
) -> jax.Array:
    """`fields` are the layout of the access. The result has the operand's type by default."""
    settings = options._asdict()
    sharding = settings.pop("out_sharding")
    access = Access(**fields, **settings)
    if access.mode == "raise":
        arrays, access = checked(access, arrays), access.replace(mode="clip")

    table: Any = arrays.operand if output == "dense" else arrays.base
    if not jnp.issubdtype(table.dtype, jax.dtypes.prng_key):
        return _primitives.bind(
            Job(output, np.dtype(dtype or table.dtype), access), arrays, sharding
        )

    words = jax.random.key_data(table)
    inner = [Axis(words.shape[a], a, None) for a in range(table.ndim, words.ndim)]
    indexed = access.dimension_numbers.start_index_map
    access = access.replace(**layout([*access.axes, *inner], indexed, words.shape))
    gathered = _primitives.bind(
        Job(output, words.dtype, access), arrays._replace(operand=words), sharding
    )
    return jax.random.wrap_key_data(gathered, impl=jax.random.key_impl(table))
