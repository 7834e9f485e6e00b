"""Compiles once for eager calls that trace to the same program.

A user's loss or optimizer must be traced at every call, since its closure may have changed. JAX
would take each trace for a new program.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr, ops
from jaxgather._program.checks import is_original
from jaxgather._program.constructs import open_jaxpr

Result = TypeVar("Result")

KEPT_PROGRAMS = 64


def run_compiled_if_eager(
    run: Callable[..., Result], program: ClosedJaxpr, static: Hashable, *arrays: object
) -> Result:
    """Calls `run(program, static, *arrays)`, under a cached `jit` if the call is eager.

    The `arrays` include the program's constants.
    """
    if not _compat.is_eager():
        return run(program, static, *arrays)
    return _jitted(run, _Structure(program), static)(*arrays)


@functools.lru_cache(KEPT_PROGRAMS)
def _jitted(run: Callable[..., Any], structure: "_Structure", static: Hashable) -> Any:
    return jax.jit(functools.partial(run, structure.program, static))


class _Structure:
    """A cache key that is equal for programs that differ only in constants and source lines."""

    def __init__(self, program: ClosedJaxpr) -> None:
        self.program = _compat.without_constants(program)
        self._key = _key_of(open_jaxpr(self.program))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and self._key == other._key


def _key_of(jaxpr: Jaxpr) -> Hashable:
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
    """Leaves out custom derivative rules, which are new at each trace and never run eagerly."""
    is_custom = eqn.primitive in (ops.custom_jvp_call, ops.custom_vjp_call)
    names = ["call_jaxpr"] if is_custom else sorted(eqn.params)
    return tuple((name, _key_of_value(eqn.params[name])) for name in names)


def _key_of_value(value: object) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _key_of(open_jaxpr(value)), *map(id, getattr(value, "consts", ()))
    if type(value) in (tuple, list):
        return tuple(map(_key_of_value, value))  # type: ignore[call-overload]
    if isinstance(value, float | complex | np.generic):
        return repr(value)  # NaN differs from itself, and -0.0 equals 0.0
    return value if isinstance(value, Hashable) else id(value)
