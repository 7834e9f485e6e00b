"""Keeps the rules from joining equations whose contexts differ, such as their XLA metadata.

A rewrite is traced in one context. So while the rules run, each value that passes from one context
to another goes through a *border*: an identity that no rule looks through.
"""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Primitive, Var

from jaxgather._compiler.graph import renamed
from jaxgather._tracing.sites import Atom

BORDER = Primitive("jaxgather_border")


def with_borders(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    contexts = {var: eqn.ctx for eqn in eqns for var in eqn.outvars}
    crossed: dict[object, dict[Var, Atom]] = {eqn.ctx: {} for eqn in eqns}
    if len(crossed) < 2:
        return eqns
    bordered = []
    for eqn in eqns:
        names = crossed[eqn.ctx]
        for x in eqn.invars:
            if isinstance(x, Var) and contexts.get(x, eqn.ctx) != eqn.ctx and x not in names:
                names[x] = inside = Var(x.aval)
                bordered.append(eqn.replace([x], [inside], BORDER, {}, frozenset()))
        bordered.append(eqn.replace(invars=renamed(names, eqn.invars)))
    return bordered


def without_borders(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    names = {eqn.outvars[0]: eqn.invars[0] for eqn in eqns if eqn.primitive is BORDER}
    kept = (eqn for eqn in eqns if eqn.primitive is not BORDER)
    return [eqn.replace(invars=renamed(names, eqn.invars)) if names else eqn for eqn in kept]
