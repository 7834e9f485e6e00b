"""Inlines the calls of `jit` that would hide a site, or what stands next to one, from the rules."""

import weakref
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather._program.constructs import open_jaxpr
from jaxgather._program.sites import Atom, can_be_site

# `jnp.where`, `jnp.einsum` and the like are calls of up to about this many equations. A larger call
# with no site stays one, since JAX lowers it once however often it is used.
SMALL_CALL = 24

_JAX_FOLDER = str(Path(jax.__file__).parent)
_HOLDS_SITE: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def holds_site(jaxpr: Jaxpr) -> bool:
    """Whether it would have a site of its own once inlined, or a `scan` with one."""
    if jaxpr not in _HOLDS_SITE:
        _HOLDS_SITE[jaxpr] = any(map(_is_or_holds_site, jaxpr.eqns))
    return _HOLDS_SITE[jaxpr]


def _is_or_holds_site(eqn: JaxprEqn) -> bool:
    body = open_jaxpr(eqn.params["jaxpr"]) if eqn.primitive.name == "scan" else _plain_body(eqn)
    return can_be_site(eqn) or (body is not None and holds_site(body))


def inlined(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], list[Atom]]:
    """Its equations and results."""
    eqns: list[JaxprEqn] = []
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return eqns, append_body(eqns, jaxpr, inputs, None)


def append_body(
    eqns: list[JaxprEqn], body: Jaxpr, args: Sequence[Atom], call: JaxprEqn | None
) -> list[Atom]:
    """Appends `body` on `args` and returns its results. For a `call` it is a copy, placed there."""
    names: dict[Var, Atom] = dict(zip([*body.constvars, *body.invars], args, strict=True))

    def renamed(atoms: Sequence[Atom]) -> list[Atom]:
        return [names[atom] if isinstance(atom, Var) else atom for atom in atoms]

    for eqn in body.eqns:
        placed = eqn if call is None else placed_at(call, body, eqn)
        inner = _plain_body(eqn)
        if inner is not None and (len(inner.eqns) <= SMALL_CALL or holds_site(inner)):
            results = append_body(eqns, inner, renamed(eqn.invars), placed)
        else:
            fresh = eqn.outvars if call is None else [Var(var.aval) for var in eqn.outvars]
            eqns.append(placed.replace(invars=renamed(eqn.invars), outvars=fresh))
            results = list(fresh)
        names.update(zip(eqn.outvars, results, strict=True))
    return renamed(body.outvars)


def placed_at(call: JaxprEqn, body: Jaxpr, eqn: JaxprEqn) -> JaxprEqn:
    """An equation of `body`, with the name and source line that it has in this call."""
    # JAX traces a function such as `jnp.take` once, so its equations recall only the first caller.
    is_jaxs_own = _JAX_FOLDER in (body.debug_info.func_src_info or "")
    source = call.source_info if is_jaxs_own else eqn.source_info
    stack = call.source_info.name_stack + eqn.source_info.name_stack
    return eqn.replace(source_info=source.replace(name_stack=stack))


def _plain_body(eqn: JaxprEqn) -> Jaxpr | None:
    """The body of a `jit` that asks for nothing but to be run."""
    if eqn.primitive.name != "jit" or eqn.effects or eqn.params["jaxpr"].consts:
        return None
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    options = (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
    if any(isinstance(s, jax.sharding.Sharding) for s in shardings) or any(options):
        return None
    return params["jaxpr"].jaxpr
