"""Replaces the gathers and scatter-adds of a jaxpr, at any depth, with our primitives."""

import weakref
from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxgather import _compat
from jaxgather._api.arguments import as_fill, as_mode
from jaxgather._api.lax import gather_geometry, scatter_geometry
from jaxgather._compat import ClosedJaxpr, ShapedArray
from jaxgather._core import primitives, specs
from jaxgather._core.access import Access, Fill, Output
from jaxgather._core.dtypes import bit_width
from jaxgather._core.job import Job, Role
from jaxgather._program.constructs import AnyJaxpr, with_inner_rewritten

# JAX caches compilations by the identity of a jaxpr, so each is rewritten once, and the result
# lives as long as JAX keeps the original. None means that nothing changed: an entry that held its
# own key would never be freed.
_DONE: dict[bool, weakref.WeakKeyDictionary[object, Jaxpr | ClosedJaxpr | None]] = {
    inline_calls: weakref.WeakKeyDictionary() for inline_calls in (False, True)
}


def rewritten(jaxpr: AnyJaxpr, inline_calls: bool = True) -> AnyJaxpr:
    """`inline_calls` inlines each `jit` that holds a gather, so that lowering sees its inputs."""
    done = _DONE[inline_calls]
    if jaxpr not in done:
        done[jaxpr] = _rewrite(jaxpr, inline_calls)
    return cast(AnyJaxpr, done[jaxpr] or jaxpr)


def _rewrite(jaxpr: Jaxpr | ClosedJaxpr, inline_calls: bool) -> Jaxpr | ClosedJaxpr | None:
    if not isinstance(jaxpr, Jaxpr):
        inner = rewritten(jaxpr.jaxpr, inline_calls)
        return None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    replaced = [_rewrite_equation(eqn) for eqn in jaxpr.eqns]
    if all(new is old for new, old in zip(replaced, jaxpr.eqns, strict=True)):
        return None
    eqns: list[JaxprEqn] = []
    for new, old in zip(replaced, jaxpr.eqns, strict=True):
        eqns += _inlined(new) if inline_calls and new is not old and _is_plain_call(new) else [new]
    return jaxpr.replace(eqns=eqns)


def _rewrite_equation(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive in (lax.gather_p, lax.scatter_add_p):
        return _ours(eqn)
    return with_inner_rewritten(eqn, rewritten)


def _ours(eqn: JaxprEqn) -> JaxprEqn:
    avals = [cast(ShapedArray, var.aval) for var in eqn.invars]
    params, dtype, shapes = eqn.params, avals[0].dtype, [aval.shape for aval in avals]
    gathers = eqn.primitive is lax.gather_p
    supported = jnp.issubdtype(dtype, jnp.number) or (gathers and dtype == jnp.bool_)
    if (
        not supported
        or bit_width(avals[1].dtype) < 8
        or params["mode"] == lax.GatherScatterMode.ONE_HOT
    ):
        return eqn
    result = cast(ShapedArray, eqn.outvars[0].aval)
    if _has_pending_sum(result) or any(map(_has_pending_sum, avals)):
        return eqn

    mode, numbers = as_mode(params["mode"], "fill"), params["dimension_numbers"]
    output: Output = "dense" if gathers else "table"
    if gathers:
        geometry = gather_geometry(shapes[0], shapes[1], numbers, params["slice_sizes"])
    else:
        geometry = scatter_geometry(shapes[0], shapes[1], shapes[2], numbers)
    access = Access(
        *geometry,
        mode=mode,
        fill=as_fill(params["fill_value"], dtype, mode) if gathers else Fill(),
        unique_indices=bool(params["unique_indices"]),
        indices_are_sorted=bool(params["indices_are_sorted"]),
    )
    job = Job(output, dtype, access)
    roles: tuple[Role, ...] = ("table", "indices") if gathers else ("base", "indices", "dense")
    return eqn.replace(
        primitive=primitives.PRIMITIVES[output],
        params=primitives.parameters(job, roles, specs.sharding_to_match(result)),
    )


def _has_pending_sum(aval: ShapedArray) -> bool:
    kinds = (aval.sharding.spec, aval.manual_axis_type)
    return any(kind.unreduced or kind.reduced for kind in kinds)


def _is_plain_call(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "jit" or eqn.effects:
        return False
    params, body = eqn.params, eqn.params["jaxpr"]
    results = body.jaxpr.outvars
    made = {id(var) for inner in body.eqns for var in inner.outvars}
    return (
        not body.consts
        and not any(
            isinstance(s, jax.sharding.Sharding)
            for s in (*params["in_shardings"], *params["out_shardings"])
        )
        and not any(
            (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
        )
        and len({id(var) for var in results} & made) == len(results)
    )


def _inlined(call: JaxprEqn) -> Iterator[JaxprEqn]:
    body = call.params["jaxpr"].jaxpr
    names: dict[Var, Var | Literal] = dict(zip(body.invars, call.invars, strict=True))
    names |= {
        v: out
        for v, out in zip(body.outvars, call.outvars, strict=True)
        if not _compat.is_unused(out)
    }
    for eqn in body.eqns:
        stack = call.source_info.name_stack + eqn.source_info.name_stack
        yield eqn.replace(
            invars=[names[v] if isinstance(v, Var) else v for v in eqn.invars],
            outvars=[names.setdefault(v, Var(v.aval)) for v in eqn.outvars],
            source_info=eqn.source_info.replace(name_stack=stack),
        )
