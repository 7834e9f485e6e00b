"""`accelerate`: runs a function through its rewritten jaxpr."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.interpreters.partial_eval import DynamicJaxprTracer

from jaxgather._rewrite import rewritten
from jaxgather._split import Split

P = ParamSpec("P")
R = TypeVar("R")

_MOST_TRACES = 64


def accelerate(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn` with its gathers and scatter-adds replaced by jaxgather's, under `implementation=None`.

    It reaches into `jit`, `scan`, `cond`, `while_loop`, `remat`, `shard_map` and custom
    derivatives. `fn` must be pure, as for `jax.jit`, and is traced once for each set of array
    types and other arguments. It is not compiled as a whole unless it was before, so put
    `jax.jit` inside or outside.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    traces: dict[Any, _Traced] = {}

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        call = Split((args, kwargs))
        key = _key_of(call)
        traced = traces.pop(key, None) or _Traced(fn, call)
        if key is not None and traced.is_reusable:
            traces[key] = traced  # last, as the most recently used
            for stale in list(traces)[:-_MOST_TRACES]:
                traces.pop(stale, None)
        return traced.run(call.arrays)

    return accelerated


def _key_of(call: Split) -> Any:
    """What a trace depends on, or None if that cannot be hashed."""
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    others = tuple(
        (type(x), repr(x) if isinstance(x, float | np.generic) else x) for x in call.others
    )
    settings = tuple(jax.config.values.values()), jax.sharding.get_abstract_mesh()
    key = call.structure, others, tuple(map(jax.typeof, call.arrays)), repr(settings)
    try:
        hash(key)
    except TypeError:
        return None
    return key


class _Traced:
    def __init__(self, fn: Callable[..., Any], call: Split) -> None:
        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = call.merge(arrays)
            self.result = Split(fn(*args, **kwargs))
            after = Split((args, kwargs)).arrays
            if len(after) != len(arrays) or any(
                a is not b for a, b in zip(after, arrays, strict=True)
            ):
                raise ValueError(
                    "fn changed one of its arguments in place, which accelerate cannot pass on; "
                    "return the new state, or accelerate only the loss function"
                )
            outputs, self.result.arrays = self.result.arrays, []
            return outputs

        self.jaxpr = jax.make_jaxpr(flat)(*call.arrays)
        self.is_reusable = not any(isinstance(c, jax.core.Tracer) for c in self.jaxpr.consts)

    def run(self, arrays: list[Any]) -> Any:
        # Outside a compiled function, the calls of `jit` are what makes anything compiled.
        staging = any(isinstance(array, DynamicJaxprTracer) for array in arrays)
        closed = rewritten(self.jaxpr, inline_calls=staging)
        return self.result.merge(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arrays))
