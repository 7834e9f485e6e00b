"""Jobs and sizes as `explain` and `autotune` write them."""

import functools
import math
import re
import sys
from pathlib import Path

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxgather._backends.plan import Loop, Plan
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.job import Job
from jaxgather._tracing.constructs import called_body
from jaxgather._tracing.sites import site_of

UNKNOWN = "an unknown line"


def typed(array: Typed) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def source(info: source_info_util.SourceInfo) -> str:
    """The file within its package, and the line, as in `jraph/_src/models.py:12`."""
    found = re.match(r"(.+?):(\d+)(?::\d+)? \(", source_info_util.summarize(info))
    return f"{_within_package(Path(found[1]))}:{found[2]}" if found else UNKNOWN


@functools.lru_cache(1024)
def _within_package(file: Path) -> str:
    roots = [x for x in file.parents if str(x) in sys.path]
    roots += [x for x in file.parents if not (x / "__init__.py").exists()]
    return file.relative_to(roots[0]).as_posix() if roots else file.name


def operation(eqn: JaxprEqn) -> str:
    """The name to show for `eqn`. A call is named after its function, such as `relu`."""
    if site := site_of(eqn):
        return site.job.name
    body = called_body(eqn)
    return body.debug_info.func_name.lstrip("_") if body else eqn.primitive.name


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def loops(job: Job, plan: Plan) -> str:
    def text(loop: Loop) -> str:
        named = {"operand": loop.table, "mask": loop.mask, "weights": loop.weights}
        named["segments"] = loop.segments
        named |= {
            f"index{c if len(loop.indices) > 1 else ''}": s for c, s in enumerate(loop.indices)
        }
        steps = ", ".join(f"{name} +{step}" for name, step in named.items() if step)
        moves = "padded window" if loop.window_of is not None else steps or "repeat"
        return f"{loop.extent} ({moves})"

    summed = f", summed {plan.bag} at a time" if plan.bag > 1 else ""
    if job.access.segments:
        summed = f", each {plan.bag} in {counted(job.access.segments.count, 'segment')}"
    return " x ".join([*map(text, plan.loops), f"run of {plan.run}"]) + summed


def bytes_moved(job: Job, inputs: Inputs[Typed]) -> tuple[int, int]:
    """The bytes that `job` reads and writes, assuming that no row is masked or cached."""
    rows = job.access.gathered_size * job.dtype_of("table", inputs).itemsize
    read = sum(
        rows if role in ("table", "base") else math.prod(array.shape) * array.dtype.itemsize
        for role, array in inputs.items()
    )
    return read, rows if inputs.base is not None else math.prod(job.shape) * job.dtype.itemsize


def size(count: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count} B"
