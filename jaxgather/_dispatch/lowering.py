"""The lowering rules of our primitives: each looks around, asks for the choice and emits it."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
from jax.extend.mlir import ir
from jax.sharding import NamedSharding

from jaxgather import _compat
from jaxgather._backends import places
from jaxgather._backends.platforms import native_backend
from jaxgather._compat import Equation, ShapedArray
from jaxgather._core import compact, primitives, specs
from jaxgather._core.access import Output
from jaxgather._core.inputs import Inputs, Role, Typed, with_roles
from jaxgather._core.job import Job
from jaxgather._core.notes import STORED, Reader
from jaxgather._dispatch import local
from jaxgather._dispatch.choice import Choice, Target, choose
from jaxgather._sharding import per_shard
from jaxgather._sharding.split import split_of

# `explain` listens here.
observer: contextvars.ContextVar[Callable[[Job, Inputs[Typed], Choice], None] | None]
observer = contextvars.ContextVar("observer", default=None)


def register() -> None:
    for output, primitive in primitives.PRIMITIVES.items():
        _compat.set_lowering_rule(primitive, functools.partial(_lower, output))
        _compat.set_partitioning_rule(primitive, functools.partial(_partition, output))
    _compat.set_lowering_rule(compact.PRIMITIVE, _lower_compact)


def _chosen(target: Target, job: Job, inputs: Inputs[jax.Array]) -> Choice:
    choice = choose(job, inputs, target)
    if notify := observer.get():
        notify(job, inputs, choice)
    return choice


def _run(target: Target, job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    choice = _chosen(target, job, inputs)
    if choice.why_xla and job.access.implementation is None and not target.false_hints_are_harmless:
        job = job.with_access(job.access.without_hints())
    return choice.backend.run(job, inputs, choice.candidate)


def _run_on_mesh(
    target: Target, job: Job, inputs: Inputs[jax.Array], result: NamedSharding
) -> jax.Array:
    run = functools.partial(_run, target)
    if _compat.jax_partitions():
        return per_shard.run_without_partitioner(job, inputs, result, run)
    avals = inputs.map(jax.typeof)
    how = split_of(job, avals, result)
    resharded = job.access.implementation != "ffi" and how.needs_resharding(avals, result)
    if job.access.is_static and not job.access.is_empty and not resharded:
        return per_shard.run_split(how, inputs, result, run)
    target = dataclasses.replace(target, needs_resharding=resharded)

    def run_whole(*flat: jax.Array) -> jax.Array:
        return _run(target, job, with_roles(inputs.roles, flat))

    return jax.sharding.auto_axes(run_whole, out_sharding=result)(*inputs.flat)


def _target_of(equation: Equation) -> Target:
    mesh = specs.explicit_mesh([equation.result.sharding])
    explicit = 1 if mesh is None else math.prod(mesh.shape[name] for name in mesh.explicit_axes)
    in_host_memory = any(aval.memory_space == jax.memory.Space.Host for aval in equation.inputs)
    return Target(
        equation.platforms[0],
        is_exported=equation.is_exported,
        is_auto_sharded=equation.device_count > explicit,
        false_hints_are_harmless=all(
            native_backend(platform).false_hints_are_harmless for platform in equation.platforms
        ),
        is_offloaded=in_host_memory or _compat.is_offloaded(),
    )


def _lower(
    output: Output, equation: Equation, *args: ir.Value, **params: object
) -> Sequence[ir.Value]:
    job, values = primitives.unpack(output, args, params)
    avals = with_roles(values.roles, equation.inputs)
    job = local.with_notes_completed(job, values, equation)
    if values.base is not None and local.is_zeros(values.base, equation):
        values, avals = values.replace(base=None), avals.replace(base=None)
    target, sharding = _target_of(equation), equation.result.sharding
    mesh = specs.explicit_mesh([sharding])

    def run_on(platform: str, *flat: jax.Array) -> jax.Array:
        inputs = with_roles(values.roles, flat)
        there = dataclasses.replace(target, platform=platform)
        if mesh is None:
            return _run(there, job, inputs)
        with jax.sharding.use_abstract_mesh(mesh):
            return _run_on_mesh(there, job, inputs, sharding)

    with jax.enable_x64() if places.needs_int64(job.access) else contextlib.nullcontext():
        return _emit(equation, job, run_on, values, avals)


def _lower_compact(
    equation: Equation, *args: ir.Value, job: Job, roles: tuple[Role, ...]
) -> Sequence[ir.Value]:
    values, avals = with_roles(roles, args), with_roles(roles, equation.inputs)
    # A sort fuses with nothing. It also needs all the slots, so every device runs the whole job.
    job = job.with_notes(producers=values.map(lambda _: STORED), readers=Reader.MEMORY)
    target = dataclasses.replace(_target_of(equation), is_auto_sharded=False)

    def run_on(platform: str, *flat: jax.Array) -> Sequence[jax.Array]:
        inputs = with_roles(roles, flat)
        choice = _chosen(dataclasses.replace(target, platform=platform), job, inputs)
        return choice.backend.run_compact(job, inputs, choice.candidate)

    return _emit(equation, job, run_on, values, avals)


def _emit(
    equation: Equation,
    job: Job,
    run_on: Callable[..., jax.Array | Sequence[jax.Array]],
    values: Inputs[ir.Value],
    avals: Inputs[ShapedArray],
) -> Sequence[ir.Value]:
    """Lowers `run_on(platform, *arrays)`."""
    platforms = equation.platforms

    def run(*flat: jax.Array) -> jax.Array | Sequence[jax.Array]:
        # Only an export has several platforms, and by default it takes XLA on all of them.
        if len(platforms) == 1 or job.access.implementation != "ffi":
            return run_on(platforms[0], *flat)
        return jax.lax.platform_dependent(
            *flat, **{p: functools.partial(run_on, p) for p in platforms}
        )

    # Weak types and the varying axes of a `shard_map` matter only while tracing, so drop them.
    plain = [ShapedArray(aval.shape, aval.dtype, sharding=aval.sharding) for aval in avals.flat]
    return equation.emit(run, values.flat, plain)


def _partition(
    output: Output, result: ShapedArray, *args: jax.Array, **params: object
) -> jax.Array:
    job, inputs = primitives.unpack(output, args, params)
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), result.sharding.spec)
    return per_shard.run_without_partitioner(job, inputs, sharding, primitives.bind)
