"""Chooses the regions of a program that run in chunks, and the length of each loop's chunks."""

import dataclasses
import functools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxgather._core import primitives
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.inputs import with_roles
from jaxgather._program import events, flow
from jaxgather._program.binding import bind_equation
from jaxgather._program.chunks import sums
from jaxgather._program.chunks.budget import LEAST_PAYBACK, Budget
from jaxgather._program.chunks.loop import run_loop
from jaxgather._program.chunks.measures import bytes_of, memory_of, miss_time_of, time_of
from jaxgather._program.chunks.schedule import Loop, scheduled
from jaxgather._program.chunks.slotwise import Slotwise, regions_of
from jaxgather._program.chunks.stages import Stages
from jaxgather._program.graph import Graph, Rewrite, applied, live
from jaxgather._program.sites import Atom, site_of, type_of
from jaxgather._program.unrolling.shapes import SHORT, has_points

STEP_TIME = 16_000  # for each fusion in a loop's body, in the units of `time_of`
# In a loop the lookups take turns, and their tables evict each other. They wait this much longer.
EVICTED_FRACTION = 0.15
# A chunk grows until the partial sums that it makes are at most this fraction of its memory.
LARGEST_PARTIAL_FRACTION = 1 / 4
# A loop may take this many times the fewest steps that fit, to find a count that divides evenly.
STEP_SLACK = 1.1
# XLA:CPU does not vectorise a loop that its threads cannot share equally. So a chunk's length is a
# multiple of the largest of these lengths that fits into it at least `LEAST_MULTIPLE` times.
ROUND_LENGTHS, LEAST_MULTIPLE = (1, 2, 4, 12, 48, 240, 960, 6720), 16
# Chunks along the outermost axis are contiguous, so that axis is preferred if it saves at least
# this fraction of what the best axis saves.
OUTER_FRACTION = 0.8


@dataclasses.dataclass(frozen=True, eq=False)
class SizedLoop:
    region: Slotwise
    loop: Loop
    length: int  # in entries
    chunk_bytes: int
    partial_bytes: int  # of the partial sums that each chunk makes at the result's full size
    fusions: int

    @property
    def steps(self) -> int:
        return math.ceil(self.region.count / self.length)

    @property
    def added_time(self) -> float:
        region, loop = self.region, self.loop
        written = set(loop.results) & region.made
        # A loop clears its results and then copies each chunk in, where XLA would make them in
        # place. A result that only a later loop reads costs double, since the loops fail to avoid
        # storing it.
        writing = 2 * sum(map(bytes_of, written)) + 2 * sum(map(bytes_of, written - region.kept))
        each_step = self.partial_bytes / 2 + STEP_TIME * self.fusions
        repeating = sum(time_of(eqn) + miss_time_of(eqn) for eqn in loop.repeated)
        # Lookups of one kind and size count once, since they mostly read one table.
        waits = {(site.job.name, miss_time_of(x)) for x in loop.eqns if (site := site_of(x))}
        evicting = EVICTED_FRACTION * sum(time for _, time in waits)
        return repeating + evicting + writing + (self.steps - 1) * each_step


class Chunked(NamedTuple):
    """One region's loops, the program that holds them, and its values' peak before and after."""

    loops: list[SizedLoop]
    eqns: list[JaxprEqn]
    bytes_before: int
    bytes_after: int

    @property
    def bytes_saved(self) -> int:
        return self.bytes_before - self.bytes_after


def in_chunks(eqns: list[JaxprEqn], results: Sequence[Atom], budget: Budget) -> list[JaxprEqn]:
    """`eqns` with loops for the regions that are worth chunking, or `eqns` itself if none is.

    Run the result with `bind_step`, since nothing else can run a loop's equation.
    """
    settled: set[int] = set()  # the extents whose regions are already chunked or rejected
    while True:
        options = []
        for region in regions_of(Graph(eqns, results), settled):
            option = _chunked(region, results, budget)
            options += [option] if option else []
            settled.update([] if option else [region.extent])
        if not options:
            return eqns
        most = max(option.bytes_saved for option in options)
        best = next(x for x in options if x.bytes_saved >= min(most, OUTER_FRACTION * most))
        events.announce(best)
        eqns = best.eqns
        settled.add(best.loops[0].region.extent)
        if len(options) == 1:
            return eqns


def bind_step(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[jax.Array]:
    if eqn.primitive is not flow.CHUNK_LOOP:
        return bind_equation(eqn, operands)
    sized: SizedLoop = eqn.params["loop"]
    whole = {x: array for x, array in zip(eqn.invars, operands, strict=True) if isinstance(x, Var)}
    return run_loop(sized.region, sized.loop, sized.length, whole)


def _chunked(region: Slotwise, results: Sequence[Atom], budget: Budget) -> Chunked | None:
    avoidable = region.avoidable(budget.stores_for)
    # XLA keeps temporaries in a result's buffer until it makes the result, and a loop cannot.
    kept_bytes = sum(map(bytes_of, region.kept))
    if avoidable.peak <= max(budget.least_bytes, kept_bytes / 2):
        return None
    needs_fresh_memory = avoidable.peak > kept_bytes + budget.least_bytes
    stages = Stages(region)
    if late := set(map(id, stages.late)):
        eqns = applied([functools.partial(_base_added_later, late)], region.graph.eqns, results)
        # Keep the new additions of base and sum out of the region, where they would need a loop of
        # their own.
        additions = {id(x) for x in eqns if not site_of(x)} - set(map(id, region.graph.eqns))
        again = regions_of(Graph(eqns, results), whole=additions)
        stages = Stages(region := next((x for x in again if x.extent == region.extent), region))
    for stores_wide in (False, True):
        schedule = scheduled(stages, stores_wide=stores_wide) or ()
        steps = [_sized(region, x, budget) if isinstance(x, Loop) else x for x in schedule]
        loops = [step for step in steps if isinstance(step, SizedLoop)]
        added_time = sum(loop.added_time for loop in loops)
        is_faster = needs_fresh_memory and avoidable.total > LEAST_PAYBACK * added_time
        if any(x.steps > 1 for x in loops) and (is_faster or avoidable.peak > budget.most_bytes):
            break
    else:
        return None
    eqns = live([_as_equation(x) if isinstance(x, SizedLoop) else x for x in steps], results)
    # A loop's inputs and results are stored, though XLA might have fused them. That may undo all
    # the saving.
    counted = region.axes.keys() - {atom for atom in results if isinstance(atom, Var)}
    before, after = (
        memory_of(x, budget.stores_for, counted.__contains__).peak
        for x in (region.graph.eqns, eqns)
    )
    found = Chunked(loops, eqns, before, after + max(loop.chunk_bytes for loop in loops))
    is_for_speed = is_faster and not budget.is_given and after <= before
    return found if found.bytes_saved > 0 or is_for_speed else None


def _base_added_later(late: Container[int], graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Rewrites a `late` scatter to sum into zeros, and to add its base afterwards.

    It then need not wait for the base, and an extra table costs less than an extra loop.
    """
    if id(eqn) not in late or (site := site_of(eqn)) is None:
        return None
    wide = sum_dtype(site.job.dtype)

    def sum_then_add_base(*arrays: jax.Array) -> jax.Array:
        inputs = with_roles(site.inputs.roles, arrays)
        total = primitives.bind(site.job.with_dtype(wide), inputs.replace(base=None))
        return (widened(inputs["base"], wide) + total).astype(site.job.dtype)

    return graph.rewrite(eqn, sum_then_add_base, eqn.invars)


def _sized(region: Slotwise, loop: Loop, budget: Budget) -> SizedLoop:
    count, made = region.count, {var for eqn in loop.eqns for var in eqn.outvars}
    read = {var for eqn in loop.eqns for var in region.sliced(eqn) if var not in made}
    memory = memory_of(loop.eqns, budget.stores_for, region.made.__contains__)
    need = memory.peak + sum(map(bytes_of, read | region.made.intersection(loop.results)))
    partial = (x for x in loop.eqns if region.reduces(x) and not sums.adds_in_place(x))
    partial_bytes = sum(bytes_of(eqn.outvars[0]) for eqn in partial)
    room = max(
        budget.chunk_bytes, 0 if budget.is_given else partial_bytes / LARGEST_PARTIAL_FRACTION
    )
    length = _chunk_length(count, int(min(max(count * room / max(need, 1), 1), count)))
    if length <= SHORT < count and _has_long_outer_axes(region, made):
        length = 1  # or it would be a short axis, along which XLA:CPU does not vectorise
    return SizedLoop(region, loop, length, need * length // count, partial_bytes, memory.fusions)


def _has_long_outer_axes(region: Slotwise, values: set[Var]) -> bool:
    """Whether some value has many elements along the axes before the region's axis."""
    shapes = ((type_of(var).shape, region.axes[var]) for var in values & region.axes.keys())
    return any(has_points(shape[:axis]) for shape, axis in shapes)


def _chunk_length(count: int, longest: int) -> int:
    """A round chunk length up to `longest`. A divisor of `count` is best, as it needs no mask."""
    if longest == count:
        return count
    unit = max(n for n in ROUND_LENGTHS if n == 1 or n * LEAST_MULTIPLE <= longest)
    fewest = math.ceil(count / (longest // unit * unit))
    for steps in range(fewest, math.ceil(STEP_SLACK * fewest) + 1):
        if count % (steps * unit) == 0:
            return count // steps
    return math.ceil(count / fewest / unit) * unit


def _as_equation(sized: SizedLoop) -> JaxprEqn:
    region, eqns = sized.region, sized.loop.eqns
    made = {var for eqn in eqns for var in eqn.outvars}
    read = {
        atom: None
        for eqn in eqns
        for atom, axis in zip(eqn.invars, region.link(eqn).operands, strict=True)
        # A broadcast or a view may be made both here, chunk by chunk, and whole outside the loop.
        if isinstance(atom, Var) and (atom not in made or (axis is None and atom in region.made))
    }
    return eqns[-1].replace(
        primitive=flow.CHUNK_LOOP,
        invars=list(read),
        outvars=sized.loop.results,
        params={"loop": sized},
    )
