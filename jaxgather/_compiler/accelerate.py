"""`accelerate`: runs a function through its planned jaxpr."""

import functools
import math
import types
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import jax
import numpy as np

from jaxgather import _compat
from jaxgather._backends import machine
from jaxgather._compat import ClosedJaxpr
from jaxgather._compiler.chunks import budget
from jaxgather._compiler.devices.plans import Plans
from jaxgather._compiler.flow import Boundary, Source
from jaxgather._compiler.planner import Planner
from jaxgather._compiler.rewrite.rules.loops import indexes_narrow_table
from jaxgather._core.notes import STORED, UNSEEN, Reader
from jaxgather._dispatch.choice import AS_PLAIN_JAX
from jaxgather._tracing import flax_nnx
from jaxgather._tracing.calls import TracedCall
from jaxgather._tracing.constructs import nested_eqns
from jaxgather._tracing.leaves import Leaves

P = ParamSpec("P")
R = TypeVar("R")

Arguments = tuple[tuple[object, ...], dict[str, object]]


Plan = Callable[[ClosedJaxpr], ClosedJaxpr]

KEPT_PLANNERS = 64
_MISSING = object()

# Keyed by jitted function and `chunk_bytes`, so that `accelerate(f)(x)` in a loop compiles once.
_COMPILED: weakref.WeakKeyDictionary[object, dict[float | None, Callable[..., Any]]] = (
    weakref.WeakKeyDictionary()
)


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R]: ...


@overload
def accelerate(fn: Callable[P, R], *, chunk_bytes: float | None = None) -> Callable[P, R]: ...
@overload
def accelerate(*, chunk_bytes: float | None = None) -> _Decorator: ...
def accelerate(fn: Any = _MISSING, *, chunk_bytes: float | None = None) -> Any:
    """`fn` with its gathers, scatters and sorts made faster, wherever the whole program gains.

    It plans through control flow, custom derivatives, solvers and sparse products. It computes once
    for each row what depends on that row alone, fuses lookups with their sums and maxima, and runs
    other work on many slots in generated loops or in chunks. `fn` must be pure, as for `jax.jit`.
    It is not compiled as a whole unless it was before, so put `jax.jit` inside or outside. With no
    `fn`, it returns a decorator.

    `chunk_bytes` is about the most memory that the values of one chunk may take. With it, nothing
    spends memory to gain time. By default a CPU chunks where that is faster, and other devices only
    where memory would run short. `math.inf` turns chunks off.
    """
    chunk_bytes = budget.checked(chunk_bytes)
    if fn is _MISSING:
        return functools.partial(accelerate, chunk_bytes=chunk_bytes)
    plan = functools.partial(default_plan, chunk_bytes=chunk_bytes)
    compiled = jitted_with_plan(fn, lambda _: plan)
    if compiled is not None:
        compiled = _COMPILED.setdefault(fn, {}).setdefault(chunk_bytes, compiled)
    return with_plan(fn, lambda _: plan, compiled)


def default_plan(jaxpr: ClosedJaxpr, chunk_bytes: float | None = None) -> ClosedJaxpr:
    options = budget.Options(chunk_bytes, bounds_memory=chunk_bytes not in (None, math.inf))
    planner = _planner(_compat.is_being_mapped(), _compat.mapped_size(), options)
    return planned_here(planner, jaxpr)


_planner = functools.lru_cache(KEPT_PLANNERS)(Planner)
_plans = functools.lru_cache(KEPT_PLANNERS)(Plans)


def planned_here(planner: Planner, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Plans a program for the current context: to run eagerly, or inside an enclosing trace."""
    if AS_PLAIN_JAX.value:
        return jaxpr
    is_eager = not _compat.is_being_compiled()
    on_cpu = machine.default_platform() == "cpu" if is_eager else None
    plans = _plans(planner, on_cpu, _compat.open_transformations())
    has_narrow_loop = is_eager and any(map(indexes_narrow_table, nested_eqns(jaxpr.jaxpr)))
    if is_eager and planner.options.chunk_bytes in (None, math.inf) and not has_narrow_loop:
        return plans.planned(jaxpr, None)
    sources = [
        Source(UNSEEN) if isinstance(value, _compat.Tracer) else Source(STORED, is_constant=True)
        for value in jaxpr.consts
    ]
    sources += [Source(UNSEEN)] * len(jaxpr.in_avals)
    return plans.planned(jaxpr, Boundary(tuple(sources), (Reader.MEMORY,) * len(jaxpr.out_avals)))


def jitted_with_plan(
    fn: object, plan_for: Callable[[Arguments], Plan]
) -> Callable[..., Any] | None:
    """If `fn` is jitted, a function jitted likewise whose body is planned. Otherwise None."""

    def with_plan_inside(body: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(body, updated=())
        def planned(*args: object, **kwargs: object) -> object:
            traced = TracedCall(lambda: body(*args, **kwargs))
            return traced.run(plan_for((args, kwargs))(traced.jaxpr))

        return planned

    return _compat.jitted_like(fn.compiled if isinstance(fn, _Jitted) else fn, with_plan_inside)


def with_plan(
    fn: Callable[P, R],
    plan_for: Callable[[Arguments], Plan],
    compiled: Callable[..., Any] | None = None,
) -> Callable[P, R]:
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    # An eager call of a jitted function should cost one dispatch, and no tracing.
    compiled = compiled or jitted_with_plan(fn, plan_for)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        if compiled is not None and _compat.is_eager():
            return compiled(*args, **kwargs)
        objects, names = flax_nnx.Objects((args, kwargs)), list(kwargs)
        try:
            # JAX's arrays go in as they are, so that a custom derivative may close over them.
            traced = _trace(fn, objects, names, is_traceable_numpy)
        except (TypeError, IndexError):
            if not any(map(is_concrete_mask, _arrays_of((args, kwargs)))):
                raise
            # The shape of `x[~mask]` depends on the mask's values. So try again, and evaluate
            # while tracing whatever depends only on masks.
            traced = _trace(_folding_constants(fn), objects, names, _is_array_but_no_mask)
        result, changes = traced.run(plan_for((args, kwargs))(traced.jaxpr))
        objects.apply(changes)
        return result

    return accelerated if compiled is None else _Jitted(accelerated, compiled)


class _Jitted:
    """An accelerated function with the methods of a jitted one.

    They are not attributes, which `jax.grad` and the like would copy to their own results.
    """

    __slots__ = "__dict__", "__weakref__", "_call", "compiled"

    def __init__(self, call: Callable[..., Any], compiled: Any) -> None:
        self._call, self.compiled = call, compiled
        functools.update_wrapper(self, vars(call)["__wrapped__"], updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<accelerated {vars(self)['__wrapped__']!r}>"

    def clear_cache(self) -> None:
        for jitted in (vars(self)["__wrapped__"], self.compiled):
            jitted.clear_cache()

    def __getattr__(self, name: str) -> Any:
        if name not in ("lower", "trace", "eval_shape"):
            raise AttributeError(f"an accelerated function has no attribute {name!r}")
        return getattr(self.compiled, name)


def _arrays_of(tree: object) -> list[jax.Array | np.ndarray]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray)]


def is_traceable_numpy(leaf: object) -> bool:
    if not isinstance(leaf, np.ndarray):
        return False
    if leaf.dtype.kind not in "iu":
        return leaf.dtype.kind not in "OSUMm"  # objects, strings and dates
    # Without x64, tracing would keep only the low 32 bits of a large index or hash.
    narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return narrow == leaf.dtype or np.array_equal(leaf.astype(narrow), leaf)


def is_concrete_mask(leaf: object) -> bool:
    is_concrete = isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, _compat.Tracer)
    return is_concrete and getattr(leaf, "dtype", None) == np.bool_


def _is_array_but_no_mask(leaf: object) -> bool:
    is_array = isinstance(leaf, jax.Array) or is_traceable_numpy(leaf)
    return is_array and not is_concrete_mask(leaf)


def _folding_constants(fn: Callable[P, R]) -> Callable[P, R]:
    def folding(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.ensure_compile_time_eval():
            return fn(*args, **kwargs)

    return folding


def _trace(
    fn: Callable[..., R],
    objects: flax_nnx.Objects,
    names: list[str],
    is_traced: Callable[[object], bool],
) -> TracedCall[tuple[R, dict[int, object]]]:
    """Traces `fn` on the arguments in `objects`. `names` gives the order of the keywords."""
    leaves = Leaves(objects.tree, is_traced)

    def with_tracers(*tracers: jax.Array) -> tuple[R, dict[int, object]]:
        args, kwargs = copy = objects.copied_into(leaves.merge(tracers))
        before = _arrays_of(flax_nnx.Objects(copy).tree)
        try:
            result = fn(*args, **{name: kwargs[name] for name in names})
        except Exception as error:
            if type(error).__name__ == "TraceContextError":  # Flax's, for a model in a closure
                error.add_note(
                    "jaxgather.accelerate traces fn, as jit does. Pass the model as an argument; "
                    'see "Models with state" in docs/api.md.'
                )
            raise
        if list(map(id, _arrays_of(flax_nnx.Objects(copy).tree))) != list(map(id, before)):
            raise ValueError(
                "fn changed one of its arguments in place, and accelerate cannot pass that on; "
                "return the new value"
            )
        return result, objects.changes()

    return TracedCall(with_tracers, leaves.arrays)
