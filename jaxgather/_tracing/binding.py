"""Binds equations again, each with the source line and the settings that it was traced under."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from jaxgather._compat import ClosedJaxpr
from jaxgather._core.dtypes import needs_x64, x64_if_needed


def types_in(eqns: Iterable[JaxprEqn]) -> Iterator[Any]:
    return (atom.aval for eqn in eqns for atom in (*eqn.invars, *eqn.outvars))


@contextlib.contextmanager
def in_context_of(eqn: JaxprEqn) -> Iterator[None]:
    """A context that gives traced equations the source line, names and settings of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
        x64_if_needed(types_in([eqn])),
    ):
        yield


def value_of(values: Mapping[Var, Any], atom: Var | Literal) -> Any:
    return values[atom] if isinstance(atom, Var) else atom.val


def bind_equation(eqn: JaxprEqn, operands: Sequence[object]) -> Sequence[jax.Array]:
    with in_context_of(eqn):
        made = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return made if eqn.primitive.multiple_results else [made]


def run_equations(
    eqns: Iterable[JaxprEqn],
    values: dict[Var, Any],
    bind: Callable[[JaxprEqn, list[Any]], Sequence[Any]] = bind_equation,
) -> dict[Var, Any]:
    """Adds the results of `eqns` to `values`."""
    for eqn in eqns:
        results = bind(eqn, [value_of(values, atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return values


def run_program(program: Jaxpr | ClosedJaxpr, args: Sequence[Any]) -> list[jax.Array]:
    closed = program if isinstance(program, ClosedJaxpr) else ClosedJaxpr(program, ())
    body = closed.jaxpr
    if not needs_x64(types_in(body.eqns)):
        return jaxpr_as_fun(closed)(*args)  # which frees each value after its last use
    values = dict(zip([*body.constvars, *body.invars], [*closed.consts, *args], strict=True))
    run_equations(body.eqns, values)
    return [value_of(values, atom) for atom in body.outvars]
