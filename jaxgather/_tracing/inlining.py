"""Inlines the calls of `jit` that would hide a site, or what stands next to one, from the rules."""

import collections
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var

from jaxgather import _compat
from jaxgather._compat import ops
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.sites import Atom, can_be_site

# `jnp.where`, `jnp.einsum` and the like are calls of up to about this many equations. A larger call
# with no site is not inlined if it is used more than once, since JAX then lowers it only once.
SMALL_CALL = 24
CHUNKABLE = Primitive("jaxgather_chunkable")  # the call whose rules are in `chunks/`

_JAX_FOLDER = str(Path(jax.__file__).parent)
_HOLDS_SITE: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def holds_site(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` has an equation that can be a site, also inside plain calls and `scan`s."""
    if jaxpr not in _HOLDS_SITE:
        _HOLDS_SITE[jaxpr] = any(map(_is_or_holds_site, jaxpr.eqns))
    return _HOLDS_SITE[jaxpr]


def _is_or_holds_site(eqn: JaxprEqn) -> bool:
    body = open_jaxpr(eqn.params["jaxpr"]) if eqn.primitive is ops.scan else plain_body(eqn)
    return can_be_site(eqn) or (body is not None and holds_site(body))


def inlined(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], list[Atom]]:
    """The equations and results of `jaxpr`, with its calls inlined."""
    eqns: list[JaxprEqn] = []
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return eqns, append_body(eqns, jaxpr, inputs, runs_once=True)


def append_body(
    eqns: list[JaxprEqn],
    body: Jaxpr,
    args: Sequence[Atom],
    call: JaxprEqn | None = None,
    is_copy: bool = False,
    runs_once: bool = False,
) -> list[Atom]:
    """Appends the equations of `body`, applied to `args`, to `eqns`, and returns their results.

    If `call` is given, the equations are attributed to it, as in `placed_at`.
    """
    names: dict[Var, Atom] = dict(zip([*body.constvars, *body.invars], args, strict=True))

    def renamed(atoms: Sequence[Atom]) -> list[Atom]:
        return [names[atom] if isinstance(atom, Var) else atom for atom in atoms]

    inners = list(map(plain_body, body.eqns))
    uses = collections.Counter(inners)
    for eqn, inner in zip(body.eqns, inners, strict=True):
        placed = eqn if call is None else placed_at(call, body, eqn)
        is_once = (runs_once and uses[inner] == 1) or eqn.primitive is CHUNKABLE
        if inner is not None and (is_once or len(inner.eqns) <= SMALL_CALL or holds_site(inner)):
            results = append_body(eqns, inner, renamed(eqn.invars), placed, True, is_once)
        else:
            fresh = [Var(var.aval) for var in eqn.outvars] if is_copy else eqn.outvars
            eqns.append(placed.replace(invars=renamed(eqn.invars), outvars=fresh))
            results = list(fresh)
        names.update(zip(eqn.outvars, results, strict=True))
    return renamed(body.outvars)


def is_jaxs_own(body: Jaxpr) -> bool:
    return _JAX_FOLDER + os.sep in (body.debug_info.func_src_info or "")


def placed_at(call: JaxprEqn, body: Jaxpr, eqn: JaxprEqn) -> JaxprEqn:
    """An equation of `body`, with the name stack and source line that it has under `call`."""
    # JAX traces a function such as `jnp.take` once, so its equations name only the first caller.
    source = call.source_info if is_jaxs_own(body) else eqn.source_info
    stack = call.source_info.name_stack
    if call.primitive is ops.jit:  # as lowering would, for profiles
        stack = stack.extend(f"jit({call.params['name']})")
    return eqn.replace(source_info=source.replace(name_stack=stack + eqn.source_info.name_stack))


def plain_body(eqn: JaxprEqn) -> Jaxpr | None:
    """The body of a call that can be inlined: no effects, consts, shardings, layouts or options."""
    if eqn.primitive is CHUNKABLE:
        return eqn.params["jaxpr"]
    if eqn.primitive is not ops.jit or eqn.effects or eqn.params["jaxpr"].consts:
        return None
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    options = (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
    if any(isinstance(s, jax.sharding.Sharding) for s in shardings) or any(options):
        return None
    body = params["jaxpr"].jaxpr
    return None if _compat.must_stay_a_call(eqn, body) else body
