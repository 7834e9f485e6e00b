"""Emits addresses, loads and stores.

Elements whose offsets count up by one, such as a point's coordinates, form a *run*. Each lane loads
or stores its run at once, and shuffles turn the runs into a vector for each element.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxgather._compiler.cost import LARGEST_CACHED_BYTES
from jaxgather._compiler.loops.expressions import (
    BOOL,
    INT32,
    TRUE,
    Buffer,
    Expr,
    bounds_of,
    fits,
    in_order,
    terms_of,
)
from jaxgather._compiler.loops.llvm_text import (
    Value,
    Writer,
    branched,
    llvm_type,
    number,
    numbers,
    power_of_two,
    repeated,
)
from jaxgather._compiler.loops.lookups import SHORT
from jaxgather._compiler.loops.nests import Nest
from jaxgather._compiler.loops.schedule import Store

TASK = Value("%task", "i64")
LONGEST_RUN = 16
# A nest with up to this many scattered runs looks for vectors whose lanes share an address, and its
# loop over the lanes takes several at a time.
FEW_RUNS, UNROLLED_LANES = 4, 4


class _Scattered(NamedTuple):
    """A run that each lane stores at an address of its own."""

    like: Store
    places: Value
    values: list[Value]


def _in_memory(buffer: Buffer) -> str:
    return "i8" if buffer.dtype == BOOL else llvm_type(buffer.dtype)


def _runs(constants: Sequence[int]) -> Iterator[range]:
    first = 0
    for n in range(1, len(constants) + 1):
        if n == len(constants) or constants[n] != constants[n - 1] + 1 or n - first == LONGEST_RUN:
            yield range(first, n)
            first = n


def _row(buffer: Buffer, offset: Expr) -> tuple[object, ...]:
    """What the elements of a run have in common."""
    return buffer, *terms_of(offset)[0].items()


def _constant(store: Store) -> int:
    return terms_of(store.offset)[1]


def _update(
    writer: Writer, like: Store, address: Value, value: Value, mask: Value | None, depth: int = 0
) -> None:
    if like.op or mask:
        place = value._replace(depth=depth, is_late=True)
        old = writer.fixed(place, f"load {value.type}, {address}, align 1")
        value = writer.binary(like.op, like.buffer.dtype, old, value) if like.op else value
        value = writer.select(mask, value, old) if mask else value
    writer.line(f"store {value}, {address}, align 1", depth)


def _interleaved(writer: Writer, values: Sequence[Value]) -> Value:
    width = values[0].lanes
    return writer.shuffle(values, [n * width + k for k in range(width) for n in range(len(values))])


class MemoryWriter(Writer):
    def __init__(self, nest: Nest, buffers: Mapping[Buffer, int]) -> None:
        super().__init__(len(nest.schedule.loops))
        self.plan, self._stores, self._buffers = *nest, buffers
        self.exprs = in_order(x for store in self._stores for x in store.exprs)
        self.values: dict[Expr, Value] = {}
        self.steps = {x: Value(f"%i{n}", "i64", 0, n) for n, x in enumerate(self.plan.loops, 1)}
        self._loaded = collections.defaultdict[object, set[int]](set)  # the constants of each row
        for expr in self.exprs:
            if expr.op == "load":
                self._loaded[_row(expr.detail, *expr.args)].add(terms_of(*expr.args)[1])

    def value(self, expr: Expr) -> Value:
        if expr.op != "affine":
            return self.values[expr]
        return self._sum(*terms_of(expr), llvm_type(expr.dtype), with_lanes=True)

    def counter(self, variable: Expr) -> Value:
        """A variable's value, in the first lane if its loop is the vector loop."""
        plan = self.plan
        if variable is not plan.vector:
            return TASK if variable is plan.task else self.steps[variable]
        start = self.operation("mul", self.steps[variable], number(plan.width))
        last = number(plan.loops[variable] - plan.width)
        return self.call("llvm.umin", start, last) if plan.loops[variable] % plan.width else start

    def resized(self, value: Value, source: Expr, element: str) -> Value:
        grows, widening = (
            int(element[1:]) > int(value.element[1:]),
            "sext" if source.low < 0 else "zext",
        )
        return self.convert(widening if grows else "trunc", value, element)

    def _sum(
        self, terms: Mapping[Expr, int], constant: int, element: str, *, with_lanes: bool
    ) -> Value:
        half, parts = 1 << int(element[1:]) - 1, []

        def wrapped(n: int) -> int:  # only the whole sum is known to fit
            return (n + half) % (2 * half) - half

        for term, factor in terms.items():
            value = self.counter(term) if term.op == "variable" else self.values[term]
            value, by = self.resized(value, term, element), number(wrapped(factor), element)
            parts.append(value if factor == 1 else self.operation("mul", value, by))
            if term is self.plan.vector and with_lanes:
                parts.append(
                    numbers((wrapped(n * factor) for n in range(self.plan.width)), element)
                )
        # What changes least is added first, so that it leaves the inner loops.
        parts.sort(key=lambda x: (x.lanes, x.depth))
        parts += [number(wrapped(constant), element)] * bool(constant or not parts)
        return functools.reduce(functools.partial(self.operation, "add"), parts)

    def _strided(self, stride: int, element: str = "i64") -> Value:
        return numbers((n * stride for n in range(self.plan.width)), element)

    def _address(self, buffer: Buffer, offset: Expr, constant: int) -> tuple[Value, int | Value]:
        """The address that all lanes share, and their distances from it: a stride, or a vector."""
        terms = terms_of(offset)[0]
        varying = {x: n for x, n in terms.items() if x.op != "variable" and self.values[x].lanes}
        shared = {x: n for x, n in terms.items() if x not in varying}
        place = self.moved(Value("%buffers", "ptr"), "ptr", number(self._buffers[buffer]))
        start = self._sum(shared, constant, "i64", with_lanes=False)
        start = self.moved(self.read(place, "ptr"), _in_memory(buffer), start)
        stride = terms.get(self.plan.vector, 0) if self.plan.vector else 0
        if not varying:
            return start, stride
        (low, high), reach = bounds_of(varying, 0), abs(stride) * self.plan.width
        element = "i32" if fits((low - reach, high + reach), INT32) else "i64"
        distances = self._sum(varying, 0, element, with_lanes=False)
        if stride:
            distances = self.operation("add", distances, self._strided(stride, element))
        return start, distances

    def load(self, buffer: Buffer, offset: Expr) -> Value:
        constant, width, element = terms_of(offset)[1], self.plan.width, _in_memory(buffer)
        constants = sorted(self._loaded[_row(buffer, offset)])
        run = next(x for x in _runs(constants) if constants.index(constant) in x)
        count, column = len(run), constant - constants[run.start]
        address, lanes = self._address(buffer, offset, constant - column)
        if isinstance(lanes, int) and lanes in (0, 1):
            value = self.read(self.moved(address, element, number(column)), element, lanes * width)
        elif isinstance(lanes, int) and 0 < lanes <= max(SHORT, count):
            block = self.read(address, element, (width - 1) * lanes + count)
            value = self.shuffle([block], range(column, column + lanes * width, lanes))
        else:
            # Lane by lane, since gather instructions are no faster, and often far slower.
            distances = self._strided(lanes) if isinstance(lanes, int) else lanes
            places = [self.moved(address, element, self.lane(distances, n)) for n in range(width)]
            if count == 1:
                value = self.vector([self.read(place, element) for place in places])
            else:
                padded = power_of_two(count)
                rows = [self.padded(self.read(x, element, count)) for x in places]
                value = self.shuffle(rows, range(column, padded * width, padded))
        return self.operation("icmp ne", value, number(0, "i8")) if buffer.dtype == BOOL else value

    def store_all(self) -> None:
        def key(store: Store) -> object:
            return _row(store.buffer, store.offset), store.mask

        if self.plan.is_ordered:
            rows = [list(row) for _, row in itertools.groupby(self._stores, key)]
        else:
            found = collections.defaultdict[object, list[Store]](list)
            for store in sorted(self._stores, key=_constant):
                found[key(store)].append(store)
            rows = list(found.values())
        scattered = collections.defaultdict[int, list[_Scattered]](list)  # by depth
        for row in rows:
            depth = self.plan.depth(row[0].offset.variables)
            depth = len(self.plan.loops) if self.plan.is_ordered else depth
            for run in _runs(list(map(_constant, row))):
                stores = row[run.start : run.stop]
                depth = max(
                    depth, *(self.value(x).depth for y in stores for x in (y.value, y.mask))
                )
                scattered[depth] += self._store(stores, depth)
        for depth, runs in scattered.items():
            for line in self._lane_by_lane(runs) if runs else ():
                self.line(line, depth)

    def _store(self, run: list[Store], depth: int) -> Iterator[_Scattered]:
        """Stores a run at once if its lanes are neighbours, and otherwise yields it."""
        like, width, count = run[0], self.plan.width, len(run)
        element, mask = (
            _in_memory(like.buffer),
            None if like.mask is TRUE else self.value(like.mask),
        )
        values = [self.convert("zext", self.value(store.value), element) for store in run]
        address, lanes = self._address(like.buffer, like.offset, _constant(like))
        if lanes == 0 and not (self.plan.in_turn or any(x and x.lanes for x in (mask, *values))):
            for n, value in enumerate(values):
                _update(self, like, self.moved(address, element, number(n)), value, mask, depth)
            return
        values = [self.splat(value, width) for value in values]
        # The runs that go lane by lane are stored last, so in order no other may go first.
        must_wait = self.plan.in_turn or (self.plan.is_ordered and count < len(self._stores))
        if lanes == count and not must_wait:
            mask = _interleaved(self, [mask] * count) if mask and mask.lanes else mask
            _update(self, like, address, _interleaved(self, values), mask, depth)
            return
        places = self.moved(
            address, element, self._strided(lanes) if isinstance(lanes, int) else lanes
        )
        if mask:  # the lanes that are dropped go to a spare place
            spare = self.local(values[0]._replace(lanes=width * count))
            places = self.select(mask, places, self.moved(spare, element, self._strided(count)))
        yield _Scattered(like, places, values)

    def _lane_by_lane(self, runs: list[_Scattered]) -> list[str]:
        """The vectors go to the stack, and a loop over the lanes takes each run from there."""
        before, body, step = self.block(), self.block(), Value(self.name(), "i64")
        spilled = []
        for _, places, values in runs:
            # Padding keeps each run within one stored vector, from which the processor forwards it.
            vectors = places, _interleaved(before, [*values, *values][: power_of_two(len(values))])
            spilled.append(cells := list(map(self.local, vectors)))
            for vector, cell in zip(vectors, cells, strict=True):
                before.line(f"store {vector}, {cell}")
        for like, places, _ in runs:  # all the lanes then wait for memory together
            for n in range(places.lanes * (like.buffer.bytes > LARGEST_CACHED_BYTES)):
                before.line(
                    f"call void @llvm.prefetch({before.lane(places, n)}, i32 1, i32 3, i32 1)"
                )
        at_a_time = math.gcd(self.plan.width, UNROLLED_LANES) if len(runs) <= FEW_RUNS else 1
        for n in range(at_a_time):
            lane = body.operation("add", body.operation("mul", step, number(at_a_time)), number(n))
            for (like, _, values), (places, block) in zip(runs, spilled, strict=True):
                count, element = len(values), values[0].element
                place = body.moved(block, f"[{power_of_two(count)} x {element}]", lane)
                value = body.read(place, element, count * (count > 1))
                _update(body, like, body.read(body.moved(places, "ptr", lane), "ptr"), value, None)
        steps = number(self.plan.width // at_a_time)
        lines = [*before.text(), *repeated(step.name, "0", steps, body.text())]
        if len(runs) > FEW_RUNS or not all(run.like.op for run in runs):
            return lines
        # With sorted indices all lanes often share an address, and each would wait for the last.
        test, at_once, alike = self.block(), self.block(), []
        for like, places, values in runs:
            assert like.op is not None
            alike.append(test.operation("icmp eq", places, first := test.lane(places, 0)))
            for n, value in enumerate(values):
                total = at_once.across_lanes(like.op, like.buffer.dtype, value)
                _update(at_once, like, at_once.moved(first, value.element, number(n)), total, None)
        every = functools.reduce(functools.partial(test.operation, "and"), alike)
        are_alike = test.across_lanes("and", BOOL, every)
        return [*test.text(), *branched(self.name(), are_alike, at_once.text(), lines)]
