"""Joins a plan for the CPU and one for devices in one program. Lowering keeps just one of them."""

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr, ShapedArray, ops
from jaxgather._program.chunks.budget import Options
from jaxgather._program.constructs import AnyJaxpr, open_jaxpr, with_inner_rewritten
from jaxgather._program.graph import program_of
from jaxgather._program.inlining import CHUNKABLE

_PLATFORMS = ("cpu",), None  # as `lax.platform_dependent(cpu=..., default=...)` records them


def can_join(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` means the same in a branch, under every transformation."""
    borders = (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars)
    are_arrays = all(type(atom.aval) is ShapedArray for atom in borders)
    return are_arrays and all(map(_compat.is_pure_and_plain, jaxpr.eqns))


def as_function(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, which takes its constants as its first arguments."""
    return program_of(jaxpr.eqns, jaxpr.outvars, [*jaxpr.constvars, *jaxpr.invars])


def joined(like: Jaxpr, on_cpu: Jaxpr, on_devices: Jaxpr) -> Jaxpr:
    """A program with the inputs of `like`, which runs the plan for its platform."""
    # The branches are put into an empty call, since tracing them again would take as long as the
    # user's function did.
    with jax.disable_jit(False):
        empty = jax.make_jaxpr(lambda: lax.platform_dependent(cpu=lambda: 0, default=lambda: 0))()
    *index, cond = empty.jaxpr.eqns
    branches = tuple(ClosedJaxpr(as_function(plan), ()) for plan in (on_cpu, on_devices))
    results = [Var(atom.aval) for atom in like.outvars]
    cond = cond.replace(
        [*cond.invars, *like.constvars, *like.invars],
        results,
        params=cond.params | {"branches": branches},
        effects=frozenset().union(*(branch.effects for branch in branches)),
    )
    return like.replace(eqns=[*index, cond], outvars=results, debug_info=like.debug_info)


def with_branches_taken(jaxpr: AnyJaxpr, on_cpu: bool) -> AnyJaxpr:
    """`jaxpr` with each joined pair in it, as from an inner `accelerate`, reduced to one plan."""
    body = open_jaxpr(jaxpr)
    if not any(map(_holds_pair, body.eqns)):
        return jaxpr

    def taken(eqn: JaxprEqn) -> JaxprEqn:
        if not _is_pair(eqn):
            return with_inner_rewritten(eqn, lambda inner: with_branches_taken(inner, on_cpu))
        branch = with_branches_taken(open_jaxpr(eqn.params["branches"][not on_cpu]), on_cpu)
        params = {"jaxpr": branch, "options": Options()}
        return eqn.replace(eqn.invars[1:], primitive=CHUNKABLE, params=params)

    new = body.replace(eqns=[taken(eqn) if _holds_pair(eqn) else eqn for eqn in body.eqns])
    return new if body is jaxpr else jaxpr.replace(jaxpr=new)


def _is_pair(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not ops.cond or eqn.params.get("branches_platforms") != _PLATFORMS:
        return False
    return _compat.is_pure_and_plain(eqn) and not any(x.consts for x in eqn.params["branches"])


def _holds_pair(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not CHUNKABLE and eqn.primitive not in _compat.CONSTRUCTS:
        return False
    inner = (each for body in jaxprs_in_params(eqn.params) for each in body.eqns)
    return _is_pair(eqn) or any(map(_holds_pair, inner))
