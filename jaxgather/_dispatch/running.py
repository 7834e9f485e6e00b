"""A job as the operations that run it: whole, or split over a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.extend import source_info_util
from jax.sharding import NamedSharding

from jaxgather import _compat
from jaxgather._core.inputs import Inputs, Typed, with_roles
from jaxgather._core.job import Job
from jaxgather._dispatch import log
from jaxgather._dispatch.choice import Choice, Target, choose, prefers_loop
from jaxgather._sharding import automatic, explicit


class Chosen(NamedTuple):
    """A job's entry in the log."""

    job: Job
    inputs: Inputs[Typed]
    choice: Choice
    source: source_info_util.SourceInfo


_loop_generators: list[Callable[[Job, Inputs[jax.Array]], jax.Array | None]] = []
set_loop_generator = _loop_generators.append  # the compiler does, from the layer above


def chosen(target: Target, job: Job, inputs: Inputs[jax.Array]) -> Choice:
    choice = choose(job, inputs, target)
    if target.is_auto_sharded and not choice.why_xla:
        choice = dataclasses.replace(choice, is_provisional=True)
    if notify := _announcer():
        notify(job, inputs, choice)
    return choice


def run(target: Target, job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    for generate in _loop_generators if prefers_loop(job, inputs, target) else ():
        if (made := generate(job, inputs)) is not None:
            return made
    choice = chosen(target, job, inputs)
    if choice.is_provisional:
        on_xla = _run_as(Choice.of_xla("it stands by"), target, job, inputs)
        return automatic.bind(_split_call(target, job, inputs), inputs, on_xla)
    return _run_as(choice, target, job, inputs)


def run_on_mesh(
    target: Target, job: Job, inputs: Inputs[jax.Array], result: NamedSharding
) -> jax.Array:
    """Runs the job on a mesh with Explicit axes, shard by shard where that is possible and pays."""
    per_shard = functools.partial(explicit.run_split, job, inputs, result)
    if _compat.jax_partitions():  # there is then no partitioner to leave a job to
        return per_shard(functools.partial(run, target))
    # With Auto axes too, XLA's partitioner splits the job over all of them at once.
    if not (target.is_auto_sharded and not choose(job, inputs, target).why_xla):
        is_forced = job.access.implementation == "ffi"
        resharded = not is_forced and explicit.needs_resharding(job, inputs, result)
        if job.access.is_static and not job.access.is_empty and not resharded:
            return per_shard(functools.partial(run, _as_unsplit(target)))
        target = dataclasses.replace(target, needs_resharding=resharded)

    def run_whole(*flat: jax.Array) -> jax.Array:
        return run(target, job, with_roles(inputs.roles, flat))

    return jax.sharding.auto_axes(run_whole, out_sharding=result)(*inputs.flat)


def _as_unsplit(target: Target) -> Target:
    """The target inside our own `shard_map`. A job that Auto axes left to XLA stays on XLA."""
    reason = target.why_unsplit or "XLA was chosen for the job as a whole"
    return dataclasses.replace(target, why_unsplit=reason)


def _run_as(choice: Choice, target: Target, job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    if (
        choice.why_xla
        and job.access.implementation != "xla"
        and not target.false_hints_are_harmless
    ):
        job = job.with_access(job.access.without_hints())
    return choice.backend.run(job, inputs, choice.candidate)


def _split_call(target: Target, job: Job, inputs: Inputs[jax.Array]) -> automatic.SplitCall:
    types = inputs.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype))
    one_device = dataclasses.replace(target, is_auto_sharded=False)
    notify = _announcer()

    def run_natively(part: Job, arrays: Inputs[jax.Array]) -> jax.Array:
        choice = choose(part, arrays, one_device)
        if notify:
            notify(part, arrays, choice)
        if choice.why_xla:
            raise automatic.LeftToXlaError
        return choice.backend.run(part, arrays, choice.candidate)

    return automatic.SplitCall(
        job,
        types,
        target.platform,
        target.device_groups,
        jax.enable_x64.value,
        automatic.exchanged_dtype(job, target.backend.widened_in_collectives),
        repr((one_device, target.backend.config, target.backend.must_repeat(job))),
        run_natively,
        # This function's address is part of the call's key, so no cache hides the choice from
        # `explain`.
        notify and (lambda reason: notify(job, types, Choice.of_xla(reason))),
    )


def _announcer() -> Callable[[Job, Inputs[Typed], Choice], None] | None:
    """Adds to the log that is being recorded now, with this source line, from any thread."""
    if (entries := log.current()) is None:
        return None
    source = source_info_util.current()

    def announce(job: Job, inputs: Inputs[Typed], choice: Choice) -> None:
        types = inputs.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype))
        entries.append(Chosen(job, types, choice, source))

    return announce
