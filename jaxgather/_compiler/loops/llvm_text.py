"""Writes the LLVM text of one nest. Each instruction goes into the outermost loop that it can."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_FLOATS = {"float32": "float", "float64": "double"}


def llvm_type(dtype: np.dtype) -> str:
    """Narrower floats are held as their bits."""
    return "i1" if dtype.kind == "b" else _FLOATS.get(dtype.name, f"i{8 * dtype.itemsize}")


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


def number(value: int | float, element: str) -> Value:
    is_float = element in _FLOATS.values()
    return Value(f"0x{struct.pack('>d', value).hex()}" if is_float else str(value), element)


def numbers(values: Iterable[int], element: str) -> Value:
    each = [f"{element} {'poison' if n is None else n}" for n in values]
    return Value(f"<{', '.join(each)}>", element, len(each))


class Writer:
    def __init__(self, loops: int, prefix: str = "%v") -> None:
        # For each depth, the lines before the next loop and those after it.
        self._lines = [([], []) for _ in range(loops)] + [(list[str](),) * 2]
        self._known: dict[str, Value] = {}
        self._prefix, self._names = prefix, 0
        self.declarations: dict[str, None] = {}

    def name(self) -> str:
        self._names += 1
        return f"{self._prefix}.{self._names}"

    def line(self, text: str, depth: int, is_late: bool = True) -> None:
        self._lines[depth][is_late].append(text)

    def put(self, element: str, lanes: int, text: str, *operands: Value) -> Value:
        """The result of an instruction with no effect. `text` has a `{}` for each operand."""
        text = text.format(*operands)
        if text not in self._known:
            depth = max((x.depth for x in operands), default=0)
            is_late = any(x.is_late for x in operands if x.depth == depth)
            self._known[text] = self.fixed(Value("", element, lanes, depth, is_late), text)
        return self._known[text]

    def fixed(self, like: Value, text: str) -> Value:
        """The result of an instruction that must run where `like` says, and anew each time."""
        made = like._replace(name=self.name())
        self.line(f"{made.name} = {text}", like.depth, like.is_late)
        return made

    def local(self, type_: str) -> Value:
        return self.fixed(Value("", "ptr"), f"alloca {type_}, align 64")

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes or not lanes:
            return value
        if not value.name.startswith("%"):
            return Value(f"splat ({value})", value.element, lanes)
        one = self.put(
            value.element, 1, f"insertelement <1 x {value.element}> poison, {{}}, i32 0", value
        )
        return self.shuffle([one], [0] * lanes)

    def alike(self, values: Sequence[Value]) -> list[Value]:
        return [self.splat(value, max(x.lanes for x in values)) for value in values]

    def operation(self, instruction: str, a: Value, b: Value, element: str = "") -> Value:
        a, b = self.alike([a, b])
        return self.put(element or a.element, a.lanes, f"{instruction} {{}}, {{.name}}", a, b)

    def select(self, test: Value, a: Value, b: Value) -> Value:
        a, b, _ = self.alike([a, b, test])
        return self.put(a.element, a.lanes, "select {}, {}, {}", test, a, b)

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        text = f"{instruction} {{}} to {vector_type(element, value.lanes)}"
        return self.put(element, value.lanes, text, value)

    def call(self, function: str, *args: Value, flags: str = "") -> Value:
        """Calls a function whose result is like its first argument."""
        text = f"call {flags} {args[0].type} @{function}({', '.join(['{}'] * len(args))})"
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

    def text(self, loops: Sequence[tuple[str, str, str]]) -> list[str]:
        """All the lines, given each loop's counter, first step and end."""
        lines = self._lines[-1][0]
        for (before, after), loop in zip(self._lines[-2::-1], loops[::-1], strict=True):
            lines = [*before, *repeated(*loop, lines), *after]
        return lines


def repeated(counter: str, first: str, end: str, body: Sequence[str]) -> list[str]:
    """A loop of at least one step."""
    label = counter[1:]
    return [
        f"br label {counter}.start\n{label}.start:\nbr label {counter}.step\n{label}.step:",
        f"{counter} = phi i64 [{first}, {counter}.start], [{counter}.next, {counter}.test]",
        *body,
        f"br label {counter}.test\n{label}.test:\n{counter}.next = add nuw nsw i64 {counter}, 1",
        f"{counter}.more = icmp ult i64 {counter}.next, {end}",
        f"br i1 {counter}.more, label {counter}.step, label {counter}.end\n{label}.end:",
    ]
