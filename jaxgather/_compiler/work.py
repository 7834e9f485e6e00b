"""Estimates the arithmetic cost of an equation. The unit is the time to look up one element."""

import math

from jax.extend.core import JaxprEqn

from jaxgather._compat import ops
from jaxgather._compiler.regions.elementwise import is_elementwise
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.inlining import inlined
from jaxgather._tracing.sites import type_of

SLOW = ops.named("lgamma digamma erf_inv pow sin cos tan atan2 asin acos random_bits")
_COSTLY = ops.named(
    "div rem sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic",
    "tanh sinh cosh asinh acosh atanh atan erf erfc",
)
_PASSES = ops.named(  # each takes one pass over its operand
    "reduce reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor",
    "reduce_window reduce_window_sum reduce_window_max reduce_window_min argmax argmin",
    "cumsum cumprod cummax cummin cumlogsumexp sort top_k",
)


def arithmetic(eqn: JaxprEqn) -> float:
    """The cost of `eqn`. It is zero for cheap operations, which XLA fuses into its loads."""
    op, made = eqn.primitive, type_of(eqn.outvars[0]).size
    if op is ops.dot_general:
        shape, contracted = type_of(eqn.invars[0]).shape, eqn.params["dimension_numbers"][0][0]
        return made * math.prod(shape[d] for d in contracted) / 8
    if op is ops.custom_jvp_call:
        return sum(map(arithmetic, inlined(open_jaxpr(eqn.params["call_jaxpr"]))[0]))
    if op in SLOW or is_elementwise(eqn):
        return made * (32 if op in SLOW else 4 * (op in _COSTLY))
    return type_of(eqn.invars[0]).size if op in _PASSES else 0
