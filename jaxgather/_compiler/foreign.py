"""Looks into the primitives of other libraries that JAX lowers by tracing a function.

Such a primitive may have rules of its own for derivatives and `vmap`. So it stays whole until it is
lowered, and only then gives way to the very function that JAX would trace.
"""

import functools
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jaxgather import _compat
from jaxgather._compiler.graph import is_plain_array, traced_at
from jaxgather._compiler.loops.lookups import FEWEST_ELEMENTS, any_site, is_large
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.constructs import nested_eqns
from jaxgather._tracing.memo import per_equation
from jaxgather._tracing.sites import type_of


class Entered(NamedTuple):
    """Such a primitive's entry in the log."""

    eqn: JaxprEqn


def hides_lookups(eqn: JaxprEqn, copies: int = 1) -> bool:
    """Whether `eqn` is such a primitive on a CPU, and has a large gather or scatter inside."""
    body = body_of(eqn) if _compat.is_foreign(eqn.primitive) else None
    return body is not None and any(
        is_large(site, copies) if (site := any_site(x)) else hides_lookups(x, copies)
        for x in nested_eqns(body)
    )


def why_closed(eqn: JaxprEqn) -> str | None:
    """For a large one that was not entered and may hold lookups, the reason."""
    has_many = any(aval.size >= FEWEST_ELEMENTS for aval in types_in([eqn]) if is_plain_array(aval))
    if not (has_many and _compat.is_foreign(eqn.primitive)):
        return None
    if body_of(eqn) is None:
        return "its library does not lower it by a pure JAX function"
    return "it is entered only under accelerate, for this machine's CPU" * hides_lookups(eqn)


@per_equation
def body_of(eqn: JaxprEqn) -> Jaxpr | None:
    """What a CPU runs for `eqn`, if that is a pure function of plain arrays."""
    fn = _compat.function_behind(eqn.primitive, "cpu")
    if fn is None or eqn.effects or not all(map(is_plain_array, types_in([eqn]))):
        return None
    try:
        body = traced_at(eqn, functools.partial(fn, **eqn.params), eqn.invars)
    except Exception:  # Some rules only raise. JAX will, if the equation is still there by then.
        return None
    made, promised = ([(x.shape, x.dtype) for x in map(type_of, y.outvars)] for y in (body, eqn))
    return body if made == promised and not body.effects else None
