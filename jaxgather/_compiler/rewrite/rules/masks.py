"""Reads a product with booleans as XLA does: as a selection, which drops a NaN or an infinity.

Programs rely on that, as in `1 / r * (r > 0)`. It holds only where the booleans are not broadcast.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Rewrite
from jaxgather._core import primitives
from jaxgather._tracing.sites import type_of

# XLA:CPU widens the other floats first, and then no longer sees the booleans.
_TYPES = tuple(map(np.dtype, ("f2", "f4", "f8", "c8", "c16")))
_VIEWS = ops.named("reshape squeeze transpose broadcast_in_dim copy pvary")


def product_as_selection(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    if eqn.primitive is not ops.mul or (result := type_of(eqn.outvars[0])).dtype not in _TYPES:
        return None

    def selected(mask: jax.Array, values: jax.Array) -> jax.Array:
        values = jnp.broadcast_to(values, result.shape)
        return lax.select(
            *primitives.varying_alike([mask.astype(bool), values, jnp.zeros_like(values)])
        )

    for mask, values in (eqn.invars, eqn.invars[::-1]):
        cast = graph.maker(graph.before(mask, _VIEWS), ops.convert_element_type)
        if cast is None or graph.constant(values) is not None:
            continue
        booleans = type_of(graph.before(cast.invars[0], _VIEWS))
        if booleans.dtype == np.bool_ and booleans.size == result.size:
            is_direct = cast.outvars[0] is mask
            return graph.rewrite(eqn, selected, [cast.invars[0] if is_direct else mask, values])
    return None
