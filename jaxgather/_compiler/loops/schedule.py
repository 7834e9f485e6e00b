"""Chooses how a nest runs: the order of its loops, the one that is vectorised, and its tasks.

All this depends on the shapes alone, so the number of threads cannot change a bit of any sum.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxgather._compiler import cost
from jaxgather._compiler.loops.expressions import (
    Buffer,
    Expr,
    bounds_of,
    in_order,
    is_integer,
    terms_of,
    variable,
)
from jaxgather._compiler.loops.lookups import SHORT

FEWEST_LANES = 8
WHOLE_ROW = 4  # a row of up to this many vectors is one step of its loop
IN_FLIGHT = 7  # operations that should be ready to run at any time
MOST_LANE_LOADS = 1024  # of a nest with several vectors at a time; more take long to compile
MOST_PERMUTED = 4  # loops; those further out keep their order
MOST_TASKS, MOST_COPIES = 64, 32
# More than two copies of a table are made only while they take no more than this.
COPIES_BYTES = 16 << 20
LEAST_TASK_BYTES = 1024  # of a table, or tasks would write to the same cache lines
LINE_BYTES = 64


class Store(NamedTuple):
    buffer: Buffer
    offset: Expr
    value: Expr
    mask: Expr
    op: str | None  # how the value is combined with what is there; None replaces it

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.offset, self.value, self.mask


class Room(NamedTuple):
    vector_bytes: int
    copies_bytes: float = math.inf  # for the tasks' own copies of tables


class Schedule(NamedTuple):
    loops: dict[Expr, int]  # the variable of each, with its extent, the outermost first
    vector: Expr | None
    width: int = 1
    split: Expr | None = None  # each task takes a part of this loop
    tasks: int = 1
    shared: frozenset[Buffer] = frozenset()  # each task needs its own copy of these
    is_ordered: bool = False  # the stores to one place keep their order
    in_turn: bool = False  # the lanes of a vector must be stored one after the other
    time: float = 0

    @property
    def task(self) -> Expr:
        return variable(self.tasks, "task")

    def steps(self, loop: Expr) -> int:
        """The last step of the vector loop starts early if need be, and so is a whole vector."""
        return math.ceil(self.loops[loop] / (self.width if loop is self.vector else 1))

    def depth(self, variables: frozenset[Expr]) -> int:
        """How many loops are around the work that depends on these variables."""
        return max((n for n, x in enumerate(self.loops, 1) if x in variables), default=0)


class _Access(NamedTuple):
    """Loads or stores whose offsets differ only by constants."""

    buffer: Buffer
    terms: tuple[tuple[Expr, int], ...]
    variables: frozenset[Expr]
    op: str | None  # "load", or that of the stores


def scheduled(
    variables: Sequence[Expr],
    stores: Sequence[Store],
    is_ordered: bool,
    room: Room,
    step: Expr | None,
) -> Schedule:
    """The fastest way by the estimate. If it `is_ordered`, stores to one place keep their order.

    The loop of a `step` is the innermost, and runs in order.
    """
    steps = [step] if step else []
    nest = _Nest([*variables, *steps], stores, room)
    if not variables:
        return Schedule(nest.loops, None, is_ordered=is_ordered)
    fixed = [x for x in nest.loops if is_ordered and nest.shared[x]]
    outer, inner = variables[:-MOST_PERMUTED], variables[-MOST_PERMUTED:]
    options = (
        nest.vectorised([*outer, *order, *steps], vector, vector in fixed)._replace(
            is_ordered=is_ordered
        )
        for order in itertools.permutations(inner)
        if [x for x in (*outer, *order) if x in fixed] == fixed
        for vector in reversed(order)
        if vector not in fixed[:-1]
    )
    split = (x for option in options for x in nest.in_tasks(option))
    return min((x for x in split if x.split not in steps), key=lambda x: x.time)


class _Nest:
    def __init__(self, variables: Sequence[Expr], stores: Sequence[Store], room: Room) -> None:
        self._room, self._stores = room, stores
        exprs = in_order(x for store in stores for x in store.exprs)
        self.loops = {x: x.high + 1 for x in variables}
        self.shared = {x: frozenset(self._shared_along(x)) for x in self.loops}
        self._accesses = collections.Counter(
            _Access(buffer, tuple(terms_of(offset)[0].items()), offset.variables, op)
            for buffer, offset, op in (
                *((x.detail, x.args[0], "load") for x in exprs if x.op == "load"),
                *((x.buffer, x.offset, x.op) for x in stores),
            )
        )
        # By the variables that the work depends on: its time for a vector, and for each lane.
        self._work = collections.defaultdict[frozenset[Expr], list[float]](lambda: [0, 0])
        for expr in exprs:
            time, is_by_lane = _time_of(expr)
            self._work[expr.variables][is_by_lane] += time
        self._work[frozenset(variables)][0] += cost.OPERATION_TIME * len(stores)
        loaded = (x.dtype.itemsize for x in exprs if x.op == "load" and x.variables)
        # Each lane of a lookup has a load of its own, and an offset of four bytes.
        lookups = sum(
            access.op == "load" and any(x.op != "variable" for x, _ in access.terms)
            for access in self._accesses
        )
        has_words = lookups > 0 or any(x.dtype.kind == "f" for x in exprs)
        self._item_bytes = max((*loaded, 4 if has_words else 1))
        self._lanes = max(room.vector_bytes // self._item_bytes, FEWEST_LANES)
        most = MOST_LANE_LOADS / (lookups * self._lanes) if lookups else 1
        self._interleaved = max(min(_vectors_in_flight(exprs), most), 1)

    def _shared_along(self, loop: Expr) -> Iterator[Buffer]:
        """The buffers in which two steps of this loop may store to one place.

        They cannot if every offset is `stride * (step + extent * high) + low`, and all the values
        of `low` lie within one stride. The offset then tells the step.
        """
        found = collections.defaultdict[Buffer, list[tuple[int, int, int]]](list)
        for store in self._stores:
            terms, constant = terms_of(store.offset)
            stride = terms.pop(loop, 0)
            period = abs(stride) * self.loops[loop] or 1
            low = {x: n for x, n in terms.items() if n % period}
            found[store.buffer].append((stride, *bounds_of(low, constant % period)))
        for buffer, each in found.items():
            strides, lows, highs = zip(*each, strict=True)
            if len(set(strides)) > 1 or max(highs) - min(lows) >= abs(strides[0]):
                yield buffer

    def vectorised(self, order: list[Expr], vector: Expr, in_turn: bool) -> Schedule:
        extent, lanes = self.loops[vector], self._lanes
        is_row = extent <= WHOLE_ROW * lanes
        width = lanes * max(
            n for n in (1, 2, 4) if n <= self._interleaved and (n == 1 or 4 * n * lanes <= extent)
        )
        plan = Schedule({x: self.loops[x] for x in order}, vector, extent if is_row else width)
        trips = [1, *itertools.accumulate(map(plan.steps, order), lambda a, b: a * b)]
        registers = math.ceil(plan.width * self._item_bytes / self._room.vector_bytes)
        time: float = cost.LOOP_TIME * sum(trips[:-1])
        for variables, (whole, by_lane) in self._work.items():
            each = (
                whole * registers + by_lane * plan.width if vector in variables else whole + by_lane
            )
            time += trips[plan.depth(variables)] * each
        for access, count in self._accesses.items():
            time += trips[plan.depth(access.variables)] * self._time(plan, access, count, registers)
        return plan._replace(time=time, in_turn=in_turn)

    def _time(self, plan: Schedule, access: _Access, count: int, registers: int) -> float:
        """The time of `count` neighbouring loads or stores, each time that they run."""
        terms, size, is_load = dict(access.terms), access.buffer.dtype.itemsize, access.op == "load"
        assert plan.vector is not None
        looked_up = [x for x in terms if x.op != "variable"]
        stride = abs(terms.get(plan.vector, 0))
        is_scattered = any(plan.vector in x.variables for x in looked_up) or (
            stride > (SHORT if is_load else count)
        )
        places = plan.width if is_scattered else 1
        time = cost.OPERATION_TIME * count * (1 if is_load else 2)
        if is_scattered:
            time *= registers * (count > 1) * min(count, SHORT)  # to shuffle them
            time += places * (cost.LANE_LOAD_TIME if is_load else cost.LANE_STORE_TIME)
        elif stride:
            time *= registers * stride
        elif not is_load:
            time += cost.LANE_SUM_TIME * count
        # It waits for memory if the innermost loop that moves it goes far.
        moving = [x for x in plan.loops if x in access.variables and plan.steps(x) > 1][-1:]
        if any(x in term.variables for term in looked_up for x in moving):
            first = min(
                plan.depth(frozenset([x]))
                for y in looked_up
                for x in y.variables & plan.loops.keys()
            )
            outer = set(list(plan.loops)[: first - 1])
            low, high = bounds_of({x: n for x, n in terms.items() if x not in outer}, 0)
            return time + places * cost.waiting_time((high - low) * size)
        steps = (abs(terms.get(x, 0)) for x in (*moving, *[plan.vector] * is_scattered))
        is_far = any(
            n * size > max(LINE_BYTES, stride * plan.width * size * (not is_scattered))
            for n in steps
        )
        return time + is_far * places * cost.waiting_time(access.buffer.bytes)

    def in_tasks(self, plan: Schedule) -> Iterator[Schedule]:
        yield plan._replace(time=cost.time_in_tasks(plan.time, 1))
        for position, loop in enumerate(plan.loops):
            shared, most = self.shared[loop], self._most_tasks(plan, loop)
            copy_bytes = sum(buffer.bytes for buffer in shared) * (1 + plan.is_ordered)
            restarts = math.prod(map(plan.steps, list(plan.loops)[:position]))
            for tasks in (1 << n for n in range(1, most.bit_length())):
                if tasks * copy_bytes > self._room.copies_bytes or (
                    tasks > 2 and tasks * copy_bytes > COPIES_BYTES
                ):
                    break
                time = plan.time + tasks * restarts * cost.RESTART_TIME
                time = cost.time_in_tasks(time, tasks) + cost.STORING_TIME * tasks * copy_bytes
                yield plan._replace(split=loop, tasks=tasks, shared=shared, time=time)

    def _most_tasks(self, plan: Schedule, loop: Expr) -> int:
        # The last two steps of the vector loop may overlap, so one task must have both.
        most = [plan.steps(loop) // (1 + (loop is plan.vector)), MOST_TASKS]
        for store in self._stores:
            if store.buffer in self.shared[loop]:
                # Copies are combined in order, which must be that of the updates that replace.
                is_first = loop is next(x for x in plan.loops if self.shared[x])
                can_copy = store.op or (is_first and store.buffer.dtype.itemsize < 8)
                most.append(MOST_COPIES if can_copy else 1)
            elif store.op:
                stride = abs(terms_of(store.offset)[0][loop]) * store.buffer.dtype.itemsize
                most.append(stride * plan.loops[loop] // LEAST_TASK_BYTES)
        return min(most)


def _vectors_in_flight(exprs: Sequence[Expr]) -> float:
    """A lookup takes long, so work that is mostly one chain needs several vectors at a time."""
    depths: dict[Expr, int] = {}
    for expr in exprs:
        depths[expr] = bool(expr.variables) + max((depths[x] for x in expr.args), default=0)
    return IN_FLIGHT * max(depths.values()) / max(sum(map(bool, depths.values())), 1)


def _time_of(expr: Expr) -> tuple[float, bool]:
    """The time of an operation, and whether it takes that for each lane."""
    if expr.op in ("constant", "variable", "load", "bitcast", "affine", "carry", "step", "stepped"):
        return 0, False
    if expr.op in ("div", "rem"):
        by_lane = expr.args[1].op != "constant" if is_integer(expr.dtype) else expr.op == "rem"
        return cost.DIVISION_TIME * (1 + 2 * by_lane), by_lane
    return cost.FUNCTION_TIME if expr.op == "library" else cost.OPERATION_TIME, False
