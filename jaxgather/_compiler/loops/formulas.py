"""Each elementwise primitive as an expression, with the meaning that XLA:CPU gives it.

LLVM leaves some things undefined that XLA defines: division by zero, `INT_MIN / -1`, wide shifts,
and casts out of range. Nothing is contracted or reordered, so a value that two nests compute has
the same bits in both.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jaxgather._compat import ops
from jaxgather._compiler.loops.expressions import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    TRUE,
    Expr,
    UnsupportedError,
    binary,
    bits_as,
    compare,
    constant,
    is_integer,
    limits,
    node,
    pair,
    real_dtype,
    resized,
    select,
    value_of,
)
from jaxgather._compiler.loops.functions import function, intrinsic
from jaxgather._core.dtypes import sum_dtype
from jaxgather._tracing.sites import type_of

BFLOAT16, FLOAT16, UINT16, UINT32 = map(np.dtype, (jnp.bfloat16, "f2", "u2", "u4"))

add, sub, mul, both = (functools.partial(binary, op) for op in ("add", "sub", "mul", "and"))


def _like(x: Expr, value: float) -> Expr:
    return constant(value, x.dtype)


def _unsigned(x: Expr) -> Expr:
    return bits_as(x, np.dtype(f"u{x.dtype.itemsize}"))


def _is_nan(x: Expr) -> Expr:
    return compare("ne", x, x)


def cast(x: Expr, dtype: np.dtype) -> Expr:
    source = x.dtype
    if source == dtype:
        return x
    if dtype.kind == "c":
        parts = x.args if x.op == "pair" else (x, constant(0, source))
        return pair(*(cast(part, real_dtype(dtype)) for part in parts))
    if x.op == "pair":
        return cast(x.args[0], dtype)
    if sum_dtype(source) != source:
        return cast(_widened(x), dtype)
    if sum_dtype(dtype) != dtype:
        if (source, dtype) == (FLOAT64, FLOAT16) and x.op != "constant":
            raise UnsupportedError("processors cannot round float64 to float16 in one step")
        return _narrowed(cast(x, FLOAT32), dtype)
    if dtype == BOOL:
        return compare("ne", x, _like(x, 0))
    if is_integer(dtype):
        return resized(x, dtype) if is_integer(source) else _truncated(x, dtype)
    known = value_of(x)
    if known is not None and abs(known) < 2**24 and (known == 0 or abs(known) > 2**-100):
        return constant(known, dtype)
    return node("cast", dtype, x)


def _widened(x: Expr) -> Expr:
    if x.op == "constant":
        return constant(value_of(x), FLOAT32)
    if x.dtype == FLOAT16:
        return node("cast", FLOAT32, x)
    if x.dtype != BFLOAT16:
        raise UnsupportedError(f"a loop only moves {x.dtype}")
    bits = resized(_unsigned(x), UINT32)
    return bits_as(binary("shl", bits, _like(bits, 16)), FLOAT32)


def _narrowed(x: Expr, dtype: np.dtype) -> Expr:
    if x.op == "constant":
        return constant(value_of(x), dtype)
    if dtype == FLOAT16:
        return node("cast", FLOAT16, x)
    if dtype != BFLOAT16:
        raise UnsupportedError(f"a loop only moves {dtype}")
    bits = _unsigned(x)
    kept = select(_is_nan(x), binary("or", bits, _like(bits, 1 << 22)), _rounded_up(bits, 16))
    return bits_as(resized(binary("lshr", kept, _like(bits, 16)), UINT16), dtype)


def _rounded_up(bits: Expr, dropped: int) -> Expr:
    """Adds what makes dropping the last bits round to the nearest, and a tie to even."""
    is_odd = both(binary("lshr", bits, _like(bits, dropped)), _like(bits, 1))
    return add(add(bits, _like(bits, (1 << dropped - 1) - 1)), is_odd)


def _truncated(x: Expr, dtype: np.dtype) -> Expr:
    """A float as an integer. It saturates, and NaN gives zero."""
    low, high = limits(dtype)
    if (known := value_of(x)) is not None and low <= float(known) <= high:
        return constant(int(known), dtype)
    made = select(compare("lt", _like(x, low), x), node("cast", dtype, x), constant(low, dtype))
    made = select(compare("le", _like(x, float(high + 1)), x), constant(high, dtype), made)
    return select(_is_nan(x), constant(0, dtype), made) if low else made


def _reduce_precision(x: Expr, exponent_bits: int, mantissa_bits: int) -> Expr:
    info, bits = np.finfo(x.dtype), _unsigned(x)
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = both(_rounded_up(bits, dropped), _like(bits, -1 << dropped))
    if exponent_bits < info.nexp:
        bias, reach = info.maxexp - 1, (1 << exponent_bits - 1) - 1
        all_ones = _like(bits, (1 << info.nexp) - 1 << info.nmant)
        exponent, sign = both(bits, all_ones), both(bits, _like(bits, 1 << info.bits - 1))
        is_huge = compare("lt", _like(bits, bias + reach << info.nmant), exponent)
        is_tiny = compare("le", exponent, _like(bits, bias - reach << info.nmant))
        bits = select(is_tiny, sign, select(is_huge, binary("or", sign, all_ones), bits))
    return select(_is_nan(x), x, bits_as(bits, x.dtype))


def divide(op: str, a: Expr, b: Expr) -> Expr:
    """`op` is "div" or "rem"."""
    if not is_integer(a.dtype):
        return binary(op, a, b)
    is_zero = avoided = compare("eq", b, _like(b, 0))
    if a.dtype.kind == "i":
        is_least = compare("eq", a, _like(a, limits(a.dtype)[0]))
        avoided = binary("or", is_zero, both(is_least, compare("eq", b, _like(b, -1))))
    made = binary(op, a, select(avoided, _like(b, 1), b))
    return select(is_zero, _like(a, -1) if op == "div" else a, made)


def _shift(op: str, a: Expr, b: Expr) -> Expr:
    count = _unsigned(b)
    kept = binary("min", count, _like(count, 8 * a.dtype.itemsize - 1))
    made = binary(op, a, resized(kept, a.dtype))
    return made if op == "ashr" else select(compare("eq", count, kept), made, _like(a, 0))


def _negated(x: Expr) -> Expr:
    return sub(_like(x, 0), x) if is_integer(x.dtype) else node("negate", x.dtype, x)


def _magnitude(x: Expr) -> Expr:
    return binary("max", x, _negated(x)) if is_integer(x.dtype) else intrinsic("fabs", x)


def _sign(x: Expr) -> Expr:
    if is_integer(x.dtype):
        return sub(
            *(cast(compare("lt", *y), x.dtype) for y in ((_like(x, 0), x), (x, _like(x, 0))))
        )
    return select(_is_nan(x), x, intrinsic("copysign", cast(cast(x, BOOL), x.dtype), x))


def ranked(bits: Expr) -> Expr:
    """Turns a float's bits into an integer in the floats' total order, and back again."""
    bits = bits_as(bits, np.dtype(f"i{bits.dtype.itemsize}"))
    signs = binary("ashr", bits, _like(bits, 8 * bits.dtype.itemsize - 1))
    return binary("xor", bits, binary("lshr", signs, _like(bits, 1)))


def _in_total_order(op: str, *operands: Expr) -> Expr:
    return compare(op, *(x if is_integer(x.dtype) else ranked(x) for x in operands))


def _next_after(x: Expr, goal: Expr) -> Expr:
    bits, other = _unsigned(x), _unsigned(goal)
    size, wanted = (both(y, _like(y, limits(y.dtype)[1] >> 1)) for y in (bits, other))
    sign, goal_sign = sub(bits, size), sub(other, wanted)
    shrinks = binary("or", compare("lt", wanted, size), compare("ne", sign, goal_sign))
    moved = add(bits, select(shrinks, _like(bits, -1), _like(bits, 1)))
    from_zero = add(goal_sign, binary("min", wanted, _like(bits, 1)))
    made = select(compare("eq", size, _like(size, 0)), from_zero, moved)
    made = select(compare("eq", x, goal), goal, bits_as(made, x.dtype))
    return select(binary("or", _is_nan(x), _is_nan(goal)), _like(x, math.nan), made)


def _chosen(which: Expr, *cases: Expr) -> Expr:
    if which.dtype == BOOL:
        return select(which, cases[-1], cases[0])
    made = cases[-1]
    for n in reversed(range(len(cases) - 1)):
        made = select(compare("le", which, _like(which, n)), cases[n], made)
    return made


def product(a: Expr, b: Expr) -> Expr:
    if a.op != "pair":
        return cast(mul(*(cast(x, sum_dtype(x.dtype)) for x in (a, b))), a.dtype)
    (p, q), (r, s) = a.args, b.args
    return pair(sub(mul(p, r), mul(q, s)), add(mul(q, r), mul(p, s)))


def combined(op: str, a: Expr, b: Expr) -> Expr:
    """Two terms of a reduction."""
    if a.op != "pair" or op == "mul":
        return product(a, b) if op == "mul" else binary(op, a, b)
    if op != "add":
        raise UnsupportedError("a loop does not order complex numbers")
    return pair(*map(add, a.args, b.args))


def _integer_power(x: Expr, y: int) -> Expr:
    if y < 0:
        return cast(_real(_reciprocal)(cast(_integer_power(x, -y), sum_dtype(x.dtype))), x.dtype)
    factors = []
    for bit in reversed(f"{y:b}"):
        factors += [x] * (bit == "1")
        x = product(x, x)
    return functools.reduce(product, factors) if factors else _like(x, 1)


def _power(x: Expr, y: Expr) -> Expr:
    if is_integer(x.dtype):
        raise UnsupportedError("a loop has no power of integers")
    y = cast(y, x.dtype)
    return _integer_power(x, int(n)) if (n := value_of(y)) in (1, 2) else function("pow", x, y)


def _reciprocal(x: Expr) -> Expr:
    return binary("div", _like(x, 1), x)


def _high_product(a: Expr, b: Expr) -> Expr:
    if (size := a.dtype.itemsize) == 8:
        raise UnsupportedError("a loop has no products of 128 bits")
    wide = mul(*(resized(x, np.dtype(f"{a.dtype.kind}{2 * size}")) for x in (a, b)))
    return resized(binary("lshr", wide, _like(wide, 8 * size)), a.dtype)


Formula = Callable[..., Expr]


def _real(formula: Formula, if_complex: Formula | None = None) -> Formula:
    def of_any_type(*args: Expr, **params: Any) -> Expr:
        if all(x.op != "pair" for x in args):
            return formula(*args, **params)
        if if_complex is None:
            raise UnsupportedError("a loop does not do this to complex numbers")
        return if_complex(*args)

    return of_any_type


def _by_part(formula: Formula) -> Formula:
    return _real(formula, lambda *args: pair(*map(formula, *(x.args for x in args))))


negated = _by_part(_negated)


def _are_equal(a: Expr, b: Expr) -> Expr:
    return both(*map(functools.partial(compare, "eq"), a.args, b.args))


def _complex_exp(x: Expr) -> Expr:
    size, angle = x.args
    whole, half = function("exp", size), function("exp", mul(size, _like(size, 0.5)))
    overflows = compare("eq", whole, _like(size, math.inf))
    real, imaginary = (
        select(overflows, mul(mul(half, wave), half), mul(whole, wave))
        for wave in (function("cos", angle), function("sin", angle))
    )
    return pair(real, select(compare("eq", angle, _like(angle, 0)), _like(angle, 0), imaginary))


def _each(names: str, formula: Formula) -> dict[Primitive, Formula]:
    """`formula` for real numbers, with each name as its first argument."""
    return {getattr(ops, name): _real(functools.partial(formula, name)) for name in names.split()}


# These read no number, and so take every type as it is.
_MOVING: dict[Primitive, Formula] = {
    **dict.fromkeys(ops.named("copy stop_gradient name pvary"), lambda x: x),
    ops.select_n: _chosen,
}
# These get floats of 16 bits as float32, and their result is rounded again.
_COMPUTING: dict[Primitive, Formula] = {
    **_each("min max and or xor", binary),
    **_each("div rem", divide),
    **_each("lt le", compare),
    **_each("floor ceil sqrt", intrinsic),
    **_each("log sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh", function),
    **_each("exp2 expm1 log1p log2 cbrt erf", function),
    **dict.fromkeys((ops.add, ops.add_any), _by_part(add)),
    ops.sub: _by_part(sub),
    ops.neg: negated,
    ops.mul: product,
    ops.square: lambda x: product(x, x),
    ops.pow: _real(_power),
    ops.mulhi: _high_product,
    ops.abs: _real(_magnitude, lambda x: function("hypot", *x.args)),
    ops.sign: _real(_sign),
    ops.clamp: _real(lambda low, x, high: binary("min", high, binary("max", low, x))),
    ops.round: lambda x, rounding_method: intrinsic(
        "round" if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO else "roundeven", x
    ),
    ops.rsqrt: _real(lambda x: _reciprocal(intrinsic("sqrt", x))),
    ops.exp: _real(functools.partial(function, "exp"), _complex_exp),
    ops.logistic: _real(lambda x: _reciprocal(add(_like(x, 1), function("exp", _negated(x))))),
    ops.one_minus_square: _real(lambda x: mul(add(_like(x, 1), x), sub(_like(x, 1), x))),
    **dict.fromkeys((ops.fma, ops.fmuladd), _real(functools.partial(intrinsic, "fma"))),
    ops.is_finite: lambda x: compare("lt", _magnitude(x), _like(x, math.inf)),
    ops.reduce_precision: _reduce_precision,
    ops.eq: _real(functools.partial(compare, "eq"), _are_equal),
    ops.ne: _real(functools.partial(compare, "ne"), lambda *x: binary("xor", _are_equal(*x), TRUE)),
    ops.gt: _real(lambda a, b: compare("lt", b, a)),
    ops.ge: _real(lambda a, b: compare("le", b, a)),
    **{
        getattr(ops, f"{op}_to"): _real(functools.partial(_in_total_order, op))
        for op in ("eq", "lt", "le")
    },
    ops.not_: lambda x: binary("xor", x, _like(x, -1)),
    ops.shift_left: functools.partial(_shift, "shl"),
    ops.shift_right_logical: functools.partial(_shift, "lshr"),
    ops.shift_right_arithmetic: functools.partial(_shift, "ashr"),
    ops.population_count: functools.partial(intrinsic, "ctpop"),
    ops.clz: lambda x: node("leading zeros", x.dtype, x),
    ops.real: lambda x: x.args[0],
    ops.imag: lambda x: x.args[1],
    ops.conj: _real(lambda x: x, lambda x: pair(x.args[0], _negated(x.args[1]))),
    ops.complex: pair,
}
_ROUNDED_IN_PARTS = ops.named("asin acos asinh acosh atanh")
_PARAMETERS = "rounding_method", "exponent_bits", "mantissa_bits"


def formula(eqn: JaxprEqn, args: Sequence[Expr]) -> Expr:
    """One element of the result of an elementwise equation."""
    op, dtype = eqn.primitive, type_of(eqn.outvars[0]).dtype
    if op in _MOVING:
        return _MOVING[op](*args)
    if op is ops.bitcast_convert_type and args[0].dtype.itemsize == dtype.itemsize:
        return _real(bits_as)(args[0], dtype=dtype)
    if op is ops.convert_element_type:
        return cast(args[0], dtype)
    if op is ops.integer_pow:  # each of its products is rounded
        return _integer_power(args[0], eqn.params["y"])
    if op is ops.nextafter and sum_dtype(dtype) == dtype:
        return _next_after(*args)
    may_overflow = op is ops.logistic and dtype == FLOAT16  # in some versions of XLA
    if op in _ROUNDED_IN_PARTS and sum_dtype(dtype) != dtype:
        raise UnsupportedError(f"XLA rounds the parts of this function to {dtype}")
    if op not in _COMPUTING or may_overflow or eqn.params.get("accuracy") is not None:
        raise UnsupportedError("a loop has no formula for it")
    wide = [cast(x, sum_dtype(dtype if op is ops.mul else x.dtype)) for x in args]
    params = {name: eqn.params[name] for name in _PARAMETERS if name in eqn.params}
    return cast(_COMPUTING[op](*wide, **params), dtype)


def position(x: Expr, far: int) -> Expr:
    """An index of any type as a signed one. One beyond `far` either way stays out of range."""
    dtype = INT32 if far < 2**30 else np.dtype(np.int64)
    if limits(x.dtype)[1] > limits(dtype)[1]:
        x = binary("min", x, _like(x, far))
        x = binary("max", x, _like(x, -far)) if x.dtype.kind == "i" else x
    return resized(x, dtype)
