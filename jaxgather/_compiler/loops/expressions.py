"""Scalar expressions. Equal ones are one object, so work that is shared is emitted once.

Each integer knows its least and greatest value. That folds the checks which cannot fail, and proves
that every address lies inside its buffer.
"""

import dataclasses
import operator
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "i4", "i8", "f4", "f8"))

Bounds = tuple[int, int]


class UnsupportedError(Exception):
    """Why a loop cannot do some work."""


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Flat memory. A complex number is two of its elements."""

    dtype: np.dtype
    size: int

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Expr:
    __slots__ = ("__weakref__", "args", "detail", "dtype", "high", "low", "op", "variables")

    op: str
    dtype: np.dtype
    args: tuple["Expr", ...]
    detail: Any  # whatever else the operation needs, such as a load's buffer
    variables: frozenset["Expr"]  # the loop variables that it depends on
    low: int
    high: int


_known: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iub"


def limits(dtype: np.dtype) -> Bounds:
    if dtype.kind not in "iu":
        return 0, 1
    count = 1 << 8 * dtype.itemsize
    return (0, count - 1) if dtype.kind == "u" else (-count // 2, count // 2 - 1)


def fits(bounds: Bounds, dtype: np.dtype) -> bool:
    low, high = limits(dtype)
    return low <= bounds[0] and bounds[1] <= high


def node(
    op: str, dtype: np.dtype, *args: Expr, detail: Hashable = None, bounds: Bounds | None = None
) -> Expr:
    """An operation as it is, with no folding. `bounds` are ignored if they could overflow."""
    key = op, dtype, args, detail
    with _lock:
        if (made := _known.get(key)) is None:
            made = _known[key] = Expr()
            made.op, made.dtype, made.args, made.detail = key
            made.low, made.high = bounds if bounds and fits(bounds, dtype) else limits(dtype)
            own = [made] * (op == "variable")
            made.variables = frozenset(own).union(*(arg.variables for arg in args))
    return made


def in_order(roots: Iterable[Expr], done: Iterable[Expr] = ()) -> list[Expr]:
    """All that the `roots` need and that is not `done`, each after its operands."""
    seen, ordered, waiting = set(done), [], [(x, False) for x in reversed(list(roots))]
    while waiting:
        expr, is_ready = waiting.pop()
        if is_ready:
            ordered.append(expr)
        elif expr not in seen:
            seen.add(expr)
            waiting += [(expr, True), *((arg, False) for arg in reversed(expr.args))]
    return ordered


def constant(value: Any, dtype: np.dtype = INT32) -> Expr:
    """An integer wraps around to fit `dtype`."""
    if dtype.kind == "c":
        parts = np.asarray(value, dtype).reshape(1).view(real_dtype(dtype))
        return pair(*(constant(part, parts.dtype) for part in parts))
    if not is_integer(dtype):
        with np.errstate(all="ignore"):
            return node("constant", dtype, detail=np.asarray(value).astype(dtype).tobytes())
    low, high = limits(dtype)
    value = (int(value) - low) % (high - low + 1) + low
    return node("constant", dtype, detail=value, bounds=(value, value))


def value_of(expr: Expr) -> Any:
    """The value of a constant, or None."""
    if expr.op != "constant":
        return None
    return expr.detail if is_integer(expr.dtype) else np.frombuffer(expr.detail, expr.dtype)[0]


TRUE, FALSE, ZERO = constant(1, BOOL), constant(0, BOOL), constant(0)


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def pair(real: Expr, imaginary: Expr) -> Expr:
    """A complex number. It is taken apart before anything is emitted."""
    return node("pair", np.dtype(f"c{2 * real.dtype.itemsize}"), real, imaginary)


def parts_of_number(x: Expr) -> tuple[Expr, ...]:
    return x.args if x.op == "pair" else (x,)


def variable(extent: int, name: Hashable) -> Expr:
    """A loop's counter. It only ever appears as a term of an affine expression."""
    return node("variable", INT64, detail=(extent, name), bounds=(0, extent - 1))


def terms_of(expr: Expr) -> tuple[dict[Expr, int], int]:
    """An integer as terms with their coefficients, and a constant."""
    if expr.op == "affine":
        return dict(zip(expr.args, expr.detail[0], strict=True)), expr.detail[1]
    return ({}, expr.low) if expr.low == expr.high else ({expr: 1}, 0)


def bounds_of(terms: dict[Expr, int], offset: int) -> Bounds:
    ends = [sorted((x.low * factor, x.high * factor)) for x, factor in terms.items()]
    return offset + sum(low for low, _ in ends), offset + sum(high for _, high in ends)


def affine(
    parts: Iterable[tuple[Expr, int]], offset: int = 0, dtype: np.dtype | None = None
) -> Expr:
    """A sum of integers times constants, which must fit `dtype` or else int64."""
    terms: dict[Expr, int] = {}
    offset = int(offset)  # JAX's parameters may be NumPy's integers
    for part, given in parts:
        (inner, shift), factor = terms_of(part), int(given)
        offset += factor * shift
        for term, own in inner.items():
            terms[term] = terms.get(term, 0) + factor * own
    terms = {term: factor for term, factor in terms.items() if factor}
    bounds = bounds_of(terms, offset)
    if dtype is None:
        dtype = INT32 if fits(bounds, INT32) else INT64
    assert fits(bounds, dtype)
    if bounds[0] == bounds[1]:
        return constant(bounds[0], dtype)
    return node("affine", dtype, *terms, detail=(tuple(terms.values()), offset), bounds=bounds)


def shifted(index: Expr, offset: int) -> Expr:
    return affine([(index, 1)], offset)


def flat_index(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    stride, parts = 1, []
    for place, extent in zip(reversed(index), reversed(shape), strict=True):
        parts.append((place, stride))
        stride *= extent
    return affine(reversed(parts))


def is_counted(expr: Expr) -> bool:
    """Whether it follows from the loop variables alone, in equal steps."""
    return expr.op in ("affine", "constant") and all(x.op == "variable" for x in expr.args)


_FOLDS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max},
}


def on_booleans(op: str) -> str:
    return {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)


def identity(op: str, dtype: np.dtype) -> Expr:
    """The value that leaves any other as it is, even a zero's sign."""
    low, high = limits(dtype) if is_integer(dtype) else (-np.inf, np.inf)
    return constant({"add": -0.0, "mul": 1, "and": -1, "or": 0, "max": low, "min": high}[op], dtype)


def binary(op: str, a: Expr, b: Expr) -> Expr:
    """LLVM's operation, so the caller must keep a divisor or a shift in its defined range."""
    dtype, x, y = a.dtype, value_of(a), value_of(b)
    if not is_integer(dtype):
        if x is not None and y is not None and op in ("add", "sub", "mul"):
            with np.errstate(all="ignore"):
                numbers = x, y, _FOLDS[op](x, y)
            if not any(0 < abs(n) < np.finfo(dtype).tiny for n in numbers):  # XLA flushes those
                return constant(numbers[2], dtype)
        return node(op, dtype, a, b)
    if dtype == BOOL:
        op = on_booleans(op)
    if x is not None and y is not None and op in _FOLDS:
        return constant(_FOLDS[op](x, y), dtype)
    if x is not None and op in _FOLDS and op != "sub":
        a, b, y = b, a, x
    if (same := _without_operation(op, a, b, y)) is not None:
        return same
    bounds = _bounds(op, a, b)
    if bounds and fits(bounds, dtype) and is_counted(a) and is_counted(b):
        if op in ("add", "sub"):
            return affine([(a, 1), (b, 1 if op == "add" else -1)], dtype=dtype)
        if op == "mul" and y is not None:
            return affine([(a, y)], dtype=dtype)
    if bounds and bounds[0] == bounds[1]:
        return constant(bounds[0], dtype)
    return node(op, dtype, a, b, bounds=bounds)


def _without_operation(op: str, a: Expr, b: Expr, known: int | None) -> Expr | None:
    """The operand that the result equals, if there is one. `known` is the value of `b`."""
    if op in ("min", "max") and (a.high <= b.low or b.high <= a.low):
        return a if (a.high <= b.low) == (op == "min") else b
    if a.dtype == BOOL and known is not None and op != "xor":
        return a if known == (op == "and") else b
    if op == "rem" and a.low >= 0 and a.high < b.low:
        return a
    neutral = {"mul": 1, "div": 1, "and": None, "rem": None, "min": None, "max": None}.get(op, 0)
    return a if known is not None and known == neutral else None


def _bounds(op: str, a: Expr, b: Expr) -> Bounds | None:
    if op in ("add", "sub", "mul", "min", "max"):
        ends = [_FOLDS[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        return min(ends), max(ends)
    if op == "div" and a.low >= 0 and b.low > 0:
        return a.low // b.high, a.high // b.low
    if op == "rem" and b.low > 0:
        return (0 if a.low >= 0 else 1 - b.high), b.high - 1
    if op == "and" and (highs := [x.high for x in (a, b) if x.low >= 0]):
        return 0, min(highs)
    return None


def compare(op: str, a: Expr, b: Expr) -> Expr:
    """`op` is "eq", "ne", "lt" or "le". Only "ne" holds for NaN."""
    if is_integer(a.dtype):
        low, high = (0, 0) if a is b else (a.low - b.high, a.high - b.low)
        signs = {(n > 0) - (n < 0) for n in (low, high, min(max(0, low), high))}
        verdicts = {getattr(operator, op)(sign, 0) for sign in signs}
        if len(verdicts) == 1:
            return constant(verdicts.pop(), BOOL)
    return node(op, BOOL, a, b)


def select(test: Expr, a: Expr, b: Expr) -> Expr:
    if test is TRUE or test is FALSE or a is b:
        return b if test is FALSE else a
    if a.op == "pair":
        return pair(*(select(test, x, y) for x, y in zip(a.args, b.args, strict=True)))
    return node("select", a.dtype, test, a, b, bounds=(min(a.low, b.low), max(a.high, b.high)))


def clamped(x: Expr, low: int, high: int) -> Expr:
    least, most = limits(x.dtype)
    x = binary("max", x, constant(max(low, least), x.dtype))
    return binary("min", x, constant(min(high, most), x.dtype))


def resized(x: Expr, dtype: np.dtype) -> Expr:
    """An integer in another integer type, wrapped around if it does not fit."""
    if x.dtype == dtype or x.op == "constant":
        return x if x.dtype == dtype else constant(x.detail, dtype)
    if x.op == "affine" and fits((x.low, x.high), dtype):
        return affine([(x, 1)], dtype=dtype)
    return node("cast", dtype, x, bounds=(x.low, x.high))


def bits_as(x: Expr, dtype: np.dtype) -> Expr:
    if x.op == "bitcast":
        (x,) = x.args
    if x.dtype == dtype or (is_integer(x.dtype) and is_integer(dtype)):
        return resized(x, dtype)
    if x.op == "constant":
        return constant(np.asarray(value_of(x), x.dtype).view(dtype), dtype)
    return node("bitcast", dtype, x)


def checked(buffer: Buffer, offset: Expr) -> Expr:
    """`offset`, if it provably lies in `buffer`. Every load and store passes through here."""
    if offset.low < 0 or offset.high >= buffer.size:
        raise UnsupportedError("an address is not known to lie inside its array")
    return offset


def load(buffer: Buffer, offset: Expr) -> Expr:
    return node("load", buffer.dtype, checked(buffer, offset), detail=buffer)
