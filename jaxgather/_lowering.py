"""The lowering rule of all three primitives: reads the setting, asks for the choice, emits it."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxgather import _compat, _native, _producers, _sharding, _xla
from jaxgather._access import Arrays, Job, with_roles
from jaxgather._choice import Choice, Setting, choose, is_static

# `explain` listens here.
observer: contextvars.ContextVar[Callable[[Job, Arrays[Any], Choice], None] | None]
observer = contextvars.ContextVar("observer", default=None)


def _free_devices(axis_context: Any) -> int:
    """How many devices share the values here, so not counting the axes of a `shard_map`."""
    if isinstance(axis_context, mlir.ShardingContext):
        return axis_context.num_devices
    sizes = axis_context.mesh.shape.items()
    return math.prod(size for name, size in sizes if name not in axis_context.manual_axes)


def _run(job: Job, arrays: Arrays[Any], setting: Setting) -> jax.Array:
    choice = choose(job, arrays, setting)
    if notify := observer.get():
        notify(job, arrays, choice)
    if choice.backend is None:
        return _xla.run(job, arrays)
    return _native.run(job, arrays, choice.backend, choice.words)


def _run_on_mesh(job: Job, arrays: Arrays[Any], result: Any, setting: Setting) -> jax.Array:
    if _compat.jax_partitions():
        return _sharding.run_without_partitioner(
            job, arrays, result, lambda j, a: _run(j, a, setting)
        )
    avals = with_roles(arrays.roles, [jax.typeof(array) for array in arrays.flat])
    how = _sharding.split(job, avals, result)
    resharded = job.access.implementation != "ffi" and how.moves_more(avals, result)
    if is_static(job) and not job.access.is_empty and not resharded:
        return _sharding.run_split(how, arrays, result, lambda j, a: _run(j, a, setting))
    setting = dataclasses.replace(setting, resharded=resharded)
    whole = jax.sharding.auto_axes(lambda a: _run(job, a, setting), out_sharding=result)
    return whole(arrays)


def lower(ctx: Any, job: Job, values: Arrays[Any]) -> Sequence[Any]:
    module, (result,) = ctx.module_context, ctx.avals_out
    avals = with_roles(values.roles, ctx.avals_in)
    if values.base is not None and _producers.is_zeros(values.base, module.symbol_table):
        values, avals = values._replace(base=None), avals._replace(base=None)

    mesh = _sharding.explicit_mesh([result.sharding])
    explicit = 1 if mesh is None else math.prod(mesh.shape[name] for name in mesh.explicit_axes)
    platforms = ctx.platforms or module.platforms
    if "cuda" in platforms and job.access.implementation is None:
        # The hints may be false, and would make XLA's scatter drop its atomics.
        access = job.access.replace(unique_indices=False, indices_are_sorted=False)
        job = dataclasses.replace(job, access=access)
    is_sparse = values.operand is not None and is_static(job) and job.access.density < 1
    in_loop = _producers.is_in_loop()
    producer = _producers.fusible_producer(values.operand, module, in_loop) if is_sparse else None
    setting = Setting(
        platforms[0],
        exporting=module.lowering_parameters.for_export,
        auto_sharded=_free_devices(module.axis_context) > explicit,
        producer=producer,
        in_loop=in_loop,
        on_host=_compat.is_offloaded()
        or any(aval.memory_space == jax.memory.Space.Host for aval in avals.flat),
    )

    def run_on(platform: str, *flat: jax.Array) -> jax.Array:
        arrays = with_roles(values.roles, flat)
        there = dataclasses.replace(setting, platform=platform)
        if mesh is None:
            return _run(job, arrays, there)
        with jax.sharding.use_abstract_mesh(mesh):
            return _run_on_mesh(job, arrays, result.sharding, there)

    def run(*flat: jax.Array) -> jax.Array:
        # Only an export has several platforms, and by default it takes XLA on all of them.
        if len(platforms) == 1 or job.access.implementation != "ffi":
            return run_on(platforms[0], *flat)
        return jax.lax.platform_dependent(
            *flat, **{p: functools.partial(run_on, p) for p in platforms}
        )

    # Weak types and the varying axes of a `shard_map` have done their work by now.
    plain = [
        jax.core.ShapedArray(aval.shape, aval.dtype, sharding=aval.sharding) for aval in avals.flat
    ]
    with jax.enable_x64() if _xla.needs_int64(job.access) else contextlib.nullcontext():
        return mlir.lower_fun(run, multiple_results=False)(
            ctx.replace(avals_in=plain), *values.flat
        )
