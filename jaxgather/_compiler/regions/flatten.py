"""Opens the calls and branches of a program that would hide an axis."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr, ops
from jaxgather._compiler.graph import Graph, renamed
from jaxgather._core.primitives import varying_alike
from jaxgather._tracing.binding import bind_equation, in_context_of, value_of
from jaxgather._tracing.constructs import called_body, open_jaxpr
from jaxgather._tracing.inlining import CHUNKABLE, append_body, placed_at, plain_body
from jaxgather._tracing.sites import Atom, type_of


def flattened(
    eqns: Sequence[JaxprEqn], names: dict[Var, Atom] | None = None
) -> tuple[list[JaxprEqn], dict[Var, Atom]]:
    """`eqns` with their calls inlined, and a map from each call's results to their replacements.

    Custom derivatives are lost, since they are calls too.
    """
    flat: list[JaxprEqn] = []
    names = {} if names is None else names
    for eqn in eqns:
        args, body = renamed(names, eqn.invars), opened_body(eqn)
        if body is None:
            flat += _with_transpose_apart(eqn if args == eqn.invars else eqn.replace(invars=args))
            continue
        if eqn.params.get("differentiated") and eqn.params.get("prevent_cse"):
            args = [_behind_barrier(flat, eqn, atom) for atom in args]
        copy: list[JaxprEqn] = []
        results = append_body(copy, body, args, eqn, is_copy=True)
        inner, inner_names = flattened(copy)
        flat += inner
        names.update(zip(eqn.outvars, renamed(inner_names, results), strict=True))
    return flat, names


def opened_body(eqn: JaxprEqn) -> Jaxpr | None:
    if eqn.primitive in (ops.jit, CHUNKABLE):
        return plain_body(eqn)
    body = None if eqn.primitive is ops.shard_map else called_body(eqn)
    if body is None or body.constvars or _compat.must_stay_a_call(eqn, body):
        return None
    return body if _compat.is_pure_and_plain(eqn) else None


def _with_transpose_apart(eqn: JaxprEqn) -> list[JaxprEqn]:
    """Splits a `reshape` that also transposes, as in the derivative of a product, into the two."""
    order = eqn.params["dimensions"] if eqn.primitive is ops.reshape else None
    if order is None or list(order) == sorted(order):
        return [eqn]

    def apart(array: jax.Array, *_sizes: jax.Array) -> jax.Array:
        return lax.transpose(array, order).reshape(type_of(eqn.outvars[0]).shape)

    rewrite = Graph([], []).rewrite(eqn, apart, eqn.invars)
    return rewrite.eqns if rewrite else [eqn]


def _behind_barrier(eqns: list[JaxprEqn], remat: JaxprEqn, atom: Atom) -> Atom:
    """Adds a barrier, so XLA cannot merge `jax.checkpoint`'s recomputation with the original."""
    if not isinstance(atom, Var):
        return atom
    made = Var(atom.aval)
    barrier = lax.optimization_barrier_p
    eqns.append(remat.replace([atom], [made], barrier, params={}, effects=frozenset()))
    return made


def run_flat(
    program: ClosedJaxpr,
    args: Sequence[jax.Array],
    matters: Callable[[JaxprEqn], bool],
    call: JaxprEqn | None = None,
) -> list[jax.Array]:
    """Runs `program`, inlining each call or `cond` for which `matters` is true."""
    body = open_jaxpr(program)
    consts = getattr(program, "consts", ())
    values: dict[Var, Any] = dict(
        zip([*body.constvars, *body.invars], [*consts, *args], strict=True)
    )

    def read(atoms: Sequence[Any]) -> list[jax.Array]:
        return [value_of(values, atom) for atom in atoms]

    for own in body.eqns:
        eqn = own if call is None else placed_at(call, body, own)
        operands, inner = read(eqn.invars), _called_program(eqn)
        results: Sequence[jax.Array]
        if inner is not None and matters(eqn):
            results = run_flat(inner, operands, matters, eqn)
        elif is_plain_cond(eqn) and matters(eqn):
            results = all_branches(eqn, *operands, matters=matters)
        else:
            results = bind_equation(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(body.outvars)


def all_branches(
    cond: JaxprEqn,
    which: jax.Array,
    *args: jax.Array,
    matters: Callable[[JaxprEqn], bool] = lambda _: False,
) -> list[jax.Array]:
    """Runs every branch, and selects the results, as under `vmap`."""
    each = [run_flat(branch, args, matters, cond) for branch in cond.params["branches"]]
    with in_context_of(cond):
        return [
            lax.select_n(*varying_alike([which, *map(jnp.asarray, cases)]))
            for cases in zip(*each, strict=True)
        ]


def _called_program(eqn: JaxprEqn) -> Any:
    """The program that `eqn` calls, with its constants. None for `shard_map`, whose axes differ."""
    body = None if eqn.primitive is ops.shard_map else called_body(eqn)
    held = (value for value in eqn.params.values() if getattr(value, "jaxpr", value) is body)
    return None if body is None else next(held)


def is_plain_cond(eqn: JaxprEqn) -> bool:
    return eqn.primitive is ops.cond and not (eqn.effects or eqn.params.get("branches_platforms"))
