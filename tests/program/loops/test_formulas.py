"""Each elementwise primitive in a loop, against XLA on odd values."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgather as jg
from jaxgather import _compat
from jaxgather._compat import ops
from tests import engines

pytestmark = pytest.mark.usefixtures("cpu", "x64")

FLOATS = ["float32", "float64", "bfloat16", "float16"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
COMPLEX = ["complex64", "complex128"]
TYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX]


def odd_values(dtype, with_subnormals=True):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        near = [info.min, info.min + 1, info.max, info.max - 1, info.max // 3, 2**24 + 1, 2**53 + 1]
        small = [0, 1, 2, 3, 7, 100, info.bits - 1, info.bits, info.bits + 1, -1, -2, -7]
        return np.array([n for n in near + small if info.min <= n <= info.max], dtype)
    if dtype in COMPLEX:
        parts = [0.0, -0.0, 1, -2.5, 0.3, 100, np.inf, np.nan]
        return np.array([complex(*x) for x in itertools.product(parts, parts)], dtype)[::3]
    info = jnp.finfo(dtype)
    sizes = [0, 4 * info.tiny, info.eps, 0.3, 0.5, 1, 1.5, 2.5, 7, 20.7, 88]
    # The versions of XLA disagree on whether such a bfloat16 is zero.
    sizes += [info.smallest_subnormal] * (with_subnormals and dtype != "bfloat16")
    sizes += [127.5, 255.9, 1000.1, 65519, 2**31, 2**32, 2**63, 2**64, info.max, np.inf]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-float(x) for x in sizes), np.nan], float).astype(dtype)


def of(names, count=1):
    return {name: (getattr(lax, name), count) for name in names.split() if hasattr(lax, name)}


def exact_functions(dtype):
    """By name: the function, and how many arguments it takes."""
    found = of("eq ne", 2) | {"select": (lambda a, b: lax.select(a == b, a, b), 2)}
    for other in TYPES:
        if (dtype, other) not in (("float64", "float16"), ("complex128", "float16")):
            found[f"to {other}"] = (functools.partial(cast, dtype=other), 1)
    if dtype in COMPLEX:
        return found | of("neg real imag conj") | of("add sub", 2) | {"mul": (exact_product, 2)}
    found |= of("lt le gt ge min max", 2) | {"clamp": (lambda a, b: lax.clamp(a, b, a), 2)}
    found |= {op.name: (op.bind, 2) for op in (ops.eq_to, ops.lt_to, ops.le_to)}
    if dtype not in FLOATS:
        found |= of("bitwise_not") | of("bitwise_and bitwise_or bitwise_xor", 2)
    if dtype == "bool":
        return found
    found |= of("neg sign square") | of("add sub mul div rem", 2)
    found |= {} if dtype.startswith("u") else of("abs")
    found |= {f"power {n}": (functools.partial(lax.integer_pow, y=n), 1) for n in (0, 2, 5)}
    found["bits"] = (lambda a: lax.bitcast_convert_type(a, f"int{8 * a.itemsize}"), 1)
    if dtype in INTEGERS:
        found |= of("population_count clz") | of("mulhi" * (dtype in INTEGERS[4:7]), 2)
        found |= {f"by {n}": (lambda a, n=n: a // n + a % n, 1) for n in (1, 7, 64)}
        found["cases"] = (lambda a, b: lax.select_n(a.astype("int32"), a, b, ~b), 2)
        return found | of("shift_left shift_right_logical shift_right_arithmetic", 2)
    found |= of("floor ceil round sqrt is_finite") | {"round to even": (jnp.round, 1)}
    found["fewer bits"] = (lambda a: lax.reduce_precision(a, 4, 3), 1)
    return found | of("nextafter complex" * (jnp.dtype(dtype).itemsize > 2), 2)


def exact_product(a, b):
    """XLA may contract the products and sums of the parts, which these factors do not show."""
    return lax.complex(jnp.round(a.real), jnp.round(a.imag)) * lax.complex(
        *map(jnp.round, (b.real, b.imag))
    )


def cast(x, dtype):
    return lax.convert_element_type(jnp.real(x) if dtype not in COMPLEX else x, dtype)


def rounded_functions(dtype):
    if dtype in COMPLEX:
        return of("abs") | {"exp": (lambda x: jnp.exp(jnp.where(jnp.isfinite(x), x, 0)), 1)}
    found = of("exp exp2 expm1 log log2 log1p rsqrt cbrt erf one_minus_square")
    found |= of("sin cos tan atan sinh cosh tanh") | of("pow atan2", 2)
    found |= of("asin acos asinh acosh atanh" * (dtype in ("float32", "float64")))
    found |= of("logistic" * (dtype != "float16"))
    found["power -3"] = functools.partial(lax.integer_pow, y=-3), 1
    ending = "f" * (dtype != "float64")
    return {name: x for name, x in found.items() if name + ending not in _compat.INEXACT_FUNCTIONS}


def both_ways(functions, values):
    """Each function's arguments, and its result in a loop and on XLA, for all pairs of `values`."""

    def fn(pairs, order):
        args = jnp.unstack(pairs[order], axis=1)
        return {name: f(*args[:count]) for name, (f, count) in functions.items()}

    pairs = values[np.indices((len(values),) * 2).reshape(2, -1).T]
    args = pairs, np.arange(len(pairs))
    with engines.generating_at_any_cost():
        ours = jax.jit(jg.accelerate(fn)).lower(*args)
    left = set(re.findall(r"\b(?:stable|c)hlo\.(\w+)", ours.as_text()))
    assert left - {"constant", "broadcast_in_dim", "reshape", "convert"} == {"custom_call"}, left
    # Otherwise XLA keeps float32 between the operations on narrower floats.
    exact = jax.jit(fn).lower(*args).compile({"xla_allow_excess_precision": False})
    got, expected = ours.compile()(*args), exact(*args)
    return {x: (pairs, np.asarray(got[x]), np.asarray(expected[x])) for x in functions}


def ranks(x):
    """Integers that count the floats in order. All NaN get one, far from any number's."""
    if x.dtype.kind == "c":
        return ranks(x.view(x.real.dtype)).reshape(-1, 2)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(object)
    bits = x.view(f"i{x.itemsize}").astype(object)
    counted = np.where(bits < 0, -1 - (bits + (1 << 8 * x.itemsize - 1)), bits)
    return np.where(np.isnan(x), 1 << 70, counted)


def differences(results, most_units=0):
    found = []
    for name, (args, got, expected) in results.items():
        apart = abs(ranks(got) - ranks(expected)).reshape(len(got), -1).max(1)
        wrong = np.flatnonzero(apart > most_units)
        found += [f"{name}{args[n]}: {got[n]} for {expected[n]} ({len(wrong)})" for n in wrong[:3]]
    return found


@pytest.mark.parametrize("dtype", TYPES)
def test_exact_operations_give_the_bits_of_xla(dtype):
    assert differences(both_ways(exact_functions(dtype), odd_values(dtype))) == []


@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEX])
def test_other_functions_are_within_four_units(dtype):
    draws = np.random.default_rng(0).standard_normal(60) * np.logspace(-3, 2, 60)
    values = np.concatenate([odd_values(dtype, with_subnormals=False), draws.astype(dtype)])
    assert differences(both_ways(rounded_functions(dtype), values), 4) == []


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_logarithm_of_a_subnormal_number_is_that_of_zero(dtype):
    assert differences(both_ways(of("log"), odd_values(dtype)), 4) == []
