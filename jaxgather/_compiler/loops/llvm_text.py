"""Writes the LLVM text of one nest. Each instruction goes into the outermost loop that it can."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxgather._compiler.loops.expressions import FLOAT32, Expr, identity, is_integer, value_of
from jaxgather._core.dtypes import sum_dtype

_FLOATS = {"float32": "float", "float64": "double"}

# For floats, signed integers and unsigned ones. Those that start with `llvm.` are functions.
INSTRUCTIONS = {
    **{op: (f"f{op}", op, op) for op in ("add", "sub", "mul")},
    **{op: (f"f{op}", f"s{op}", f"u{op}") for op in ("div", "rem")},
    **{op: (op, op, op) for op in ("and", "or", "xor", "shl", "lshr", "ashr")},
    **{op: (f"llvm.{op}imum", f"llvm.s{op}", f"llvm.u{op}") for op in ("min", "max")},
    **{op: (f"fcmp o{op}", f"icmp s{op}", f"icmp u{op}") for op in ("lt", "le")},
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}


def llvm_type(dtype: np.dtype) -> str:
    """Narrower floats are held as their bits."""
    return "i1" if dtype.kind == "b" else _FLOATS.get(dtype.name, f"i{8 * dtype.itemsize}")


def _instruction(op: str, dtype: np.dtype) -> str:
    return INSTRUCTIONS[op][{"f": 0, "i": 1}.get(dtype.kind, 2)]


class Value(NamedTuple):
    name: str
    element: str  # an LLVM type
    lanes: int = 0  # 0 for a scalar
    depth: int = 0  # how many loops are around it
    is_late: bool = False  # it needs the loops inside its own to have ended

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def number(value: int, element: str = "i64") -> Value:
    return Value(str(value), element)


def numbers(values: Iterable[int], element: str) -> Value:
    each = [f"{element} {n}" for n in values]
    return Value(f"<{', '.join(each)}>", element, len(each))


class Writer:
    def __init__(self, loops: int, prefix: str = "%v") -> None:
        # For each depth, the lines before the next loop and those after it.
        innermost: list[str] = []
        self._lines = [*(([], []) for _ in range(loops)), (innermost, innermost)]
        self._known: dict[str, Value] = {}
        self._prefix, self._names = prefix, 0

    def name(self) -> str:
        self._names += 1
        return f"{self._prefix}.{self._names}"

    def block(self) -> "Writer":
        """A writer of lines that run only sometimes, or repeatedly, and so are moved nowhere."""
        return Writer(0, self.name())

    def line(self, text: str, depth: int = 0, is_late: bool = True) -> None:
        self._lines[min(depth, len(self._lines) - 1)][is_late].append(text)

    def put(self, element: str, lanes: int, text: str, *operands: Value) -> Value:
        """The result of an instruction with no effect. `text` has a `{}` for each operand."""
        if (key := text.format(*operands)) not in self._known:
            depth = max((x.depth for x in operands), default=0)
            is_late = any(x.is_late for x in operands if x.depth == depth)
            like = Value("", element, lanes, depth, is_late)
            self._known[key] = self.fixed(
                like, text.format(*(self._near(x, like) for x in operands))
            )
        return self._known[key]

    def _near(self, value: Value, user: Value) -> Value:
        """LLVM passes a vector into or out of a loop lane by lane, unless it is `padded`."""
        is_beside = (value.depth, value.is_late) == (user.depth, user.is_late)
        if is_beside or not value.name.startswith("%") or (padded := self.padded(value)) is value:
            return value
        return self.first_lanes(
            padded._replace(depth=user.depth, is_late=user.is_late), value.lanes
        )

    def padded(self, value: Value) -> Value:
        """With as many more lanes as make a power of two."""
        return self.shuffle([value], range(power_of_two(value.lanes))) if value.lanes else value

    def first_lanes(self, value: Value, lanes: int) -> Value:
        if lanes == value.lanes:
            return value
        text = f"shufflevector {value}, {value.type} poison, {numbers(range(lanes), 'i32')}"
        return self.fixed(value._replace(lanes=lanes), text)

    def fixed(self, like: Value, text: str) -> Value:
        """The result of an instruction that must run where `like` says, and anew each time."""
        made = Value(self.name(), *like[1:])
        self.line(f"{made.name} = {text}", like.depth, like.is_late)
        return made

    def local(self, like: Value) -> Value:
        return self.fixed(Value("", "ptr"), f"alloca {like.type}, align 64")

    def constant(self, expr: Expr) -> Value:
        element = llvm_type(expr.dtype)
        if is_integer(expr.dtype):
            return number(expr.detail, element)
        if expr.dtype.name in _FLOATS and not np.isnan(value := value_of(expr)):
            return Value(f"0x{struct.pack('>d', value).hex()}", element)
        bits = number(int.from_bytes(expr.detail, "little"), f"i{8 * expr.dtype.itemsize}")
        return self.convert("bitcast", bits, element)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes or not lanes:
            return value
        if not value.name.startswith("%"):
            return Value(f"splat ({value})", value.element, lanes)
        return self.shuffle([self.vector([value])], [0] * lanes)

    def vector(self, scalars: Sequence[Value]) -> Value:
        made = Value("poison", scalars[0].element, len(scalars))
        for n, scalar in enumerate(scalars):
            made = self.put(*made[1:3], f"insertelement {{}}, {{}}, i32 {n}", made, scalar)
        return made

    def lane(self, vector: Value, n: int) -> Value:
        return self.put(vector.element, 0, f"extractelement {{}}, i32 {n}", vector)

    def alike(self, values: Sequence[Value]) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def operation(self, instruction: str, a: Value, b: Value) -> Value:
        a, b = self.alike([a, b])
        if instruction.startswith("llvm."):
            return self.call(instruction, a, b)
        element = "i1" if "cmp" in instruction else a.element
        return self.put(element, a.lanes, f"{instruction} {{}}, {{.name}}", a, b)

    def binary(self, op: str, dtype: np.dtype, a: Value, b: Value) -> Value:
        if sum_dtype(dtype) != dtype:  # a table of 16 bits that is changed in place
            made = self.binary(op, FLOAT32, self._widened(a, dtype), self._widened(b, dtype))
            return self._narrowed(made, dtype)
        if op in ("min", "max") and dtype.kind == "f" and not (a.lanes or b.lanes):
            return self._scalar_extreme(op, a, b, f"i{8 * dtype.itemsize}")
        return self.operation(_instruction(op, dtype), a, b)

    def _widened(self, bits: Value, dtype: np.dtype) -> Value:
        if dtype == np.float16:
            return self.convert("fpext", self.convert("bitcast", bits, "half"), "float")
        wide = self.operation("shl", self.convert("zext", bits, "i32"), number(16, "i32"))
        return self.convert("bitcast", wide, "float")

    def _narrowed(self, x: Value, dtype: np.dtype) -> Value:
        """A NaN of bfloat16 stays one, as its last 16 bits are zero here."""
        if dtype == np.float16:
            return self.convert("bitcast", self.convert("fptrunc", x, "half"), "i16")
        bits, sixteen = self.convert("bitcast", x, "i32"), number(16, "i32")
        is_odd = self.operation("and", self.operation("lshr", bits, sixteen), number(1, "i32"))
        bits = self.operation("add", self.operation("add", bits, number(0x7FFF, "i32")), is_odd)
        return self.convert("trunc", self.operation("lshr", bits, sixteen), "i16")

    def _scalar_extreme(self, op: str, a: Value, b: Value, bits: str) -> Value:
        """LLVM's own would branch on the sign, to tell the zeros apart.

        The two orders of a plain minimum differ only for NaN and for zeros. The union of their bits
        is then a NaN, or the negative zero.
        """

        def signed(x: Value) -> Value:
            return self.put(x.element, 0, "fneg {}", x) if op == "max" else x

        a, b = signed(a), signed(b)
        least = (self.select(self.operation("fcmp olt", x, y), x, y) for x, y in ((a, b), (b, a)))
        union = self.operation("or", *(self.convert("bitcast", x, bits) for x in least))
        return signed(self.convert("bitcast", union, a.element))

    def across_lanes(self, op: str, dtype: np.dtype, vector: Value) -> Value:
        if sum_dtype(dtype) != dtype:
            made = self.across_lanes(op, FLOAT32, self._widened(vector, dtype))
            return self._narrowed(made, dtype)
        name = _instruction(op, dtype).replace("llvm.m", "fm").removeprefix("llvm.")
        start = f"{self.constant(identity(op, dtype))}, " if name in ("fadd", "fmul") else ""
        function = f"{'reassoc ' * bool(start)}{vector.element} @llvm.vector.reduce.{name}"
        return self.put(vector.element, 0, f"call {function}({start}{{}})", vector)

    def select(self, test: Value, a: Value, b: Value) -> Value:
        lanes = max(test.lanes, a.lanes, b.lanes)
        a, b = self.splat(a, lanes), self.splat(b, lanes)
        if lanes and lanes != power_of_two(lanes):  # LLVM would apply a scalar test lane by lane
            test = self.splat(test, lanes)
        return self.put(a.element, lanes, "select {}, {}, {}", test, a, b)

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        text = f"{instruction} {{}} to {vector_type(element, value.lanes)}"
        return self.put(element, value.lanes, text, value)

    def call(self, function: str, *args: Value) -> Value:
        """Calls a function whose result is like its first argument."""
        text = f"call {args[0].type} @{function}({', '.join(['{}'] * len(args))})"
        return self.put(args[0].element, args[0].lanes, text, *args)

    def shuffle(self, parts: Sequence[Value], picks: Sequence[int]) -> Value:
        """Picks lanes from `parts`, which are vectors of one type, as if they were joined."""
        like = parts[0]
        if len(parts) > 2:
            pairs = (parts[n : n + 2] for n in range(0, len(parts), 2))
            return self.shuffle([self.shuffle(x, range(2 * like.lanes)) for x in pairs], picks)
        if len(parts) == 1 and list(picks) == list(range(like.lanes)):
            return like
        second = parts[1] if len(parts) > 1 else Value("poison", like.element, like.lanes)
        mask = numbers(picks, "i32")
        return self.put(like.element, mask.lanes, "shufflevector {}, {}, {}", like, second, mask)

    def moved(self, address: Value, element: str, by: Value) -> Value:
        return self.put("ptr", by.lanes, f"getelementptr {element}, {{}}, {{}}", address, by)

    def read(self, address: Value, element: str, lanes: int = 0) -> Value:
        """Loads from memory that this writer never stores to."""
        return self.put(
            element, lanes, f"load {vector_type(element, lanes)}, {{}}, align 1", address
        )

    def text(self, loops: Sequence[tuple[str, str, Value]] = ()) -> list[str]:
        """All the lines, given each loop's counter, first step and end."""
        lines = self._lines[-1][0]
        for (before, after), loop in zip(self._lines[-2::-1], loops[::-1], strict=True):
            lines = [*before, *repeated(*loop, lines), *after]
        return lines


def repeated(counter: str, first: str, end: Value, body: Sequence[str]) -> list[str]:
    """A loop of at least one step. `end` is a count, or else a test of whether to go on."""
    label = counter[1:]
    more = f"freeze {end}" if end.element == "i1" else f"icmp ult i64 {counter}.next, {end.name}"
    return [
        f"br label {counter}.start\n{label}.start:\nbr label {counter}.step\n{label}.step:",
        f"{counter} = phi i64 [{first}, {counter}.start], [{counter}.next, {counter}.test]",
        *body,
        f"br label {counter}.test\n{label}.test:\n{counter}.next = add nuw nsw i64 {counter}, 1",
        f"{counter}.more = {more}",
        f"br i1 {counter}.more, label {counter}.step, label {counter}.end\n{label}.end:",
    ]


def branched(name: str, test: Value, if_true: Sequence[str], if_false: Sequence[str]) -> list[str]:
    label = name[1:]
    return [
        *(f"br {test}, label {name}.true, label {name}.false\n{label}.true:", *if_true),
        *(f"br label {name}.end\n{label}.false:", *if_false),
        f"br label {name}.end\n{label}.end:",
    ]
