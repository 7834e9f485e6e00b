"""Native or XLA: the one place that decides, and says why."""

import dataclasses
import math
from typing import Any

from jaxgather import _encoding, _native, _producers
from jaxgather._access import Arrays, Job, bit_width, sum_dtype
from jaxgather._backends import Backend, for_platform
from jaxgather._plan import Plan, make_plan


@dataclasses.dataclass(frozen=True)
class Setting:
    """What is known of the program around a call."""

    platform: str
    exporting: bool
    auto_sharded: bool
    producer: str | None  # of the operand, if XLA could fuse it
    in_loop: bool
    on_host: bool  # the call or one of its inputs has been offloaded from the device
    resharded: bool = False  # running per shard would take a collective that XLA can avoid


@dataclasses.dataclass(frozen=True)
class Choice:
    why: str  # the kernel, or the reason for XLA
    plan: Plan | None = None
    backend: Backend | None = None  # None for XLA
    words: list[int] = dataclasses.field(default_factory=list)


def is_static(job: Job) -> bool:
    access = job.access
    sizes = (*access.operand_shape, *access.batch_shape, *access.slice_sizes)
    return all(isinstance(size, int) for size in sizes)


def choose(job: Job, arrays: Arrays[Any], setting: Setting) -> Choice:
    wanted = job.access.implementation
    if job.access.is_empty:
        return Choice("there is nothing to move")
    plan = make_plan(job, arrays) if is_static(job) else None
    if wanted == "xla":
        return Choice('implementation="xla"', plan)
    if wanted is None and setting.exporting:
        return Choice("an exported program runs anywhere only without custom calls", plan)

    backend = for_platform(setting.platform)
    obstacle = _obstacle(job, arrays, plan, setting, backend)
    if plan is not None and obstacle is None:
        words = _encoding.encode(job, arrays, plan)
        if (sizes := _native.sorted_sizes(job, backend, words)) == []:
            obstacle = (
                "the CUDA scatter sorts under 2**31 rows (2**30 if they can overlap in part), of "
                "under 2**30 elements each, into under 2**32 places"
            )
        else:
            kernel = backend.module.describe(_encoding.target_of(job), words)
            loss = _known_loss(job, arrays, plan, setting, bool(sizes)) if wanted is None else None
            return Choice(loss, plan) if loss else Choice(kernel, plan, backend, words)
    if wanted == "ffi":
        raise NotImplementedError(
            f'implementation="ffi" cannot run this {job.name} on {setting.platform}: {obstacle}. '
            "Pass implementation=None to let XLA run it."
        )
    return Choice(str(obstacle), plan)


def _obstacle(
    job: Job, arrays: Arrays[Any], plan: Plan | None, setting: Setting, backend: Backend
) -> str | None:
    if backend.problem:
        return backend.problem
    if plan is None:
        return "its shapes are symbolic"
    if setting.on_host and setting.platform != "cpu":
        return "it is offloaded to the host, where XLA cannot run a GPU's kernels"
    if setting.auto_sharded:
        return (
            "the program is sharded automatically, and XLA would all-gather a custom call's "
            "inputs; use shard_map or Explicit mesh axes"
        )
    for dtype in (job.dtype_of("operand", arrays), job.dtype_of("dense", arrays)):
        if bit_width(dtype) < 8:
            return f"{dtype} is narrower than a byte"
        if not job.only_copies and not _encoding.can_add(dtype):
            return f"the kernels do not add {dtype}"
    if len(plan.loops) > _encoding.MAX_LOOPS:
        return (
            f"it has {len(plan.loops)} loops after merging, and the limit is {_encoding.MAX_LOOPS}"
        )
    if max(len(plan.components), len(arrays.indices)) > _encoding.MAX_COMPONENTS:
        return (
            f"it indexes {len(plan.components)} axes, and the limit is {_encoding.MAX_COMPONENTS}"
        )
    return None


def _known_loss(
    job: Job, arrays: Arrays[Any], plan: Plan, setting: Setting, sorts: bool
) -> str | None:
    """Why XLA is faster, if it is known to be. docs/choice.md lists these for users."""
    if setting.resharded:
        return "running per shard would need a collective that XLA's partitioner can avoid"
    if setting.platform == "cuda" and (loss := _cuda_loss(job, plan, sorts)):
        return loss
    table = math.prod(job.access.operand_shape)
    is_large = table * job.dtype_of("operand", arrays).itemsize >= 2**20
    density = job.access.density
    if job.output == "operand":
        return _folding_loss(job, setting, density) if is_large and arrays.base is None else None

    if setting.producer == _producers.UNSEEN:
        # The operand may well be stored already, so give way only where storing it would dwarf
        # the gather.
        fuses = is_large and density < 1 / 8
    else:
        # XLA stores the rows of a sum, which costs it more than a copy of the table soon does.
        fuses = setting.producer is not None and density < (1 / 4 if job.access.summed else 1)
    if fuses:
        return f"the operand comes from {setting.producer}, and XLA can compute just what is read"
    return None


def _folding_loss(job: Job, setting: Setting, density: float) -> str | None:
    """XLA turns `x + scatter(zeros)` into a scatter into `x`, which saves passes over the table."""
    if not job.access.may_collide and density < 1 / 32:
        return "XLA adds one pick from each row, such as a label's, into the rest of the gradient"
    if setting.in_loop and density < 1 / 8 and sum_dtype(job.dtype) == job.dtype:
        return "in a loop, XLA adds a few rows into the running gradient without a pass over it"
    return None


def _cuda_loss(job: Job, plan: Plan, sorts: bool) -> str | None:
    has_atomics = job.output == "operand" and sum_dtype(job.dtype) == job.dtype
    if has_atomics and not job.access.summed and (sorts or job.access.density < 1 / 8):
        return f"XLA adds {job.dtype} faster with atomics, though not repeatably"
    if job.name == "gather_sum" and plan.bag >= 1024 and math.prod(job.shape) < 8192:
        return "a few very long bags would leave the GPU to a few threads"
    return None
