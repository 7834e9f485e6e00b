"""Rewrites the inner programs of those JAX constructs (calls, loops, ...) known to be safe.

Any other equation is left whole. It may hold a Pallas kernel, a reducer or some other program in
which our primitives cannot run.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr, Holder, Params, Wrapped, ops
from jaxgather._tracing.calls import TracedCall

AnyJaxpr = TypeVar("AnyJaxpr", bound=Jaxpr | ClosedJaxpr)


class Rewrite(Protocol):
    def __call__(self, jaxpr: AnyJaxpr, /) -> AnyJaxpr:
        """A jaxpr of the same type, or the same object if nothing changed."""


Rule = Callable[..., object]
# Takes the value of a parameter, and returns it with its programs rewritten.
Enter = Callable[[Any, Rewrite], object]


def nested_eqns(jaxpr: Jaxpr, seen: set[Jaxpr] | None = None) -> Iterator[JaxprEqn]:
    """The equations of `jaxpr` and of every program in it, each program once."""
    seen = set() if seen is None else seen
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            if inner not in seen:
                seen.add(inner)
                yield from nested_eqns(inner, seen)


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def called_body(eqn: JaxprEqn) -> Jaxpr | None:
    """The program that `eqn` runs once on its operands, if it is a call that XLA will inline."""
    holders = _compat.CONSTRUCTS.get(eqn.primitive)
    if holders is None or eqn.primitive in (ops.scan, ops.while_, ops.cond):
        return None
    for name, holder in holders.items():
        if holder is Holder.JAXPR and eqn.params.get(name) is not None:
            body = open_jaxpr(eqn.params[name])
            fits = (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars))
            return body if fits else None
    return None


def is_stacked(outer: Var | Literal, inner: Var | Literal) -> bool:
    """Whether an input or a result of a `scan` has an axis for the steps."""
    return len(getattr(outer.aval, "shape", ())) > len(getattr(inner.aval, "shape", ()))


def is_plain_scan(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a `scan` of known, nonzero length with results and no effects or consts."""
    if eqn.primitive is not ops.scan or eqn.effects or not isinstance(eqn.params["length"], int):
        return False
    return (
        bool(eqn.outvars and eqn.params["length"]) and not open_jaxpr(eqn.params["jaxpr"]).constvars
    )


def carry_count(scan: JaxprEqn) -> int:
    body = open_jaxpr(scan.params["jaxpr"])
    return len(body.outvars) - sum(map(is_stacked, scan.outvars, body.outvars))


def first_carry(scan: JaxprEqn) -> int:
    """The position of the first carry among the inputs of `scan`. The constants come before it."""
    body = open_jaxpr(scan.params["jaxpr"])
    return len(body.invars) - sum(map(is_stacked, scan.invars, body.invars)) - carry_count(scan)


def scan_like(scan: JaxprEqn, step: Callable[..., Any], carry: Any, xs: Any) -> tuple[Any, Any]:
    """`lax.scan` with the length, direction and unrolling of the equation `scan`."""
    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    return jax.lax.scan(step, carry, xs, **options)


def with_inner_rewritten(eqn: JaxprEqn, rewrite: Rewrite) -> JaxprEqn:
    """`eqn` with `rewrite` applied to the programs it holds, or the same object if none changed."""
    params = _entered(eqn.params, _compat.programs_held(eqn), rewrite)
    return eqn if params is eqn.params else eqn.replace(params=dict(params))


def _entered(params: Params, holders: dict[str, Holder], rewrite: Rewrite) -> Params:
    entered = {
        name: _ENTER_BY_HOLDER[holder](params[name], rewrite)
        for name, holder in holders.items()
        if params.get(name) is not None
    }
    unchanged = all(value is params[name] for name, value in entered.items())
    return params if unchanged else {**params, **entered}


def _jaxpr(jaxpr: AnyJaxpr, rewrite: Rewrite) -> AnyJaxpr:
    return rewrite(jaxpr)


def _jaxprs(held: Any, rewrite: Rewrite) -> object:
    if not isinstance(held, tuple):
        return rewrite(held) if isinstance(held, Jaxpr | ClosedJaxpr) else held
    changed = [_jaxprs(part, rewrite) for part in held]
    is_same = all(a is b for a, b in zip(changed, held, strict=True))
    return held if is_same else getattr(held, "_make", tuple)(changed)


def _traced(traced: jax.stages.Traced, rewrite: Rewrite) -> jax.stages.Traced:
    jaxpr = rewrite(traced.jaxpr)
    return traced if jaxpr is traced.jaxpr else _compat.with_jaxpr(traced, jaxpr)


# The rules of a custom derivative run only when it is differentiated, so they are rewritten then.
def _rule(rule: Rule, rewrite: Rewrite) -> Rule:
    @functools.wraps(rule, updated=())
    def rewriting(*args: object) -> object:
        call = TracedCall(lambda: rule(*args))
        return call.run(rewrite(call.jaxpr))

    return rewriting


def _rules(rules: tuple[Rule, ...], rewrite: Rewrite) -> tuple[Rule, ...]:
    return tuple(_rule(rule, rewrite) for rule in rules)


def _backward_rule(wrapped: Wrapped, rewrite: Rewrite) -> Wrapped:
    if _compat.takes_accumulators(wrapped):
        return wrapped
    rule = _rule(wrapped.call_wrapped, rewrite)
    return _compat.wrapped_like(wrapped, rule)


def _jaxpr_thunk(wrapped: Wrapped, rewrite: Rewrite) -> Wrapped:
    def rewriting(*args: object) -> object:
        jaxpr, *rest = wrapped.call_wrapped(*args)
        return rewrite(jaxpr), *rest

    return _compat.wrapped_like(wrapped, rewriting)


def _hijax(held: object, rewrite: Rewrite) -> object:
    construct = _compat.Hijax(held)
    before = construct.params
    params = _entered(before, _compat.HIJAX_CONSTRUCTS.get(construct.name, {}), rewrite)
    return held if params is before else construct.with_params(params)


_ENTER_BY_HOLDER: dict[Holder, Enter] = {
    Holder.JAXPR: _jaxpr,
    Holder.JAXPRS: _jaxprs,
    Holder.TRACED: _traced,
    Holder.RULE: _rule,
    Holder.RULES: _rules,
    Holder.BACKWARD_RULE: _backward_rule,
    Holder.JAXPR_THUNK: _jaxpr_thunk,
    Holder.HIJAX: _hijax,
}
