"""Sinks the cast of a table to each of its readers, even into calls and control flow.

JAX hoists the cast in Flax's `Embed` out of a `scan`, and the cast would then store a copy of the
whole table. Once it is next to a gather, the planner can cast only the gathered rows.
"""

from typing import Any, cast

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._tracing import inlining
from jaxgather._tracing.constructs import AnyJaxpr, first_carry, open_jaxpr, with_inner_rewritten
from jaxgather._tracing.sites import Atom, type_of

_WITH_BODIES = ops.named("jit remat2 scan cond shard_map")
_COMMUTES_WITH_CAST = ops.named("slice dynamic_slice stop_gradient pvary")


def with_casts_at_readers(jaxpr: Jaxpr, tables: set[Var]) -> Jaxpr:
    casts: dict[Atom, JaxprEqn] = {}  # the casts of tables, by their results
    tables, eqns = set(tables), []
    inlined, results = inlining.inlined(jaxpr)
    for eqn in inlined:
        op, first = eqn.primitive, next(iter(eqn.invars), None)
        if op in _COMMUTES_WITH_CAST and isinstance(first, Var) and first in casts:
            (table,) = casts[first].invars
            part = Var(type_of(eqn.outvars[0]).update(dtype=type_of(table).dtype))
            eqns.append(eqn.replace(invars=[table, *eqn.invars[1:]], outvars=[part]))
            tables.add(part)
            eqn, first = casts[first].replace(invars=[part], outvars=eqn.outvars), part
        elif op in _WITH_BODIES:
            eqn = _with_casts_inside(eqn, tables, casts)

        own = {x: Var(x.aval) for x in eqn.invars if isinstance(x, Var) and x in casts}
        eqns += [casts[var].replace(outvars=[copy]) for var, copy in own.items()]
        eqns.append(
            eqn.replace(invars=[own.get(x, x) if isinstance(x, Var) else x for x in eqn.invars])
        )
        if isinstance(first, Var) and first in tables:
            if eqn.primitive is ops.convert_element_type:
                casts[eqn.outvars[0]] = eqn
            elif op in _COMMUTES_WITH_CAST:
                tables.add(eqn.outvars[0])
    return jaxpr.replace(eqns=eqns, outvars=results, debug_info=jaxpr.debug_info)


def _with_casts_inside(eqn: JaxprEqn, tables: set[Var], casts: dict[Atom, JaxprEqn]) -> JaxprEqn:
    """Rewrites `eqn` to take the tables before their casts, and to cast them inside its body."""
    count = first_carry(eqn) if eqn.primitive is ops.scan else len(eqn.invars)
    read = {n: x for n, x in enumerate(eqn.invars[:count]) if isinstance(x, Var)}
    moved = {n: casts[x] for n, x in read.items() if x in casts}
    passed = [n for n, x in read.items() if x in tables]
    if not moved and not passed:
        return eqn

    def rewrite(inner: AnyJaxpr) -> AnyJaxpr:
        body = open_jaxpr(inner)
        skipped = len(eqn.invars) - len(body.invars)  # a `cond`'s index
        inputs, first = list(body.invars), []
        for n, outer in moved.items():
            narrow = inputs[n - skipped]
            wide = inputs[n - skipped] = Var(
                type_of(narrow).update(dtype=type_of(outer.invars[0]).dtype)
            )
            # The body may have another mesh, so the cast loses its sharding and takes the body's
            # context.
            in_body: dict[str, Any] = {
                "params": outer.params | {"sharding": None},
                "ctx": next(iter(body.eqns), outer).ctx,
            }
            first.append(outer.replace(invars=[wide], outvars=[narrow], **in_body))
        opened = body.replace(invars=inputs, eqns=[*first, *body.eqns], debug_info=body.debug_info)
        new = with_casts_at_readers(opened, {inputs[n - skipped] for n in (*moved, *passed)})
        return cast(AnyJaxpr, new) if body is inner else inner.replace(jaxpr=new)

    operands = [moved[n].invars[0] if n in moved else x for n, x in enumerate(eqn.invars)]
    return with_inner_rewritten(eqn, rewrite).replace(invars=operands)
