"""Compiles once for eager calls that trace to the same program.

A user's loss or optimizer must be traced at every call, since its closure may have changed. JAX
would take each trace for a new program.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr
from jaxgather._compiler.signatures import structure_of
from jaxgather._tracing.constructs import open_jaxpr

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
        self._key = structure_of(open_jaxpr(self.program))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and self._key == other._key
