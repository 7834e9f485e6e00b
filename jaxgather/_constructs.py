"""The constructs of JAX that a rewrite may enter, and where each keeps its inner programs.

Any other equation is left whole. It may hold a Pallas kernel, a reducer or some other program in
which our primitives cannot run.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

from jaxgather import _compat
from jaxgather._tracing import TracedCall

# From a jaxpr, open or closed, to one of the same kind and type; the same object if unchanged.
Rewrite = Callable[[Any], Any]
# From the value of a parameter to that value with its programs rewritten.
Enter = Callable[[Any, Rewrite], Any]


def with_inner_rewritten(eqn: JaxprEqn, rewrite: Rewrite) -> JaxprEqn:
    """`eqn` itself if nothing inside it changed."""
    params = _entered(eqn.params, _PRIMITIVES.get(eqn.primitive.name, {}), rewrite)
    return eqn if params is eqn.params else eqn.replace(params=params)


def _entered(params: dict[str, Any], ways: dict[str, Enter], rewrite: Rewrite) -> dict[str, Any]:
    entered = {
        name: enter(params[name], rewrite)
        for name, enter in ways.items()
        if params.get(name) is not None
    }
    unchanged = all(value is params[name] for name, value in entered.items())
    return params if unchanged else {**params, **entered}


def _jaxpr(jaxpr: Any, rewrite: Rewrite) -> Any:
    return rewrite(jaxpr)


def _jaxprs(jaxprs: tuple[Any, ...], rewrite: Rewrite) -> tuple[Any, ...]:
    changed = tuple(map(rewrite, jaxprs))
    return jaxprs if all(a is b for a, b in zip(changed, jaxprs, strict=True)) else changed


def _traced(traced: jax.stages.Traced, rewrite: Rewrite) -> jax.stages.Traced:
    jaxpr = rewrite(traced.jaxpr)
    return traced if jaxpr is traced.jaxpr else _compat.with_jaxpr(traced, jaxpr)


# The rules of a custom derivative run only when it is differentiated, so they are rewritten then.
def _rule(rule: Callable[..., Any], rewrite: Rewrite) -> Callable[..., Any]:
    @functools.wraps(rule, updated=())
    def rewriting(*args: Any) -> Any:
        call = TracedCall(lambda: rule(*args))
        return call.run(rewrite(call.jaxpr))

    return rewriting


def _rules(rules: tuple[Callable[..., Any], ...], rewrite: Rewrite) -> tuple[Any, ...]:
    return tuple(_rule(rule, rewrite) for rule in rules)


def _backward_rule(wrapped: linear_util.WrappedFun, rewrite: Rewrite) -> linear_util.WrappedFun:
    if _compat.takes_accumulators(wrapped):
        return wrapped
    rule = _rule(wrapped.call_wrapped, rewrite)
    return linear_util.wrap_init(rule, debug_info=wrapped.debug_info)


def _jaxpr_thunk(wrapped: linear_util.WrappedFun, rewrite: Rewrite) -> linear_util.WrappedFun:
    def rewriting(*args: Any) -> Any:
        jaxpr, *rest = wrapped.call_wrapped(*args)
        return rewrite(jaxpr), *rest

    return linear_util.wrap_init(rewriting, debug_info=wrapped.debug_info)


def _hijax(held: Any, rewrite: Rewrite) -> Any:
    construct = _compat.Hijax(held)
    params = _entered(construct.params, _HIJAX.get(construct.name, {}), rewrite)
    return held if params is construct.params else construct.with_params(params)


_PRIMITIVES: dict[str, dict[str, Enter]] = {
    "jit": {"jaxpr": _jaxpr},
    "call": {"call_jaxpr": _jaxpr},
    "closed_call": {"call_jaxpr": _jaxpr},
    "eval_jaxpr": {"call_jaxpr": _jaxpr, "jaxpr": _jaxpr},
    "scan": {"jaxpr": _jaxpr},
    "while": {"cond_jaxpr": _jaxpr, "body_jaxpr": _jaxpr},
    "cond": {"branches": _jaxprs},
    "remat2": {"jaxpr": _jaxpr},
    "shard_map": {"jaxpr": _jaxpr},
    "custom_jvp_call": {"call_jaxpr": _jaxpr, "jvp_jaxpr_fun": _jaxpr_thunk},
    "custom_vjp_call": {
        "call_jaxpr": _jaxpr,
        "fwd_jaxpr_thunk": _jaxpr_thunk,
        "bwd": _backward_rule,
    },
    "remat_opt": {"fwd_jaxpr": _jaxpr},
    "custom_vmap_call": {"call": _jaxpr},
    "linear_call": {"callee": _jaxpr},
    "call_hi_primitive": {"_prim": _hijax},
}

# What the same constructs become under jax_scan3, jax_remat3, jax_custom_jvp3 and jax_custom_vjp3.
_HIJAX: dict[str, dict[str, Enter]] = {
    "Scan3": {"jaxpr": _jaxpr},
    "RematTraced": {"jaxpr": _jaxpr},
    "CustomJVPTraced": {"traced": _traced, "jvp_rule": _rule, "jvp_fun": _rule},
    "CustomVJPTraced": {"traced": _traced, "fwd": _rule, "bwd": _rule, "remat_rules": _rules},
    "OptRemat": {"orig": _hijax, "traced_fwd": _traced},
    "VmapOf": {"prim": _hijax},
}
