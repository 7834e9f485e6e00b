"""Which equations treat each element by itself, and how they run at another shape."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from jaxgather import _compat
from jaxgather._compat import ops
from jaxgather._compiler.graph import traced_at
from jaxgather._compiler.primitives import Trait, has
from jaxgather._core.access import Shape
from jaxgather._tracing.binding import bind_equation, run_equations, value_of
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.inlining import inlined, is_jaxs_own
from jaxgather._tracing.sites import type_of

# By the rule of a `custom_jvp` call, since tracing a derivative takes a millisecond.
_VERDICTS: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()


def is_elementwise(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is an elementwise primitive, or a `custom_jvp` function of them, like `relu`.

    Its derivative must be elementwise too. Only JAX's own rules are traced to find that out, since
    a user's need not be able to run.
    """
    if eqn.primitive is not ops.custom_jvp_call:
        return has(eqn, Trait.ELEMENTWISE)
    rule = eqn.params["jvp_jaxpr_fun"]
    if (verdict := _VERDICTS.get(rule.f)) is None:
        verdict = _VERDICTS[rule.f] = _is_elementwise_call(eqn) and _has_elementwise_rule(eqn)
    return verdict


def _is_elementwise_call(call: JaxprEqn) -> bool:
    body, atoms = open_jaxpr(call.params["call_jaxpr"]), [*call.invars, *call.outvars]
    if not (call.invars and call.outvars and is_jaxs_own(body)) or call.params["symbolic_zeros"]:
        return False
    shape = type_of(call.outvars[0]).shape
    is_alike = len({type_of(atom).dtype for atom in call.invars}) == 1 and all(
        type_of(atom).shape == shape or (atom in call.invars and not type_of(atom).shape)
        for atom in atoms
    )
    return is_alike and _keeps_to(shape, body)


def _has_elementwise_rule(call: JaxprEqn) -> bool:
    if not jnp.issubdtype(type_of(call.invars[0]).dtype, jnp.inexact):
        return True
    shape = type_of(call.outvars[0]).shape
    return _compat.is_jaxs_own_rule(call.params["jvp_jaxpr_fun"]) and _keeps_to(
        shape, _derivative(call)
    )


def _keeps_to(shape: Shape, body: Jaxpr) -> bool:
    """Whether `body` only computes scalars, and elementwise on arrays of this shape."""

    def is_fine(eqn: JaxprEqn) -> bool:
        operands, results = ({type_of(x).shape for x in xs} for xs in (eqn.invars, eqn.outvars))
        if not operands | results <= {(), shape}:
            return False
        if eqn.primitive is ops.custom_jvp_call:
            return _is_elementwise_call(eqn)
        if eqn.primitive is ops.broadcast_in_dim:
            return operands == {()}
        return has(eqn, Trait.ELEMENTWISE) or operands | results == {()}

    return not body.constvars and all(map(is_fine, inlined(body)[0]))


def _derivative(call: JaxprEqn) -> Jaxpr:
    """From the operands and their tangents to the results and theirs."""
    count = len(call.invars)

    def both(*args: jax.Array) -> object:
        return jax.jvp(lambda *x: bind_equation(call, x), args[:count], args[count:])

    return traced_at(call, both, [*call.invars, *call.invars])


def bind_at_shape(
    old: Shape, new: Shape, eqn: JaxprEqn, operands: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """Binds an elementwise `eqn` with the shape `old` replaced by `new`."""
    if eqn.primitive is not ops.custom_jvp_call:
        params = {k: new if k == "shape" and x == old else x for k, x in eqn.params.items()}
        return bind_equation(eqn.replace(params=params), operands)

    def run(body: Jaxpr, *args: jax.Array) -> list[jax.Array]:
        (eqns, results), values = inlined(body), dict(zip(body.invars, args, strict=True))
        run_equations(eqns, values, functools.partial(bind_at_shape, old, new))
        return [value_of(values, atom) for atom in results]

    def jvp(primals: Any, tangents: Any) -> tuple[list[jax.Array], list[jax.Array]]:
        both = run(_derivative(eqn), *primals, *tangents)
        return both[: len(eqn.outvars)], both[len(eqn.outvars) :]

    call = jax.custom_jvp(functools.partial(run, open_jaxpr(eqn.params["call_jaxpr"])))
    call.defjvp(jvp)
    return call(*operands)
