"""Joins a plan for the CPU and one for devices in one program. Lowering keeps just one of them."""

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr, ShapedArray, ops
from jaxgather._compiler.chunks.budget import Options
from jaxgather._compiler.chunks.primitive import chosen
from jaxgather._core.dtypes import needs_x64
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.constructs import AnyJaxpr, nested_eqns, open_jaxpr, with_inner_rewritten
from jaxgather._tracing.inlining import CHUNKABLE

# The made-up platform tells our branches, which compute the same, from a user's, which may not.
_CPU = "cpu", "jaxgather"


def can_join(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` means the same in a branch, under every transformation."""
    borders = (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars)
    are_arrays = all(type(atom.aval) is ShapedArray for atom in borders)
    # A branch would be differentiated outside any scope of 64 bits that it holds.
    has_scope = not jax.enable_x64.value and needs_x64(types_in(nested_eqns(jaxpr)))
    return are_arrays and not has_scope and all(map(_compat.is_pure, jaxpr.eqns))


def as_function(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, which takes its constants as its first arguments."""
    unnamed = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=inputs, debug_info=unnamed)


def joined(like: Jaxpr, on_cpu: Jaxpr, on_devices: Jaxpr) -> Jaxpr:
    """A program with the inputs of `like`, which runs the plan for its platform."""
    # The branches are put into an empty call, since tracing them again would take as long as the
    # user's function did.
    with jax.disable_jit(False):
        first = dict.fromkeys(_CPU, lambda: 0)
        empty = jax.make_jaxpr(lambda: lax.platform_dependent(**first, default=lambda: 0))()
    *index, cond = empty.jaxpr.eqns
    # An input that is returned goes around the branches, so that JAX still knows it as one.
    made = {var for eqn in like.eqns for var in eqn.outvars}
    are_made = [isinstance(atom, Var) and atom in made for atom in like.outvars]
    functions = (as_function(plan) for plan in (on_cpu, on_devices))
    branches = tuple(
        ClosedJaxpr(x.replace(outvars=chosen(x.outvars, are_made)), ()) for x in functions
    )
    pairs = zip(like.outvars, are_made, strict=True)
    results = [Var(atom.aval) if is_made else atom for atom, is_made in pairs]
    cond = cond.replace(
        [*cond.invars, *like.constvars, *like.invars],
        chosen(results, are_made),
        params=cond.params | {"branches": branches},
        source_info=like.eqns[-1].source_info.replace(name_stack=cond.source_info.name_stack),
        effects=frozenset().union(*(branch.effects for branch in branches)),
    )
    return like.replace(eqns=[*index, cond], outvars=results, debug_info=like.debug_info)


def with_branches_taken(jaxpr: AnyJaxpr, on_cpu: bool) -> AnyJaxpr:
    """`jaxpr` with each joined pair in it, as from an inner `accelerate`, reduced to one plan."""
    body = open_jaxpr(jaxpr)
    if not any(map(_holds_pair, body.eqns)):
        return jaxpr

    def taken(eqn: JaxprEqn) -> JaxprEqn:
        if not is_pair(eqn):
            return with_inner_rewritten(eqn, lambda inner: with_branches_taken(inner, on_cpu))
        branch = with_branches_taken(open_jaxpr(eqn.params["branches"][not on_cpu]), on_cpu)
        params = {"jaxpr": branch, "options": Options()}
        return eqn.replace(eqn.invars[1:], primitive=CHUNKABLE, params=params)

    new = body.replace(eqns=[taken(eqn) if _holds_pair(eqn) else eqn for eqn in body.eqns])
    return new if body is jaxpr else jaxpr.replace(jaxpr=new)


def is_pair(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not ops.cond or eqn.params.get("branches_platforms") != (_CPU, None):
        return False
    return _compat.is_pure_and_plain(eqn) and not any(x.consts for x in eqn.params["branches"])


def _holds_pair(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not CHUNKABLE and eqn.primitive not in _compat.CONSTRUCTS:
        return False
    inner = (each for body in jaxprs_in_params(eqn.params) for each in body.eqns)
    return is_pair(eqn) or any(map(_holds_pair, inner))
