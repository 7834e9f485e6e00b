"""Traces one call of a Python function, so that a changed jaxpr can run in its place."""

import gc
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jaxgather import _compat
from jaxgather._split import Split

# The search for hidden tracers stops at these, which would lead it through the whole process.
_NOT_SEARCHED = (types.ModuleType, types.FrameType, type, Jaxpr, ClosedJaxpr, jax.Array)


class TracedCall:
    """`fn(*arrays)` as a jaxpr. It holds for this call only, so it must not be cached."""

    def __init__(self, fn: Callable[..., Any], arrays: Sequence[Any] = ()) -> None:
        def flat(*tracers: jax.Array) -> list[jax.Array]:
            self._result = Split(fn(*tracers), _is_traced_here)
            for part in (self._result.structure, *self._result.others):
                _refuse_hidden_tracer(part)
            outputs, self._result.arrays = self._result.arrays, []
            return outputs

        self._arrays = arrays
        self.jaxpr = jax.make_jaxpr(flat)(*arrays)

    def run(self, jaxpr: ClosedJaxpr) -> Any:
        """The call's result, computed by `jaxpr` in place of `self.jaxpr`."""
        return self._result.merge(jaxpr_as_fun(jaxpr)(*self._arrays))


def _is_traced_here(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and _compat.is_of_current_trace(value)


def _refuse_hidden_tracer(root: Any) -> None:
    """`root` is returned to the user as it is, so a tracer inside it would leak."""
    waiting, seen = [root], set()
    while waiting:
        value = waiting.pop()
        if _is_traced_here(value):
            is_static_field = isinstance(root, jax.tree_util.PyTreeDef)
            holder = "a static field" if is_static_field else f"a {type(root).__name__}"
            raise TypeError(
                f"fn returned an array inside {holder}, where JAX cannot reach it; return arrays "
                "as the leaves of a pytree, such as a tuple, a dict or a class registered with "
                "jax.tree_util.register_dataclass"
            )
        if id(value) in seen or isinstance(value, (*_NOT_SEARCHED, jax.core.Tracer)):
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):  # all but its globals
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        else:
            waiting += gc.get_referents(value)
