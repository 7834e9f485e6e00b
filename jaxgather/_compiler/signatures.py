"""Cache keys for functions and for programs, so that equal layers of a model share a trace."""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import SourceInfo

from jaxgather._compat import ClosedJaxpr, ops
from jaxgather._compiler.checks import is_original
from jaxgather._compiler.graph import Graph
from jaxgather._core.inputs import Inputs
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.sites import Atom


def signature(fn: Callable[..., object], args: Sequence[Atom]) -> Hashable:
    """A key of `fn`'s code, closure and `args`, with each atom reduced to a number and a type."""
    numbers: dict[int, int] = {}

    def of(value: object) -> Hashable:
        if isinstance(value, Var | Literal | types.FunctionType):
            if id(value) in numbers:
                return numbers[id(value)]
            numbers[id(value)] = len(numbers)
        match value:
            case Var() | Literal():
                return value.aval
            case SourceInfo():
                return None
            case tuple() | list():
                return type(value), *map(of, value)
            case dict() | Inputs():
                return of(list(value.items()))
            case JaxprEqn():
                return (
                    value.primitive,
                    value.ctx,
                    *value.params.items(),
                    of([value.invars, value.outvars]),
                )
            case functools.partial():
                return of([value.func, value.args, value.keywords])
            case types.FunctionType():
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                return value.__code__, of([cells, value.__defaults__])
            case float() | np.ndarray():  # as bytes, NaN equals itself and the zeros differ
                return np.result_type(value), np.shape(value), np.asarray(value).tobytes()
        assert not isinstance(value, Graph), "its answers depend on which atoms it is asked about"
        return value

    return of([args, fn])


def structure_of(jaxpr: Jaxpr) -> Hashable:
    """A key that is equal for programs that differ only in their variables and source lines."""
    numbers: dict[Var, int] = {}

    def of_atom(atom: Any) -> Hashable:
        if isinstance(atom, Var):
            return numbers.setdefault(atom, len(numbers)), atom.aval
        return np.asarray(atom.val).tobytes(), atom.aval

    inputs = tuple(map(of_atom, (*jaxpr.constvars, *jaxpr.invars)))
    eqns = tuple(
        (eqn.primitive, _key_of_params(eqn), eqn.ctx, *map(of_atom, (*eqn.invars, *eqn.outvars)))
        for eqn in jaxpr.eqns
        if not is_original(eqn)  # these are new at each trace, and never run
    )
    return inputs, eqns, tuple(map(of_atom, jaxpr.outvars))


def _key_of_params(eqn: JaxprEqn) -> Hashable:
    """Leaves out custom derivative rules, which are new at each trace and never run by now."""
    is_custom = eqn.primitive in (ops.custom_jvp_call, ops.custom_vjp_call)
    names = ["call_jaxpr"] if is_custom else sorted(eqn.params)
    return tuple((name, _key_of_value(eqn.params[name])) for name in names)


def _key_of_value(value: object) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return structure_of(open_jaxpr(value)), *map(id, getattr(value, "consts", ()))
    if type(value) in (tuple, list):
        return tuple(map(_key_of_value, value))  # type: ignore[call-overload]
    if isinstance(value, float | complex | np.generic):
        return repr(value)  # NaN differs from itself, and -0.0 equals 0.0
    return value if isinstance(value, Hashable) else id(value)
