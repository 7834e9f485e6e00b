"""`accelerate`: runs a function through its rewritten jaxpr."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.interpreters.partial_eval import DynamicJaxprTracer

from jaxgather._rewrite import rewritten
from jaxgather._split import Split
from jaxgather._tracing import TracedCall

P = ParamSpec("P")
R = TypeVar("R")

_STATE_REMEDY = (
    "Pass the state in as an argument and return its new value. With Flax NNX, call nnx.split "
    "outside the accelerated function, nnx.merge(..., copy=True) and nnx.state inside it, and "
    'nnx.update after it; docs/api.md has the recipe under "Models with state".'
)


def accelerate(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn` with its gathers and scatter-adds replaced by jaxgather's, under `implementation=None`.

    It reaches into `jit`, `scan`, `cond`, `while_loop`, `remat`, `shard_map` and custom
    derivatives. `fn` must be pure, as for `jax.jit`, and is traced at every call. It is not
    compiled as a whole unless it was before, so put `jax.jit` inside or outside.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        call = Split((args, kwargs), _can_trace)
        try:
            traced = _trace(fn, call)
        except (TypeError, IndexError):
            # The shape of `x[mask]` depends on the mask's values, so try again with them in view.
            if not any(map(_is_concrete_mask, call.arrays)):
                raise
            call = Split((args, kwargs), lambda x: _can_trace(x) and not _is_concrete_mask(x))
            traced = _trace(fn, call)
        # Outside a compiled function, the calls of `jit` are what makes anything compiled.
        staging = any(isinstance(array, DynamicJaxprTracer) for array in call.arrays)
        return traced.run(rewritten(traced.jaxpr, inline_calls=staging))

    return accelerated


def _can_trace(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray):
        return isinstance(leaf, jax.Array)
    if leaf.dtype.kind not in "iu":
        return leaf.dtype.kind not in "OSUMm"  # objects, strings and dates
    # Without x64, tracing would keep only the low 32 bits of a large index or hash.
    narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return narrow == leaf.dtype or np.array_equal(leaf.astype(narrow), leaf)


def _is_concrete_mask(array: Any) -> bool:
    return array.dtype == np.bool_ and not isinstance(array, jax.core.Tracer)


def _trace(fn: Callable[..., Any], call: Split) -> TracedCall:
    def with_tracers(*tracers: jax.Array) -> Any:
        args, kwargs = copy = call.merge(tracers)
        before = _arrays_of(copy)
        try:
            result = fn(*args, **kwargs)
        except Exception as error:
            if type(error).__name__ == "TraceContextError":  # Flax's, for a model in a closure
                error.add_note(f"jaxgather.accelerate traces fn, as jit does. {_STATE_REMEDY}")
            raise
        if list(map(id, _arrays_of(copy))) != list(map(id, before)):
            raise ValueError(
                "fn changed one of its arguments in place, as Dropout and BatchNorm do in Flax "
                f"NNX, and accelerate cannot pass that on. {_STATE_REMEDY}"
            )
        return result

    return TracedCall(with_tracers, call.arrays)


def _arrays_of(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray)]
