"""The primitive that holds a part of a program until lowering, which knows the platform.

It computes exactly what its body computes. So its rules transform the body, and never see a loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, new_jaxpr_eqn

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr, ShapedArray
from jaxgather._compiler.chunks.budget import Options
from jaxgather._compiler.compiled import run_compiled_if_eager
from jaxgather._compiler.graph import program_of
from jaxgather._tracing.binding import run_program
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.inlining import CHUNKABLE
from jaxgather._tracing.memo import planning
from jaxgather._tracing.sites import Atom

CHUNKABLE.multiple_results = True


def equation(eqns: Sequence[JaxprEqn], results: Sequence[Var], options: Options) -> JaxprEqn:
    """An equation of the primitive, with `eqns` as its body."""
    body = program_of(eqns, results)
    params = {"jaxpr": body, "options": options}
    inputs: list[Atom] = list(body.invars)
    context = _compat.without_attributes(eqns[0].ctx)  # or the whole body would inherit them
    return new_jaxpr_eqn(inputs, list(results), CHUNKABLE, params, body.effects, ctx=context)


def bind(body: Jaxpr, args: Sequence[Any], options: Options) -> list[jax.Array]:
    return CHUNKABLE.bind(*args, jaxpr=body, options=options)


@planning()
def traced(fn: Callable[..., Sequence[Any]], args: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr of `fn(*args)`, and the constants that it takes as its first arguments."""
    closed = jax.make_jaxpr(fn)(*args)
    return open_jaxpr(_compat.without_constants(closed)), list(closed.consts)


def chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def merged(flags: Sequence[bool], if_true: Sequence[Any], if_false: Sequence[Any]) -> list[Any]:
    sources = iter(if_false), iter(if_true)
    return [next(sources[flag]) for flag in flags]


def _run(*args: jax.Array, jaxpr: Jaxpr, options: Options) -> list[jax.Array]:
    with jax.disable_jit(False):
        return run_compiled_if_eager(_bind_again, ClosedJaxpr(jaxpr, ()), options, *args)


def _bind_again(program: ClosedJaxpr, options: Any, *args: jax.Array) -> list[jax.Array]:
    return bind(open_jaxpr(program), args, options)


def _abstract_eval(*_: ShapedArray, jaxpr: Jaxpr, **__: object) -> tuple[list[Any], object]:
    return [atom.aval for atom in jaxpr.outvars], jaxpr.effects


def _batch(
    mapped: _compat.MappedAxis,
    args: Sequence[jax.Array],
    dims: Sequence[int | None],
    jaxpr: Jaxpr,
    options: Options,
) -> tuple[list[jax.Array], list[int | None]]:
    are_mapped: list[bool] = []

    def each(*arrays: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        results = run_program(jaxpr, arrays)
        are_mapped.extend(map(_compat.is_mapped_here, results))
        return chosen(results, are_mapped), chosen(results, [not flag for flag in are_mapped])

    def for_all(*arrays: jax.Array) -> list[jax.Array]:
        return merged(are_mapped, *_compat.vmap_like(mapped, each, tuple(dims), (0, None))(*arrays))

    body, consts = traced(for_all, args)
    return bind(body, [*consts, *args], options), [0 if x else None for x in are_mapped]


def _pruned(eqn: JaxprEqn, kept: Sequence[bool]) -> tuple[list[bool], JaxprEqn | None]:
    """Prunes `eqn` to the `kept` results. Returns which inputs those need, and the new equation."""
    if not any(kept):
        return [False] * len(eqn.invars), None
    body, used = _compat.with_only_results(eqn.params["jaxpr"], kept)
    return used, eqn.replace(
        invars=chosen(eqn.invars, used),
        outvars=chosen(eqn.outvars, kept),
        params=eqn.params | {"jaxpr": body},
        effects=body.effects,
    )


def _check(_: object, *args: jax.Array, jaxpr: Jaxpr, **__: object) -> None:
    run_program(jaxpr, args)


CHUNKABLE.def_impl(_run)
CHUNKABLE.def_effectful_abstract_eval(_abstract_eval)
_compat.set_batching_rule(CHUNKABLE, _batch)
_compat.set_checkify_rule(CHUNKABLE, _check)
_compat.set_pruning_rules(CHUNKABLE, _pruned)
