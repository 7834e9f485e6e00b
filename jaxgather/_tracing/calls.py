"""Traces one call of a Python function, so that a changed jaxpr can run in its place."""

import gc
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import jax
import numpy as np
from jax.extend import core

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr
from jaxgather._tracing.binding import run_program
from jaxgather._tracing.leaves import Leaves

Result = TypeVar("Result")


class TracedCall(Generic[Result]):
    """`fn(*arrays)` as a jaxpr. It is valid for this call only, so it must not be cached."""

    def __init__(self, fn: Callable[..., Result], arrays: Sequence[object] = ()) -> None:
        def flat(*tracers: jax.Array) -> list[jax.Array]:
            self._result: Leaves[Result] = Leaves(fn(*tracers), _compat.is_traced_here)
            for part in (self._result.structure, *self._result.others):
                _refuse_hidden_tracer(part)
            outputs, self._result.arrays = self._result.arrays, []
            return outputs

        self._arrays = arrays
        self.jaxpr = jax.make_jaxpr(flat)(*arrays)

    def run(self, jaxpr: ClosedJaxpr) -> Result:
        """The call's result, computed by `jaxpr` in place of `self.jaxpr`."""
        return self._result.merge(run_program(jaxpr, self._arrays))


def _refuse_hidden_tracer(root: object) -> None:
    """Raises if `root` holds a tracer, which would leak: the user gets `root` as it is."""
    waiting = [root]
    seen: dict[int, object] = {}  # keeps the objects alive, so that no id is reused
    while waiting:
        value = waiting.pop()
        if _compat.is_traced_here(value):
            is_static_field = isinstance(root, jax.tree_util.PyTreeDef)
            holder = "a static field" if is_static_field else f"a {type(root).__name__}"
            raise TypeError(
                f"fn returned an array inside {holder}, where JAX cannot reach it; return arrays "
                "as the leaves of a pytree, such as a tuple, a dict or a class registered with "
                "jax.tree_util.register_dataclass"
            )
        if id(value) not in seen:
            seen[id(value)] = value
            waiting += _parts_of(value)


def _parts_of(value: object) -> Iterable[object]:
    """The objects that `value` refers to, except via modules, frames and other global state."""
    if isinstance(value, types.FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value.node_data(), *value.children()
    if isinstance(value, type):
        return vars(value).values() if "<locals>" in value.__qualname__ else ()
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    ends = (types.ModuleType, types.FrameType, core.Jaxpr, ClosedJaxpr, jax.Array, _compat.Tracer)
    return () if isinstance(value, ends) else gc.get_referents(value)
