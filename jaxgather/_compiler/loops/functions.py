"""`exp`, `sin` and their like: calls of the C library's vector functions, or XLA's own polynomials.

The library's float32 `exp`, `tanh` and `erf` are up to eight units in the last place from XLA's,
and a polynomial needs no call. The coefficients are those of Cephes, Eigen and XLA.
"""

import functools
from collections.abc import Sequence

from jaxgather import _compat
from jaxgather._compiler.loops.expressions import (
    FLOAT32,
    INT32,
    Expr,
    UnsupportedError,
    binary,
    bits_as,
    compare,
    constant,
    node,
    select,
)

_EXP = 1.9875691500e-4, 1.3981999507e-3, 8.3334519073e-3, 4.1665795894e-2, 1.6666665459e-1, 0.5
_TANH = (
    *(-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-8),
    *(1.48572235717979e-5, 6.37261928875436e-4, 4.89352455891786e-3),
), (1.19825839466702e-6, 1.18534705686654e-4, 2.26843463243900e-3, 4.89352518554385e-3)  # fmt: skip
_ERF = (2.2905065861e-4, 3.4082910107e-3, 5.0955695062e-2, 0.18520832240, 1.12837914352), (
    *(-1.1791602954e-7, 2.3547966471e-5, 1.0179625279e-3, 1.4070470171e-2),
    *(0.11098505178, 0.49746925110, 1.0),
)  # fmt: skip


def intrinsic(name: str, *args: Expr) -> Expr:
    return node("intrinsic", args[0].dtype, *args, detail=name)


def function(name: str, *args: Expr) -> Expr:
    x = args[0]
    if x.dtype == FLOAT32 and name in _POLYNOMIALS:
        return _POLYNOMIALS[name](x)
    symbol = name + "f" * (x.dtype == FLOAT32)
    if symbol in _compat.INEXACT_FUNCTIONS:
        raise UnsupportedError("XLA's is too inexact for a loop to agree with it")
    if name in ("log", "log2"):  # XLA takes a subnormal number for zero, as comparisons do
        zero = constant(0, x.dtype)
        args = (select(compare("eq", x, zero), zero, x),)
    return node("library", x.dtype, *args, detail=symbol)


def _number(x: float) -> Expr:
    return constant(x, FLOAT32)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return functools.reduce(lambda y, c: intrinsic("fma", y, x, c), map(_number, coefficients))


def _within(x: Expr, low: float, high: float) -> Expr:
    """A NaN stays NaN."""
    x = select(compare("lt", x, _number(low)), _number(low), x)
    return select(compare("lt", _number(high), x), _number(high), x)


def _exp(x: Expr) -> Expr:
    x = _within(x, -87.8, 88.8)
    power = _within(intrinsic("floor", _polynomial(x, (1.44269504088896341, 0.5))), -127, 127)
    for part in (-0.693359375, 2.12194440e-4):  # of minus the logarithm of two
        x = intrinsic("fma", power, _number(part), x)
    rest = intrinsic("fma", _polynomial(x, _EXP), binary("mul", x, x), x)
    exponent = binary("add", node("cast", INT32, power), constant(127))
    scale = bits_as(binary("shl", exponent, constant(23)), FLOAT32)
    return binary("mul", binary("add", rest, _number(1)), scale)


def _odd_quotient(x: Expr, reach: float, coefficients: Sequence[Sequence[float]]) -> Expr:
    """A rational function that approaches one, and is exactly one in size from `reach` on."""
    above, below = (_polynomial(binary("mul", x, x), own) for own in coefficients)
    is_far = compare("le", _number(reach), intrinsic("fabs", x))
    near = binary("div", binary("mul", x, above), below)
    return select(is_far, intrinsic("copysign", _number(1), x), near)


def _tanh(x: Expr) -> Expr:
    is_tiny = compare("lt", intrinsic("fabs", x), _number(4e-4))
    return select(is_tiny, x, _odd_quotient(x, 7.99881172180175781, _TANH))


_POLYNOMIALS = {"exp": _exp, "tanh": _tanh, "erf": lambda x: _odd_quotient(x, 3.7439211, _ERF)}
