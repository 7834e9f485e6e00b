"""Makes the passes over a large program quick: they share what they find out about an equation."""

import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from jax.extend.core import JaxprEqn

from jaxgather import _compat
from jaxgather._compat import ops
from jaxgather._core.primitives import PRIMITIVES

T = TypeVar("T")

# Their parameters can be hashed, and equal layers have equal ones.
_WITH_PLAIN_PARAMETERS = {*ops.exported, *PRIMITIVES.values()} - {
    *_compat.CONSTRUCTS,
    ops.custom_lin,
}

_facts: contextvars.ContextVar[dict[Hashable, Any] | None] = contextvars.ContextVar(
    "facts", default=None
)


@contextlib.contextmanager
def planning() -> Iterator[None]:
    """A context for passes over a program, in which nothing runs on a device.

    It also pauses Python's garbage collector. The passes make millions of small objects, and almost
    no cycles, and looking for cycles among them took two fifths of their time.
    """
    if _facts.get() is not None:
        yield
        return
    token, collects = _facts.set({}), gc.isenabled()
    if collects:
        gc.disable()
    try:
        yield
    finally:
        _facts.reset(token)
        if collects:
            gc.enable()


def once(key: Hashable, find: Callable[[], T]) -> T:
    """`find()`, or under `planning` what an earlier call with an equal key found."""
    if (facts := _facts.get()) is None:
        return find()
    if (known := facts.get(key)) is None:
        known = facts[key] = (find(),)
    return known[0]


def per_equation(fn: Callable[[JaxprEqn], T]) -> Callable[[JaxprEqn], T]:
    """Under `planning`, `fn` runs once for each equation. Callers must not change its result."""
    return _remembered(fn, is_shared=False)


def per_kind(fn: Callable[[JaxprEqn], T]) -> Callable[[JaxprEqn], T]:
    """The same for an `fn` that only depends on the primitive, parameters, context and types.

    It then runs once for all the layers of a model.
    """
    return _remembered(fn, is_shared=True)


def _remembered(fn: Callable[[JaxprEqn], T], is_shared: bool) -> Callable[[JaxprEqn], T]:
    @functools.wraps(fn)
    def remembered(eqn: JaxprEqn) -> T:
        if (facts := _facts.get()) is None:
            return fn(eqn)
        records: Any = facts.get(id(eqn))
        if records is None:
            # The equation is kept, so that no other gets its `id`.
            records = facts[id(eqn)] = {}, facts.setdefault(_kind_of(eqn), {}), eqn
        own, of_its_kind, _ = records
        known: dict[object, T] = of_its_kind if is_shared else own
        if fn not in known:
            known[fn] = fn(eqn)
        return known[fn]

    return remembered


def _kind_of(eqn: JaxprEqn) -> Hashable:
    if eqn.primitive not in _WITH_PLAIN_PARAMETERS:
        return object()
    types = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    return eqn.primitive, eqn.ctx, len(eqn.invars), *eqn.params.items(), *types
