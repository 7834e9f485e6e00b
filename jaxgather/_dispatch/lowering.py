"""The lowering rules of our primitives: each completes the notes, chooses a kernel and emits it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
from jax.extend.mlir import ir
from jax.sharding import NamedSharding

from jaxgather import _compat
from jaxgather._backends import gates, places
from jaxgather._backends.platforms import native_backend
from jaxgather._compat import Equation, ShapedArray
from jaxgather._core import compact, primitives, specs
from jaxgather._core.access import Output
from jaxgather._core.dtypes import x64_if_needed
from jaxgather._core.inputs import Inputs, Role, with_roles
from jaxgather._core.job import Job
from jaxgather._core.notes import STORED, Reader
from jaxgather._dispatch import local, log, processes, reuse, running
from jaxgather._dispatch.choice import Target
from jaxgather._sharding import automatic, explicit


def register() -> None:
    for output, primitive in primitives.PRIMITIVES.items():
        _compat.set_lowering_rule(primitive, functools.partial(_lower, output))
        _compat.set_partitioning_rule(primitive, functools.partial(_partition, output))
    _compat.set_lowering_rule(compact.PRIMITIVE, _lower_compact)


def _target_of(equation: Equation) -> Target:
    mesh = specs.explicit_mesh([equation.result.sharding])
    explicit_devices = (
        1 if mesh is None else math.prod(mesh.shape[name] for name in mesh.explicit_axes)
    )
    is_auto_sharded = equation.device_count > explicit_devices
    in_host_memory = any(aval.memory_space == jax.memory.Space.Host for aval in equation.inputs)
    is_shared = equation.device_groups.size > 1 and not equation.is_exported
    if spans_processes := is_shared and jax.process_count() > 1:
        processes.check_alike(equation.platforms[0])
    return Target(
        equation.platforms[0],
        is_exported=equation.is_exported,
        is_auto_sharded=is_auto_sharded,
        why_unsplit=_why_unsplit(equation) if is_auto_sharded else "",
        device_groups=tuple(map(tuple, equation.device_groups.tolist())),
        false_hints_are_harmless=all(
            native_backend(platform).false_hints_are_harmless for platform in equation.platforms
        ),
        is_offloaded=in_host_memory or _compat.is_offloaded(),
        spans_processes=spans_processes,
    )


def _why_unsplit(equation: Equation) -> str:
    return "an export cannot hold a split call" if equation.is_exported else automatic.obstacle()


def _lower(
    output: Output, equation: Equation, *args: ir.Value, **params: object
) -> Sequence[ir.Value]:
    job, values = primitives.unpack(output, args, params)
    avals = with_roles(values.roles, equation.plain_inputs)
    job = local.with_notes_completed(job, values, equation)
    if values.base is not None and local.is_zeros(values.base, equation):
        values, avals = values.replace(base=None), avals.replace(base=None)
    target, sharding = _target_of(equation), equation.result.sharding
    mesh = specs.explicit_mesh([sharding])
    if target.is_auto_sharded:
        job = job.with_notes(device_count=equation.device_count)

    def run_on(platform: str, *flat: jax.Array) -> jax.Array:
        plain, inputs, factor = gates.with_nan_fills(job, with_roles(values.roles, flat))
        on_platform = dataclasses.replace(target, platform=platform)
        if mesh is None:
            result = running.run(on_platform, plain, inputs)
        else:
            with jax.sharding.use_abstract_mesh(mesh):
                result = running.run_on_mesh(on_platform, plain, inputs, sharding)
        return result if factor is None else result * factor

    results = _emit(equation, job, target, run_on, values, avals)
    return reuse.with_repeats_merged(results, values.flat) if target.is_auto_sharded else results


def _lower_compact(
    equation: Equation, *args: ir.Value, job: Job, roles: tuple[Role, ...]
) -> Sequence[ir.Value]:
    values, avals = with_roles(roles, args), with_roles(roles, equation.plain_inputs)
    # A sort fuses with nothing. It also needs all the slots, so every device runs the whole job.
    job = job.with_notes(producers=values.map(lambda _: STORED), readers=Reader.MEMORY)
    job = job.with_notes(device_count=equation.device_count)
    target = dataclasses.replace(_target_of(equation), is_auto_sharded=False)

    def run_on(platform: str, *flat: jax.Array) -> Sequence[jax.Array]:
        inputs = with_roles(roles, flat)
        choice = running.chosen(dataclasses.replace(target, platform=platform), job, inputs)
        return choice.backend.run_compact(job, inputs, choice.candidate)

    return _emit(equation, job, target, run_on, values, avals)


def _emit(
    equation: Equation,
    job: Job,
    target: Target,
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

    lowered = run
    if log.current() is None:  # equal layers of a model are traced once
        key = "jaxgather", job, values.roles, target, equation.result, tuple(platforms)
        if key not in equation.memo:
            equation.memo[key] = jax.jit(run, inline=_compat.INLINE_WHILE_TRACING)
        lowered = equation.memo[key]
    with jax.enable_x64() if places.needs_int64(job.access) else x64_if_needed([job, *avals.flat]):
        return equation.emit(lowered, values.flat, avals.flat)


def _partition(
    output: Output, result: ShapedArray, *args: jax.Array, **params: object
) -> jax.Array:
    job, inputs = primitives.unpack(output, args, params)
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), result.sharding.spec)
    job, inputs, factor = gates.with_nan_fills(job, inputs)
    made = explicit.run_split(job, inputs, sharding, primitives.bind)
    return made if factor is None else made * factor
