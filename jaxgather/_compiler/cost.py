"""The cost model: the time and the memory of equations on XLA, and the prices of generated code.

Times are for a CPU, in cycles of one core. Storing a byte in fresh memory and reading it back takes
about one. No figure depends on this machine, or the bits of a sum would.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxgather._backends.cpu_costs import is_widened
from jaxgather._compat import ShapedArray, ops
from jaxgather._compiler import flow
from jaxgather._compiler.graph import live, renamed
from jaxgather._compiler.primitives import Trait, has
from jaxgather._compiler.regions.elementwise import is_elementwise
from jaxgather._compiler.regions.flatten import flattened
from jaxgather._core.notes import Reader
from jaxgather._tracing.constructs import carry_count, is_plain_scan, open_jaxpr
from jaxgather._tracing.inlining import inlined
from jaxgather._tracing.memo import per_equation, per_kind
from jaxgather._tracing.sites import Atom, described_as_site, is_jax_indexing, site_of, type_of

LOOKUP_TIME = 1  # for each element of a gather or a scatter whose rows stay in the cache
ARITHMETIC_TIME = 0.4  # for each unit of `arithmetic`
ELEMENT_TIME = 1 / 8  # for each element of any other result
MISS_TIME = 25  # for each slot, if its table is too large for an L2 cache
LARGEST_CACHED_BYTES = 2 << 20
ASSUMED_STEPS = 64  # of a `while_loop`
STEP_TIME = 4000  # for XLA to run the operations of a loop's step one by one

# A generated loop must beat XLA at its best, which is with an allocator that keeps freed memory.
STORING_TIME = 0.5  # for each byte that is written to such memory and read back
LEAST_GAIN = 1.2  # both estimates are rough
THREADS = 4  # work with fewer tasks than this leaves some idle
CALL_TIME = 80_000  # mostly since a call stops XLA from compiling a small `while` as one kernel
WAKING_TIME, TASK_TIME = 20_000, 4000
FUSED_GATHER_TIME = 1 / 6  # for each byte; XLA copies rows more slowly inside another operation
CONVERTING_TIME = 3  # for each element that XLA widens before it scatters
LANES = 8  # of the vectors that XLA uses
OPERATION_TIME, DIVISION_TIME, FUNCTION_TIME = 0.5, 4, 20  # on a vector or a scalar
LANE_LOAD_TIME, LANE_STORE_TIME = 1.2, 2.5  # for each lane that has an address of its own
LANE_SUM_TIME = 6  # to combine the lanes of a vector
PLACING_TIME = 12  # for a kernel to find the thread of a row that is a vector or more
LONG_RUN = 256  # slots with one index, of which most vectors hold no other
LOOP_TIME, RESTART_TIME = 2, 50  # to start a loop; and to start a task's part of one


def bytes_of(atom: Atom) -> int:
    return _bytes_of_type(atom.aval)


@functools.lru_cache(1024)
def _bytes_of_type(aval: object) -> int:
    if not isinstance(aval, ShapedArray) or not isinstance(aval.size, int):
        return 0
    return aval.size * aval.dtype.itemsize


@per_kind
def is_free(eqn: JaxprEqn) -> bool:
    """Whether XLA makes the result at no cost, inside whatever reads it."""
    return eqn.primitive in (ops.broadcast_in_dim, ops.iota) or flow.is_view(eqn)


def arithmetic(eqn: JaxprEqn) -> float:
    """The work of `eqn`, counted in lookups. Cheap operations have none, as XLA fuses them."""
    op, made = eqn.primitive, type_of(eqn.outvars[0]).size
    if op is ops.dot_general:
        shape, contracted = type_of(eqn.invars[0]).shape, eqn.params["dimension_numbers"][0][0]
        return made * math.prod(shape[d] for d in contracted) / 8
    if op is ops.conv_general_dilated:
        kernel, outputs = type_of(eqn.invars[1]), eqn.params["dimension_numbers"].rhs_spec[0]
        return made * kernel.size / max(kernel.shape[outputs], 1) / 8
    if op is ops.custom_jvp_call:
        return sum(map(arithmetic, inlined(open_jaxpr(eqn.params["call_jaxpr"]))[0]))
    if has(eqn, Trait.SLOW) or is_elementwise(eqn):
        return made * (32 if has(eqn, Trait.SLOW) else 4 * has(eqn, Trait.COSTLY))
    return type_of(eqn.invars[0]).size if has(eqn, Trait.ONE_PASS) else 0


class Steps(NamedTuple):
    length: int
    eqns: list[JaxprEqn]  # of one step, with its calls inlined
    carry_bytes: int


def steps_of(eqn: JaxprEqn) -> Steps | None:
    """What a `scan` or a `while_loop` runs, if it has no effects."""
    return _steps_of(eqn) if eqn.primitive in (ops.scan, ops.while_) else None


@per_equation
def _steps_of(eqn: JaxprEqn) -> Steps | None:
    if is_plain_scan(eqn):
        count, names, carry = eqn.params["length"], ["jaxpr"], eqn.outvars[: carry_count(eqn)]
    elif eqn.primitive is ops.while_ and not eqn.effects:
        count, names, carry = ASSUMED_STEPS, ["cond_jaxpr", "body_jaxpr"], eqn.outvars
    else:
        return None
    eqns = []
    for program in (open_jaxpr(eqn.params[name]) for name in names):
        flat, results = flattened(program.eqns)
        eqns += live(flat, renamed(results, program.outvars))
    return Steps(count, eqns, sum(map(bytes_of, carry)))


@per_kind
def time_of(eqn: JaxprEqn) -> float:
    if site := site_of(eqn):
        return LOOKUP_TIME * site.job.access.gathered_size
    if is_free(eqn) or not eqn.outvars:
        return 0
    if steps := steps_of(eqn):
        return steps.length * sum(map(time_of, steps.eqns))
    return ARITHMETIC_TIME * arithmetic(eqn) + ELEMENT_TIME * type_of(eqn.outvars[0]).size


def miss_time_of(eqn: JaxprEqn) -> float:
    """The time that a gather or a scatter waits for rows, which `time_of` leaves out."""
    if (site := site_of(eqn)) is None or (rows := _rows(eqn)) is None:
        return 0
    return MISS_TIME * math.prod(site.job.access.batch_shape) * (rows[2] > LARGEST_CACHED_BYTES)


def waiting_time(table_bytes: int) -> float:
    """What a load at a random place adds, when many others are on their way too."""
    return 0 if table_bytes <= 32 << 10 else 1 if table_bytes <= LARGEST_CACHED_BYTES else 4


def time_in_tasks(time: float, tasks: int) -> float:
    """Tasks beyond `THREADS` gain a little, for the machines that have more."""
    busy = min(tasks, THREADS) * (1 + math.log2(max(tasks / THREADS, 1)) / 25)
    return time * THREADS / busy + TASK_TIME * (tasks - 1) + WAKING_TIME * (tasks > 1)


def _rows(eqn: JaxprEqn) -> tuple[float, int, float] | None:
    """How many rows a gather or a scatter has, their length, and the bytes that they lie in."""
    site = site_of(eqn) or (described_as_site(eqn) if is_jax_indexing(eqn) else None)
    if site is None or not site.job.access.is_static or site.job.access.is_empty:
        return None
    access = site.job.access
    tables = math.prod(x.extent for x in access.axes if None not in (x.batch, x.table))
    table_bytes = math.prod(access.table_shape) * site.job.dtype.itemsize / tables
    return access.gathered_size / access.row_length, access.row_length, table_bytes


@per_kind
def least_time_of(eqn: JaxprEqn) -> float:
    """The time of `eqn` in vectors, with all threads busy and nothing stored."""
    if steps := steps_of(eqn):
        return steps.length * sum(map(least_time_of, steps.eqns))
    if rows := _rows(eqn):
        count, length, table_bytes = rows
        site = site_of(eqn)
        scatters = has(eqn, Trait.SCATTERS) or (site and site.job.output == "table")
        each = (LANE_STORE_TIME if scatters else LANE_LOAD_TIME) + waiting_time(int(table_bytes))
        return count * (each + 2 * OPERATION_TIME * (length - 1) / LANES)
    if is_free(eqn) or has(eqn, Trait.MOVES):
        return 0
    size = max(type_of(atom).size for atom in (*eqn.invars, *eqn.outvars))
    each = FUNCTION_TIME if has(eqn, Trait.SLOW | Trait.COSTLY) else OPERATION_TIME
    if eqn.primitive is ops.rem and jnp.issubdtype(type_of(eqn.outvars[0]).dtype, jnp.floating):
        return size * 3 * DIVISION_TIME  # it has no vector form
    return size * (DIVISION_TIME if eqn.primitive in (ops.div, ops.sqrt) else each) / LANES / 2


@per_kind
def lost_time_of(eqn: JaxprEqn) -> float:
    """What XLA:CPU or a kernel takes beyond that, apart from storing the result."""
    least = least_time_of(eqn)
    if steps := steps_of(eqn):
        storing = STORING_TIME * steps.carry_bytes + STEP_TIME
        return steps.length * (storing + sum(map(lost_time_of, steps.eqns)))
    if has(eqn, Trait.SCATTERS) or eqn.primitive is ops.dynamic_update_slice:
        dtype, length = type_of(eqn.outvars[0]).dtype, (_rows(eqn) or (0, 1))[1]
        size = sum(x.size for x in map(type_of, eqn.invars) if x.dtype == dtype)
        converting = is_widened(dtype) * CONVERTING_TIME * size
        # It takes one thread, and branches on each of the floats that it compares one by one.
        compares = has(eqn, Trait.SELECTS) and length < LANES and dtype.kind not in "biu"
        return converting + least * (THREADS - 1 + THREADS * compares)
    if rows := _rows(eqn):
        site = site_of(eqn)
        if site and site.job.is_said_sorted and site.job.access.density < LONG_RUN:
            return 0  # the kernels follow the runs, which a loop's vectors would straddle
        if site and site.job.output == "table":  # a kernel sorts the updates of a large table
            placing = PLACING_TIME * rows[0] * (rows[1] >= LANES)
            return placing + least * (1.5 if rows[2] <= LARGEST_CACHED_BYTES else 2)
        return least * (rows[1] < LANES) / 2
    last = [n for n in type_of(eqn.outvars[0]).shape if n > 1][-1:]
    is_scalar = has(eqn, Trait.SLOW) or any(n < LANES for n in last)  # it vectorises the last axis
    return least * (4 if is_scalar else 0.5)


class Memory(NamedTuple):
    peak: int
    total: int


class Habits(NamedTuple):
    """How XLA treats an equation, whatever surrounds it."""

    is_view: bool
    stores_result: bool
    is_never_repeated: bool  # it is too costly to recompute in each fusion that reads it
    reads: list[int]  # for each operand, the bits of its `Reader`


@per_kind
def usual_habits(eqn: JaxprEqn) -> Habits:
    is_lookup = eqn.primitive is ops.gather or site_of(eqn) is not None
    return Habits(
        flow.is_view(eqn),
        flow.stores_result(eqn),
        is_lookup or (has(eqn, Trait.ELEMENTWISE) and arithmetic(eqn) > 0),
        [reader.value for reader in flow.readers_of(eqn)],
    )


_SEVERAL = -1


class Lifetimes:
    """Which values XLA stores if `eqns` run in order, and from which equation to which."""

    def __init__(
        self,
        eqns: Sequence[JaxprEqn],
        stores_for: Reader,
        results: Iterable[Var] = (),
        habits: Callable[[JaxprEqn], Habits] = usual_habits,
    ) -> None:
        """Any `results` are stored, and live to the end."""
        self.fusions = 0  # the operations that XLA runs, each of which stores one value
        self._spans: dict[Var, tuple[int, int]] = {}
        # For each value: the kinds of its readers, its last use, and the fusion that would compute
        # it if it were not stored, or `_SEVERAL`.
        uses = dict.fromkeys(results, (Reader.MEMORY.value, len(eqns), len(eqns)))
        storing = stores_for.value
        for n in reversed(range(len(eqns))):
            eqn, use = eqns[n], None
            for var in eqn.outvars:
                use = _joined(use, uses[var]) if var in uses else use
            onward, end, fusion = use or (0, n, n)
            is_view, stores_result, is_never_repeated, reads = habits(eqn)
            is_shared = fusion == _SEVERAL and is_never_repeated
            if not is_view and (is_shared or stores_result or onward & storing):
                for var in eqn.outvars:
                    self._spans[var] = n, uses[var][1] if var in uses else n
                self.fusions, end, fusion = self.fusions + 1, n, n
            # What is not stored is computed by its readers, which keep its operands alive.
            for atom, kind in zip(eqn.invars, reads, strict=True):
                if isinstance(atom, Var):
                    uses[atom] = _joined(uses.get(atom), (onward if is_view else kind, end, fusion))

    def is_stored(self, var: Var) -> bool:
        return var in self._spans

    @property
    def peak(self) -> int:
        return self.memory(self._spans).peak

    def memory(self, values: Iterable[Var]) -> Memory:
        """The bytes that those of `values` take that are stored."""
        changes: collections.Counter[int] = collections.Counter()
        total = 0
        for var in filter(self._spans.__contains__, values):
            (first, last), size = self._spans[var], bytes_of(var)
            changes[first] += size
            changes[last + 1] -= size
            total += size
        return Memory(
            max(itertools.accumulate((changes[n] for n in sorted(changes)), initial=0)), total
        )


def _joined(a: tuple[int, int, int] | None, b: tuple[int, int, int]) -> tuple[int, int, int]:
    return b if a is None else (a[0] | b[0], max(a[1], b[1]), a[2] if a[2] == b[2] else _SEVERAL)
