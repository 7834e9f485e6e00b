"""The length of a loop's chunks, and the time that the loop adds."""

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgather._compiler import flow
from jaxgather._compiler.chunks import sums
from jaxgather._compiler.chunks.budget import Budget
from jaxgather._compiler.chunks.schedule import Loop
from jaxgather._compiler.chunks.slotwise import Slotwise
from jaxgather._compiler.cost import Lifetimes, bytes_of, is_free, miss_time_of, time_of
from jaxgather._compiler.graph import is_plain_array
from jaxgather._compiler.loops.lookups import FEWEST_ELEMENTS, SHORT
from jaxgather._tracing.sites import site_of, type_of

FUSION_TIME = 16_000  # for each fusion in a loop's body, in the units of `time_of`
# In a loop the lookups take turns, and their tables evict each other. They wait this much longer.
EVICTED_FRACTION = 0.15
# A chunk grows until the partial sums that it makes are at most this fraction of its memory.
LARGEST_PARTIAL_FRACTION = 1 / 4
# A loop may take this many times the fewest steps that fit, to find a count that divides evenly.
STEP_SLACK = 1.1
# XLA:CPU does not vectorise a loop that its threads cannot share equally. So a chunk's length is a
# multiple of the largest of these lengths that fits into it at least `LEAST_MULTIPLE` times.
ROUND_LENGTHS, LEAST_MULTIPLE = (1, 2, 4, 12, 48, 240, 960, 6720), 16


@dataclasses.dataclass(frozen=True, eq=False)
class SizedLoop:
    region: Slotwise
    loop: Loop
    length: int  # in entries
    chunk_bytes: int
    partial_bytes: int  # of the partial sums that each chunk makes at the result's full size
    fusions: int
    widened_bytes: int  # of the copies that XLA makes of its tables
    repeated_bytes: int  # that all its chunks store for work that an earlier loop did too

    @property
    def steps(self) -> int:
        return math.ceil(self.region.count / self.length)

    @functools.cached_property
    def awaited(self) -> Var | None:
        """The input that is computed last, among those that the results may be made to wait for."""
        graph = self.region.graph
        varying = frozenset.intersection(*(_varying(var) for var in self.loop.results))
        inputs = [
            var
            for var in self._inputs
            if (maker := graph.maker(var)) and not is_free(maker)
            if is_plain_array(var.aval) and isinstance(type_of(var).dtype, np.dtype)
            if _varying(var) <= varying
        ]
        return max(inputs, key=graph.depths.__getitem__, default=None)

    @property
    def added_time(self) -> float:
        region, loop = self.region, self.loop
        written = set(loop.results) & region.made
        # A loop clears its results and then copies each chunk in, where XLA would make them in
        # place. A result that only a later loop reads costs double, since the loops fail to avoid
        # storing it.
        writing = 2 * sum(map(bytes_of, written)) + 2 * sum(map(bytes_of, written - region.kept))
        each_step = self.partial_bytes / 2 + FUSION_TIME * self.fusions
        repeating = sum(time_of(eqn) + miss_time_of(eqn) for eqn in loop.repeated)
        # Lookups of one kind and size count once, since they mostly read one table.
        waits = {(site.job.name, miss_time_of(x)) for x in loop.eqns if (site := site_of(x))}
        evicting = EVICTED_FRACTION * sum(time for _, time in waits)
        return repeating + evicting + writing + self.widened_bytes + (self.steps - 1) * each_step

    def as_equation(self) -> JaxprEqn:
        return self.loop.eqns[-1].replace(
            list(self._inputs), self.loop.results, flow.CHUNK_LOOP, {"loop": self}
        )

    @functools.cached_property
    def _inputs(self) -> list[Var]:
        region, eqns = self.region, self.loop.eqns
        made = {var for eqn in eqns for var in eqn.outvars}
        read = {
            atom: None
            for eqn in eqns
            for atom, axis in zip(eqn.invars, region.link(eqn).operands, strict=True)
            # A broadcast or a view may be made both here, in chunks, and whole outside the loop.
            if isinstance(atom, Var)
            and (atom not in made or (axis is None and atom in region.made))
        }
        return list(read)


def _varying(var: Var) -> frozenset[str]:
    return type_of(var).manual_axis_type.varying


def sized(region: Slotwise, loop: Loop, budget: Budget) -> SizedLoop:
    count, made = region.count, {var for eqn in loop.eqns for var in eqn.outvars}
    read = {var for eqn in loop.eqns for var in region.sliced(eqn) if var not in made}
    stored = Lifetimes(loop.eqns, budget.stores_for)
    need = stored.memory(made & region.made).peak
    need += sum(map(bytes_of, read | region.made.intersection(loop.results)))
    partial = (x for x in loop.eqns if region.reduces(x) and not sums.adds_in_place(x))
    partial_bytes = sum(bytes_of(eqn.outvars[0]) for eqn in partial)
    room = max(
        budget.chunk_bytes, 0 if budget.is_given else partial_bytes / LARGEST_PARTIAL_FRACTION
    )
    length = _chunk_length(count, int(min(max(count * room / max(need, 1), 1), count)))
    if length <= SHORT < count and _has_long_outer_axes(region, made):
        length = 1  # or it would be a short axis, along which XLA:CPU does not vectorise
    tables = {
        x for site in map(site_of, loop.eqns) if site and isinstance(x := site.inputs.table, Var)
    }
    narrow = (x for x in tables - read - made if type_of(x).dtype == jnp.bfloat16)
    widened_bytes = 2 * sum(map(bytes_of, narrow)) * budget.widens_tables
    again = stored.memory(var for eqn in loop.repeated for var in eqn.outvars).total
    chunk_bytes = need * length // count
    return SizedLoop(
        region, loop, length, chunk_bytes, partial_bytes, stored.fusions, widened_bytes, again
    )


def _has_long_outer_axes(region: Slotwise, values: set[Var]) -> bool:
    """Whether some value has many elements along the axes before the region's axis."""
    shapes = ((type_of(var).shape, region.axes[var]) for var in values if var in region.axes)
    return any(math.prod(shape[:axis]) >= FEWEST_ELEMENTS for shape, axis in shapes)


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
