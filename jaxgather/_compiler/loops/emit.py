"""Emits the nests of a call as LLVM functions, with the loop that the schedule chose as vectors."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxgather._backends.llvm import Processor
from jaxgather._compiler.loops.expressions import (
    BOOL,
    INT32,
    TRUE,
    Buffer,
    Expr,
    bounds_of,
    fits,
    identity,
    in_order,
    is_integer,
    terms_of,
    value_of,
)
from jaxgather._compiler.loops.llvm_text import (
    Value,
    Writer,
    llvm_type,
    number,
    numbers,
    repeated,
    vector_type,
)
from jaxgather._compiler.loops.nests import Nest
from jaxgather._compiler.loops.schedule import LONGEST_STRIDE, Store

LONGEST_RUN = 16  # neighbouring elements that a lane loads or stores at once

# For floats, signed integers and unsigned ones. Those that start with `llvm.` are functions.
_BINARY = {
    **{name: (f"f{name}", name, name) for name in ("add", "sub", "mul")},
    **{name: (f"f{name}", f"s{name}", f"u{name}") for name in ("div", "rem")},
    **{name: (name,) * 3 for name in ("and", "or", "xor", "shl", "lshr", "ashr")},
    **{name: (f"llvm.{name}imum", f"llvm.s{name}", f"llvm.u{name}") for name in ("min", "max")},
}
_COMPARISONS = {
    **{name: (f"fcmp o{name}", f"icmp s{name}", f"icmp u{name}") for name in ("lt", "le")},
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}


def module(nests: Sequence[Nest], buffers: Sequence[Buffer], processor: Processor) -> str:
    """Functions `nest0`, `nest1` and so on, of a task's number and an array of the `buffers`."""
    lines, declarations = [], dict[str, None]()
    for n, nest in enumerate(nests):
        emitter = _Emitter(nest, {x: k for k, x in enumerate(buffers)}, processor)
        lines += [
            f"define void @nest{n}(i64 %task, ptr %buffers) #0 {{",
            *emitter.lines(),
            "ret void\n}",
        ]
        declarations |= emitter.declarations
    bits = 8 * processor.vector_bytes
    attributes = f'nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    return "\n".join([*lines, *declarations, f"attributes #0 = {{ {attributes} }}"])


def _kind(dtype: np.dtype) -> int:
    return {"f": 0, "i": 1}.get(dtype.kind, 2)


def _in_memory(buffer: Buffer) -> str:
    return "i8" if buffer.dtype == BOOL else llvm_type(buffer.dtype)


def _runs(constants: Sequence[int]) -> Iterator[range]:
    """Divides `constants` into runs that count up by one."""
    first = 0
    for n in range(1, len(constants) + 1):
        if n == len(constants) or constants[n] != constants[n - 1] + 1 or n - first == LONGEST_RUN:
            yield range(first, n)
            first = n


def _row_of(offset: Expr) -> tuple[tuple[Expr, int], ...]:
    return tuple(terms_of(offset)[0].items())


class _Emitter(Writer):
    def __init__(self, nest: Nest, buffers: Mapping[Buffer, int], processor: Processor) -> None:
        super().__init__(len(nest.schedule.loops))
        self._plan, self._stores = nest
        self._buffers, self._processor = buffers, processor
        self._values: dict[Expr, Value] = {}
        self._steps = {x: Value(f"%i{n}", "i64", 0, n) for n, x in enumerate(self._plan.loops, 1)}
        self._exprs = in_order(x for store in self._stores for x in store.exprs)
        self._rows = collections.defaultdict[object, set[int]](set)  # the constants that are loaded
        for expr in self._exprs:
            if expr.op == "load":
                self._rows[expr.detail, _row_of(expr.args[0])].add(terms_of(expr.args[0])[1])

    def lines(self) -> list[str]:
        plan, loops = self._plan, []
        for expr in self._exprs:
            if expr.op not in ("variable", "affine"):  # an address needs only the terms of its sum
                self._values[expr] = self._emitted(expr)
        self._store_all()
        for variable, step in self._steps.items():
            ends = [number(n, "i64") for n in (0, plan.steps(variable))]
            if variable is plan.split:
                shares = [
                    self.operation("add", Value("%task", "i64"), number(n, "i64")) for n in (0, 1)
                ]
                shares = [self.operation("mul", x, ends[1]) for x in shares]
                ends = [self.operation("udiv", x, number(plan.tasks, "i64")) for x in shares]
            loops.append((step.name, ends[0].name, ends[1].name))
        return self.text(loops)

    def _value(self, expr: Expr) -> Value:
        if expr.op != "affine":
            return self._values[expr]
        return self._sum(*terms_of(expr), llvm_type(expr.dtype), with_lanes=True)

    def _counter(self, variable: Expr) -> Value:
        """A variable's value, in the first lane if its loop is the vector loop."""
        plan = self._plan
        if variable is plan.task:
            return Value("%task", "i64")
        if variable not in self._steps:  # another loop has taken it over
            return number(0, "i64")
        if variable is not plan.vector:
            return self._steps[variable]
        start = self.operation("mul", self._steps[variable], number(plan.width, "i64"))
        last = number(plan.loops[variable] - plan.width, "i64")
        return self.call("llvm.umin", start, last) if plan.loops[variable] % plan.width else start

    def _sum(
        self, terms: Mapping[Expr, int], constant: int, element: str, *, with_lanes: bool
    ) -> Value:
        bits, parts = int(element[1:]), []

        def wrapped(n: int) -> int:
            return (n + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)

        for term, factor in terms.items():
            value = self._counter(term) if term.op == "variable" else self._values[term]
            value = self._resized(value, term, element)
            parts.append(
                value
                if factor == 1
                else self.operation("mul", value, number(wrapped(factor), element))
            )
            if term is self._plan.vector and with_lanes:
                parts.append(
                    numbers((wrapped(n * factor) for n in range(self._plan.width)), element)
                )
        # What changes least is added first, so that it leaves the inner loops.
        parts.sort(key=lambda x: (x.lanes, x.depth))
        parts += [number(wrapped(constant), element)] * bool(constant or not parts)
        return functools.reduce(functools.partial(self.operation, "add"), parts)

    def _resized(self, value: Value, source: Expr, element: str) -> Value:
        grows = int(element[1:]) > int(value.element[1:])
        return self.convert(
            ("sext" if source.low < 0 else "zext") if grows else "trunc", value, element
        )

    def _binary(self, op: str, dtype: np.dtype, a: Value, b: Value) -> Value:
        name = _BINARY[op][_kind(dtype)]
        if name.startswith("llvm."):
            return self.call(name, *self.alike([a, b]))
        return self.operation(name, a, b)

    def _emitted(self, expr: Expr) -> Value:
        op, element = expr.op, llvm_type(expr.dtype)
        if op == "load":
            return self._load(expr.detail, expr.args[0])
        if op == "is new":
            (variable,) = expr.args
            due = self.operation("mul", self._steps[variable], number(self._plan.width, "i64"))
            old = self.convert("trunc", self.operation("sub", due, self._counter(variable)), "i32")
            return self.operation("icmp sge", numbers(range(self._plan.width), "i32"), old, "i1")
        args = list(map(self._value, expr.args))
        if op in _BINARY:
            return self._binary(op, expr.dtype, *args)
        if op in _COMPARISONS:
            return self.operation(_COMPARISONS[op][_kind(expr.args[0].dtype)], *args, element="i1")
        match op:
            case "constant":
                return self._constant(expr)
            case "select":
                return self.select(*args)
            case "bitcast":
                return self.convert("bitcast", args[0], element)
            case "cast":
                return self._cast(args[0], expr.args[0], expr.dtype)
            case "negate":
                return self.put(element, args[0].lanes, "fneg {}", *args)
            case "leading zeros":
                return self.call("llvm.ctlz", *args, number(0, "i1"))
            case "intrinsic":
                return self.call(f"llvm.{expr.detail}", *self.alike(args))
            case "library":
                return self._library(expr, self.alike(args))
        return self._total(expr, *args)

    def _constant(self, expr: Expr) -> Value:
        element = llvm_type(expr.dtype)
        if is_integer(expr.dtype):
            return number(value_of(expr), element)
        bits = number(int.from_bytes(expr.detail, "little"), f"i{8 * expr.dtype.itemsize}")
        is_plain = element != bits.element and not math.isnan(value_of(expr))
        return (
            number(float(value_of(expr)), element)
            if is_plain
            else self.convert("bitcast", bits, element)
        )

    def _cast(self, value: Value, source: Expr, dtype: np.dtype) -> Value:
        element = llvm_type(dtype)
        if is_integer(source.dtype):
            if is_integer(dtype):
                return self._resized(value, source, element)
            is_signed = fits((source.low, source.high), np.dtype(f"i{source.dtype.itemsize}"))
            return self.convert(
                "sitofp" if is_signed and source.dtype != BOOL else "uitofp", value, element
            )
        if is_integer(dtype):  # a result that is out of range is never selected
            made = self.convert("fptosi" if dtype.kind == "i" else "fptoui", value, element)
            return self.put(element, made.lanes, "freeze {}", made)
        if dtype.itemsize == 2:
            return self.convert("bitcast", self.convert("fptrunc", value, "half"), element)
        value = self.convert("bitcast", value, "half") if source.dtype.itemsize == 2 else value
        return self.convert(
            "fpext" if dtype.itemsize > source.dtype.itemsize else "fptrunc", value, element
        )

    def _library(self, expr: Expr, args: list[Value]) -> Value:
        """Calls the function on whole registers, even for a scalar, so all lanes round alike."""
        lanes, width = args[0].lanes, self._processor.vector_bytes // expr.dtype.itemsize
        symbol, parts = self._processor.functions[expr.detail], []
        for first in range(0, lanes or 1, width):
            picks = [min(n, lanes - 1) for n in range(first, first + width)]
            own = [self.shuffle([x], picks) if lanes else self.splat(x, width) for x in args]
            parts.append(self.call(symbol, *own))
        types = ", ".join([parts[0].type] * len(args))
        self.declarations[f"declare {parts[0].type} @{symbol}({types}) #0"] = None
        if lanes:
            return self.shuffle(parts, range(lanes))
        return self.put(args[0].element, 0, "extractelement {}, i32 0", *parts)

    def _total(self, expr: Expr, term: Value) -> Value:
        """Combines a term over the loops beyond a depth, and perhaps over the lanes."""
        op, depth, over_lanes = expr.detail
        total = self.splat(term, self._plan.width * over_lanes)._replace(depth=depth)
        if depth < (inner := len(self._plan.loops)):
            start = self.splat(self._constant(identity(op, expr.dtype)), total.lanes)
            cell = self.local(total.type)
            self.line(f"store {start}, {cell}", depth, is_late=False)
            before = self.fixed(total._replace(depth=inner), f"load {total.type}, {cell}")
            self.line(f"store {self._binary(op, expr.dtype, before, term)}, {cell}", inner)
            total = self.fixed(total._replace(is_late=True), f"load {total.type}, {cell}")
        if not over_lanes:
            return total
        name = _BINARY[op][_kind(expr.dtype)].replace("llvm.m", "fm").removeprefix("llvm.")
        start = f"{self._constant(identity(op, expr.dtype))}, " * (name in ("fadd", "fmul"))
        text = f"call {'reassoc' * bool(start)} {total.element} @llvm.vector.reduce.{name}({start}{{}})"
        return self.put(total.element, 0, text, total)

    def _address(self, buffer: Buffer, offset: Expr, constant: int) -> tuple[Value, int | Value]:
        """The address that all lanes share, and their distances from it: a stride, or a vector."""
        terms, vector = terms_of(offset)[0], self._plan.vector
        varying = {x: n for x, n in terms.items() if x.op != "variable" and self._values[x].lanes}
        stride = terms.get(vector, 0) if vector else 0
        place = f"getelementptr ptr, ptr %buffers, i64 {self._buffers[buffer]}"
        start = self.put("ptr", 0, "load ptr, {}", self.put("ptr", 0, place))
        shared = {x: n for x, n in terms.items() if x not in varying}
        start = self._moved(buffer, start, self._sum(shared, constant, "i64", with_lanes=False))
        if not varying:
            return start, stride
        low, high = bounds_of(varying, 0)
        reach = abs(stride) * self._plan.width
        element = "i32" if fits((low - reach, high + reach), INT32) else "i64"
        distances = self._sum(varying, 0, element, with_lanes=False)
        return start, self.operation(
            "add", distances, self._strided(stride, element)
        ) if stride else distances

    def _strided(self, stride: int, element: str = "i64") -> Value:
        return numbers((n * stride for n in range(self._plan.width)), element)

    def _moved(self, buffer: Buffer, address: Value, by: Value) -> Value:
        text = f"getelementptr {_in_memory(buffer)}, {{}}, {{}}"
        return self.put("ptr", by.lanes, text, address, by)

    def _read(self, buffer: Buffer, address: Value, count: int) -> Value:
        element = _in_memory(buffer)
        return self.put(
            element, count, f"load {vector_type(element, count)}, {{}}, align 1", address
        )

    def _load(self, buffer: Buffer, offset: Expr) -> Value:
        """Neighbouring elements, such as a point's coordinates, are loaded together."""
        constant, width = terms_of(offset)[1], self._plan.width
        constants = sorted(self._rows[buffer, _row_of(offset)])
        run = next(x for x in _runs(constants) if constants.index(constant) in x)
        first, count = constants[run.start], len(run)
        address, lanes = self._address(buffer, offset, first)
        if lanes in (0, 1):
            value = self._read(buffer, self._address(buffer, offset, constant)[0], lanes and width)
        elif isinstance(lanes, int) and 0 < lanes <= max(LONGEST_STRIDE, count):
            block = self._read(buffer, address, (width - 1) * lanes + count)
            value = self.shuffle([block], [n * lanes + constant - first for n in range(width)])
        else:
            distances = self._strided(lanes) if isinstance(lanes, int) else lanes
            value = self._gathered(buffer, address, distances, count, constant - first)
        return (
            self.operation("icmp ne", value, number(0, "i8"), "i1")
            if buffer.dtype == BOOL
            else value
        )

    def _gathered(
        self, buffer: Buffer, address: Value, distances: Value, count: int, column: int
    ) -> Value:
        """Loads lane by lane. Gather instructions are no faster, and often far slower."""
        rows, padded = [], 1 << (count - 1).bit_length()
        for lane in range(distances.lanes):
            distance = self.put(distances.element, 0, f"extractelement {{}}, i32 {lane}", distances)
            place = self._moved(buffer, address, distance)
            rows.append(self._read(buffer, place, count * (count > 1)))
        if count > 1:
            rows = [self.shuffle([row], range(padded)) for row in rows]
            return self.shuffle(rows, range(column, padded * len(rows), padded))
        made = Value("poison", rows[0].element, len(rows))
        for lane, row in enumerate(rows):
            made = self.put(
                row.element, len(rows), f"insertelement {{}}, {{}}, i32 {lane}", made, row
            )
        return made

    def _store_all(self) -> None:
        rows = collections.defaultdict[object, list[Store]](list)
        for n, store in enumerate(self._stores):
            # Stores that must keep their order share a row only with their neighbours.
            is_fixed = self._plan.is_ordered
            same = _row_of(store.offset), store.buffer, store.mask
            earlier = next(reversed(rows), (None, None))
            rows[
                (same, 0) if not is_fixed else earlier if earlier[0] == same else (same, n)
            ].append(store)
        by_lane = collections.defaultdict[int, list[str]](list)  # by depth
        for row in rows.values():
            if not self._plan.is_ordered:
                row.sort(key=lambda store: terms_of(store.offset)[1])
            for run in _runs([terms_of(store.offset)[1] for store in row]):
                self._store([row[n] for n in run], by_lane)
        for depth, lines in by_lane.items():
            for line in repeated(f"%lane{depth}", "0", str(self._plan.width), lines):
                self.line(line, depth)

    def _store(self, run: list[Store], by_lane: dict[int, list[str]]) -> None:
        """Stores neighbouring elements. What each lane must do by itself is added to `by_lane`."""
        buffer, offset, _, test, _ = run[0]
        element, count, width = _in_memory(buffer), len(run), self._plan.width
        values = [self.convert("zext", self._value(store.value), element) for store in run]
        address, lanes = self._address(buffer, offset, terms_of(offset)[1])
        mask = self._value(test)
        depth = (
            len(self._plan.loops)
            if self._plan.is_ordered
            else max(x.depth for x in (address, mask, *values))
        )
        depth = max(depth, self._plan.depth(offset.variables))
        if lanes == 0 and not (self._plan.in_turn or any(x.lanes for x in (mask, *values))):
            for n, value in enumerate(values):
                self._update(
                    run[0], self._moved(buffer, address, number(n, "i64")), value, mask, depth
                )
            return
        order = [n * width + lane for lane in range(width) for n in range(count)]
        block = self.shuffle([self.splat(value, width) for value in values], order)
        if lanes == count and not self._plan.in_turn:
            mask = (
                self.shuffle([mask], [n // count for n in range(width * count)])
                if mask.lanes
                else mask
            )
            self._update(run[0], address, block, mask, depth)
            return
        places = self._moved(
            buffer, address, self._strided(lanes) if isinstance(lanes, int) else lanes
        )
        if test is not TRUE:  # the lanes that are dropped go to a spare place
            spare = self._moved(buffer, self.local(block.type), self._strided(count))
            places = self.select(mask, places, spare)
        by_lane[depth] += self._update_by_lane(run[0], places, block, depth)

    def _update(self, like: Store, address: Value, value: Value, mask: Value, depth: int) -> None:
        if like.op or like.mask is not TRUE:
            place = value._replace(depth=depth, is_late=True)
            old = self.fixed(place, f"load {value.type}, {address}, align 1")
            value = self._binary(like.op, like.buffer.dtype, old, value) if like.op else value
            value = value if like.mask is TRUE else self.select(mask, value, old)
        self.line(f"store {value}, {address}, align 1", depth)

    def _update_by_lane(self, like: Store, places: Value, block: Value, depth: int) -> list[str]:
        """The vectors go to the stack, and a loop over the lanes takes each row from there."""
        lane, row = Writer(0, self.name()), block.lanes // places.lanes
        found = []
        for vector, count in ((places, 0), (block, row)):
            cell, type_ = self.local(vector.type), vector_type(vector.element, count * (count > 1))
            self.line(f"store {vector}, {cell}", depth)
            text = f"getelementptr [{count or 1} x {vector.element}], {cell}, i64 %lane{depth}"
            address = lane.put("ptr", 0, text)
            found.append(
                lane.put(
                    vector.element, count * (count > 1), f"load {type_}, {{}}, align 1", address
                )
            )
        address, value = found
        if like.op:
            old = lane.put(value.element, value.lanes, f"load {value.type}, {{}}, align 1", address)
            value = _Emitter._binary(lane, like.op, like.buffer.dtype, old, value)
        return [*lane.text([]), f"store {value}, {address}, align 1"]
