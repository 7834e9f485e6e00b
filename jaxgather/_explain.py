"""`explain`: lowers a function and reports each choice as it is made."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxgather import _lowering
from jaxgather._access import Arrays, Job
from jaxgather._choice import Choice
from jaxgather._plan import Loop, Plan
from jaxgather._split import Split

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


class Report(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def _describes_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> str:
    """Says how each jaxgather call in `fn(*args)` would run under `jax.jit`, without running it.

    The report gives the kernel or the reason for XLA, the merged loops and the bytes moved.
    `args` may hold `jax.ShapeDtypeStruct`s. `platform` is the current one by default, and
    `"cuda"` needs no GPU.
    """
    platform = "cuda" if platform == "gpu" else platform
    if platform is not None and platform not in _PLATFORMS:
        raise ValueError(f"platform must be one of {_PLATFORMS} or None, got {platform!r}")
    calls: list[str] = []
    call = Split(args, _describes_array)
    token = _lowering.observer.set(lambda *seen: calls.append(_describe(*seen)))
    try:
        # A new function each time, since a cached lowering would make no choices.
        traced = jax.jit(lambda *arrays: fn(*call.merge(arrays))).trace(*call.arrays)
        traced.lower(lowering_platforms=None if platform is None else (platform,))
    finally:
        _lowering.observer.reset(token)
    count = f"{len(calls)} jaxgather call{'' if len(calls) == 1 else 's'}"
    lines = [f"{count} on {platform or jax.default_backend()}"]
    return Report("\n\n".join(lines + [f"{n}. {call}" for n, call in enumerate(calls, 1)]))


def _describe(job: Job, arrays: Arrays[Any], choice: Choice) -> str:
    def typed(array: Any) -> str:
        return f"{array.dtype}[{','.join(map(str, array.shape))}]"

    source = arrays.dense if arrays.operand is None else arrays.operand
    at = ", ".join(map(typed, arrays.indices)) or "no index"
    lines = [f"{job.name} {typed(source)} at {at} -> {typed(job)}, mode {job.access.mode}"]
    lines.append(f"XLA:    {choice.why}" if choice.backend is None else f"native: {choice.why}")
    if choice.plan is not None:
        lines.append(f"loops:  {_loops(choice.plan)}")
        read, written = _bytes_moved(job, arrays)
        lines.append(f"bytes:  {_size(read)} read, {_size(written)} written")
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


def _bytes_moved(job: Job, arrays: Arrays[Any]) -> tuple[int, int]:
    """As if no row were masked or cached."""
    rows = job.access.gathered_size * job.dtype_of("operand", arrays).itemsize
    read = sum(
        rows if role in ("operand", "base") else array.size * array.dtype.itemsize
        for role, array in arrays.items()
    )
    return read, rows if arrays.base is not None else math.prod(job.shape) * job.dtype.itemsize


def _size(count: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count} B"
