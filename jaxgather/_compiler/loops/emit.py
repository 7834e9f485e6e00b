"""Emits the nests of a call as LLVM functions. A value is a vector if it varies with the lanes."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxgather._backends.llvm import Processor
from jaxgather._compiler.loops.expressions import (
    BOOL,
    Buffer,
    Expr,
    fits,
    identity,
    is_integer,
)
from jaxgather._compiler.loops.llvm_text import (
    INSTRUCTIONS,
    Value,
    llvm_type,
    number,
    numbers,
    power_of_two,
)
from jaxgather._compiler.loops.memory import TASK, MemoryWriter
from jaxgather._compiler.loops.nests import Nest


def module(nests: Sequence[Nest], buffers: Sequence[Buffer], processor: Processor) -> str:
    """A function for each nest, of a task's number and an array of the `buffers`."""
    lines, declarations = [], dict[str, None]()
    for n, nest in enumerate(nests):
        emitter = _Emitter(nest, {buffer: k for k, buffer in enumerate(buffers)}, processor)
        lines += [
            f"define void @nest{n}({TASK}, ptr %buffers) #0 {{",
            *emitter.lines(),
            "ret void\n}",
        ]
        declarations |= emitter.declarations
    bits = 8 * processor.vector_bytes
    attributes = f'nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    return "\n".join([*lines, *declarations, f"attributes #0 = {{ {attributes} }}"])


class _Emitter(MemoryWriter):
    def __init__(self, nest: Nest, buffers: Mapping[Buffer, int], processor: Processor) -> None:
        super().__init__(nest, buffers)
        self._processor = processor
        self.declarations: dict[str, None] = {}
        self._cells: dict[Expr, Value] = {}  # where each carry is kept between the steps
        self._tests: dict[Value, None] = {}  # a `while_loop` goes on while any of these holds

    def lines(self) -> list[str]:
        plan, loops = self.plan, []
        for expr in self.exprs:
            if expr.op not in ("variable", "affine"):  # an address needs only the terms of its sum
                self.values[expr] = self._emitted(expr)
        self.store_all()
        for variable, step in self.steps.items():
            first, end = number(0), number(plan.steps(variable))
            if variable is plan.split:
                shares = (
                    self.operation("mul", x, end)
                    for x in (TASK, self.operation("add", TASK, number(1)))
                )
                first, end = [self.operation("udiv", x, number(plan.tasks)) for x in shares]
            loops.append((step.name, first.name, end))
        if self._tests:
            each = (self.across_lanes("or", BOOL, x) if x.lanes else x for x in self._tests)
            loops[-1] = (
                *loops[-1][:2],
                functools.reduce(functools.partial(self.operation, "or"), each),
            )
        return self.text(loops)

    def _emitted(self, expr: Expr) -> Value:
        op, element = expr.op, llvm_type(expr.dtype)
        if op == "load":
            return self.load(expr.detail, expr.args[0])
        if op == "is new":
            (variable,), width = expr.args, self.plan.width
            due = self.operation("mul", self.steps[variable], number(width))
            old = self.convert("trunc", self.operation("sub", due, self.counter(variable)), "i32")
            return self.operation("icmp sge", numbers(range(width), "i32"), old)
        if op == "carry":
            return self._carry(expr)
        if op == "stepped":  # a carry is stored once, after its last step
            value, depth = self.value(expr.args[0]), len(self.plan.loops) - 1
            return value._replace(depth=depth, is_late=True) if expr.detail else value
        args = list(map(self.value, expr.args))
        match op:
            case "step":
                before, after, *tests = args
                self._keep(self._cells[expr.args[0]], self.splat(after, before.lanes))
                self._tests |= dict.fromkeys(tests)
                return after
            case _ if op in INSTRUCTIONS:
                return self.binary(op, expr.args[0].dtype, *args)
            case "constant":
                return self.constant(expr)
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

    def _carry(self, expr: Expr) -> Value:
        lanes = self.plan.width * (self.plan.vector in expr.variables)
        start, inner = self.splat(self.value(expr.args[0]), lanes), len(self.plan.loops)
        self._cells[expr] = self._cell(start, inner - 1)
        return self._held(self._cells[expr], start._replace(depth=inner))

    def _cell(self, start: Value, depth: int) -> Value:
        """A variable that is set to `start` before the loop at this depth."""
        cell = self.local(padded := self.padded(start))
        self.line(f"store {padded}, {cell}", depth, is_late=False)
        return cell

    def _held(self, cell: Value, like: Value) -> Value:
        padded = like._replace(lanes=like.lanes and power_of_two(like.lanes))
        return self.first_lanes(self.fixed(padded, f"load {padded.type}, {cell}"), like.lanes)

    def _keep(self, cell: Value, value: Value) -> None:
        self.line(f"store {self.padded(value)}, {cell}", len(self.plan.loops))

    def _cast(self, value: Value, source: Expr, dtype: np.dtype) -> Value:
        element, size = llvm_type(dtype), source.dtype.itemsize
        if is_integer(source.dtype) and is_integer(dtype):
            return self.resized(value, source, element)
        if is_integer(source.dtype):
            is_signed = source.dtype != BOOL and fits(
                (source.low, source.high), np.dtype(f"i{size}")
            )
            return self.convert("sitofp" if is_signed else "uitofp", value, element)
        if is_integer(dtype):  # out of range it is undefined, and the formula then selects another
            made = self.convert("fptosi" if dtype.kind == "i" else "fptoui", value, element)
            return self.put(element, made.lanes, "freeze {}", made)
        if dtype.itemsize == 2:
            return self.convert("bitcast", self.convert("fptrunc", value, "half"), element)
        value = self.convert("bitcast", value, "half") if size == 2 else value
        return self.convert("fpext" if dtype.itemsize > size else "fptrunc", value, element)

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
        return self.shuffle(parts, range(lanes)) if lanes else self.lane(parts[0], 0)

    def _total(self, expr: Expr, term: Value) -> Value:
        """Combines a term over the loops beyond a depth, and perhaps over the lanes."""
        op, depth, over_lanes = expr.detail
        total = self.splat(term, self.plan.width * over_lanes)
        if depth < (inner := len(self.plan.loops)):
            start = self.splat(self.constant(identity(op, expr.dtype)), total.lanes)
            cell = self._cell(start, depth)
            before = self._held(cell, total._replace(depth=inner))
            self._keep(cell, self.binary(op, expr.dtype, before, term))
            total = self._held(cell, total._replace(depth=depth, is_late=True))
        return self.across_lanes(op, expr.dtype, total) if over_lanes else total
