"""`explain`: lowers a function and reports each choice as it is made."""

import math
from collections.abc import Callable

import jax

from jaxgather._backends.plan import Loop, Plan, make_plan
from jaxgather._backends.platforms import as_platform
from jaxgather._core.job import Inputs, Job, Typed
from jaxgather._dispatch import lowering
from jaxgather._dispatch.choice import Choice
from jaxgather._program.leaves import Leaves


class Report(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def _describes_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def explain(fn: Callable[..., object], *args: object, platform: str | None = None) -> str:
    """Says how each jaxgather call in `fn(*args)` would run under `jax.jit`, without running it.

    The report gives the kernel or the reason for XLA, the merged loops and the bytes moved.
    `args` may hold `jax.ShapeDtypeStruct`s. `platform` is the current one by default, and
    `"cuda"` needs no GPU.
    """
    platform = None if platform is None else as_platform(platform)
    calls: list[str] = []
    call = Leaves(args, _describes_array)
    token = lowering.observer.set(lambda *seen: calls.append(_describe(*seen)))
    try:
        # A new function each time, since a cached lowering would make no choices.
        traced = jax.jit(lambda *arrays: fn(*call.merge(arrays))).trace(*call.arrays)
        traced.lower(lowering_platforms=None if platform is None else (platform,))
    finally:
        lowering.observer.reset(token)
    count = f"{len(calls)} jaxgather call{'' if len(calls) == 1 else 's'}"
    lines = [f"{count} on {platform or jax.default_backend()}"]
    return Report("\n\n".join(lines + [f"{n}. {call}" for n, call in enumerate(calls, 1)]))


def _describe(job: Job, inputs: Inputs[Typed], choice: Choice) -> str:
    def typed(array: Typed) -> str:
        return f"{array.dtype}[{','.join(map(str, array.shape))}]"

    source = inputs["dense" if inputs.table is None else "table"]
    at = ", ".join(map(typed, inputs.indices)) or "no index"
    lines = [f"{job.name} {typed(source)} at {at} -> {typed(job)}, mode {job.access.mode}"]
    kernel, workspace = choice.candidate.kernel, choice.candidate.workspace_bytes
    lines.append(f"XLA:    {choice.why_xla}" if choice.why_xla else f"native: {kernel}")
    if job.access.is_static and not job.access.is_empty:
        lines.append(f"loops:  {_loops(make_plan(job, inputs))}")
        read, written = _bytes_moved(job, inputs)
        scratch = f", {_size(workspace)} of workspace" if workspace else ""
        lines.append(f"bytes:  {_size(read)} read, {_size(written)} written{scratch}")
    return "\n   ".join(lines)


def _loops(plan: Plan) -> str:
    def text(loop: Loop) -> str:
        named = {"operand": loop.table, "mask": loop.mask, "weights": loop.weights}
        named |= {
            f"index{c if len(loop.indices) > 1 else ''}": s for c, s in enumerate(loop.indices)
        }
        steps = ", ".join(f"{name} +{step}" for name, step in named.items() if step)
        moves = "padded window" if loop.window_of is not None else steps or "repeat"
        return f"{loop.extent} ({moves})"

    summed = f", summed {plan.bag} at a time" if plan.bag > 1 else ""
    return " x ".join([*map(text, plan.loops), f"run of {plan.run}"]) + summed


def _bytes_moved(job: Job, inputs: Inputs[Typed]) -> tuple[int, int]:
    """As if no row were masked or cached."""
    rows = job.access.gathered_size * job.dtype_of("table", inputs).itemsize
    read = sum(
        rows if role in ("table", "base") else math.prod(array.shape) * array.dtype.itemsize
        for role, array in inputs.items()
    )
    return read, rows if inputs.base is not None else math.prod(job.shape) * job.dtype.itemsize


def _size(count: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count} B"
