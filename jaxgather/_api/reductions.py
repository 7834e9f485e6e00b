"""What each value of `reduce` computes, and the softmax, for bags and segments of any kind."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgather._api.bags import Bags
from jaxgather._api.product import product
from jaxgather._compat import Tracer
from jaxgather._core.access import Access
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Role, with_roles
from jaxgather._core.reducers import MAX, MIN

Name = Literal["sum", "mean", "max", "min", "prod", "logsumexp", "argmax", "argmin"]


def as_float(dtype: np.dtype) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


class Reduction(NamedTuple):
    compute: Callable[[Bags, np.dtype], jax.Array]  # given the type of the terms
    empty: float | None = 0  # what that gives for an empty segment; None is the number of slots
    result_dtype: Callable[[np.dtype], np.dtype] = np.dtype
    is_linear: bool = False
    compares: bool = False  # so the terms must be real

    def __call__(self, bags: Bags, dtype: np.dtype, empty_value: bytes | None) -> jax.Array:
        made = self.result_dtype(dtype)
        own = bags.access.bag_size if self.empty is None else self.empty
        empty = own if empty_value is None else np.frombuffer(empty_value, made)[0]
        if bags.access.is_empty:  # the sums are zeros of the right shape and sharding
            return jnp.full_like(bags.sums(dtype), empty, made)
        result = self.compute(bags, dtype).astype(made)
        if empty_value is None:
            return result
        is_same = self.empty is not None and np.asarray(own).astype(made).tobytes() == empty_value
        return result if is_same else jnp.where(bags.counts() == 0, empty, result)

    def as_empty_value(self, value: ArrayLike | None, dtype: np.dtype) -> bytes | None:
        """`value` as a result of terms of this type."""
        if value is None:
            return None
        is_static = not isinstance(value, Tracer) and np.ndim(value) == 0
        if not is_static or not isinstance(np.asarray(value).item(), int | float | complex):
            raise TypeError(
                f"empty_value must be a static scalar, got {value!r}; for a traced value, count "
                "the slots of each segment and select it afterwards with jnp.where"
            )
        number, dtype = np.asarray(value).item(), self.result_dtype(dtype)
        if jnp.issubdtype(dtype, jnp.integer):
            limits = jnp.iinfo(dtype)
            fits = not number.imag and limits.min <= number.real <= limits.max
            fits = fits and number.real % 1 == 0
        else:
            fits = not number.imag or jnp.issubdtype(dtype, jnp.complexfloating)
        if not fits:
            raise ValueError(
                f"empty_value is {number}, which the result's type {dtype} cannot hold; pass a "
                "value of that type, or cast the terms"
            )
        with np.errstate(over="ignore"):
            return np.asarray(number if number.imag else number.real).astype(dtype).tobytes()


def _mean(bags: Bags, dtype: np.dtype) -> jax.Array:
    wide = sum_dtype(as_float(dtype))
    if not bags.inputs.indices and jnp.issubdtype(dtype, jnp.integer):
        bags = bags.holding(bags.terms(wide))  # a scatter adds floats only to floats
    return bags.sums(wide) / jnp.maximum(bags.counts(), 1).astype(wide)


def _exponentials(bags: Bags, dtype: np.dtype) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each segment's shift, each `exp(term - shift)`, and their sums, in the type of sums."""
    wide = sum_dtype(as_float(dtype))
    terms = bags.terms(wide)
    is_stored = not bags.inputs.indices and jnp.issubdtype(dtype, jnp.floating)
    compared = bags.inputs["table"] if is_stored else terms  # which saves a wider copy
    bags = bags.holding(lax.stop_gradient(compared))
    highest = bags.combined(MAX, compared.dtype).astype(wide)
    shift = jnp.where(jnp.isfinite(highest), highest, 0)
    each = jnp.exp(bags.where_counted(terms - bags.spread(shift), -np.inf))
    return shift, each, bags.holding(each).sums(wide)


def _logsumexp(bags: Bags, dtype: np.dtype) -> jax.Array:
    shift, _, sums = _exponentials(bags, dtype)
    return jnp.where(sums == 0, -np.inf, jnp.log(jnp.where(sums == 0, 1, sums)) + shift)


def softmax(bags: Bags, dtype: np.dtype) -> jax.Array:
    """`bags` must hold their terms."""
    if bags.access.is_empty:
        return jnp.zeros_like(bags.inputs["table"], as_float(dtype))
    inputs = bags.inputs.replace(table=bags.terms(as_float(dtype)))
    return _softmax(bags.access, inputs.roles, inputs.flat).astype(as_float(dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _softmax(access: Access, roles: tuple[Role, ...], arrays: Any) -> jax.Array:
    bags = Bags(access, with_roles(roles, arrays), False)
    _, each, sums = _exponentials(bags, bags.inputs["table"].dtype)
    sums = jnp.where(sums == 0, 1, jnp.where(jnp.isinf(sums), np.nan, sums))  # as `jax.nn.softmax`
    return bags.where_counted(each / bags.where_counted(bags.spread(sums), 1), 0)


@_softmax.defjvp
def _softmax_jvp(
    access: Access, roles: tuple[Role, ...], primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    """It needs only the result, where differentiating the steps would also save their values."""
    bags, shares = (
        Bags(access, with_roles(roles, *primals), False),
        _softmax(access, roles, *primals),
    )
    changes = with_roles(roles, *tangents)["table"].astype(shares.dtype)
    weighted = shares * bags.where_counted(changes, 0)
    means = bags.spread(bags.holding(weighted).sums(shares.dtype))
    return shares, bags.where_counted(weighted - shares * means, 0)


def _as_position(_: np.dtype) -> np.dtype:
    return np.dtype(np.int32)


REDUCTIONS: dict[str, Reduction] = {
    "sum": Reduction(Bags.sums, is_linear=True),
    "mean": Reduction(_mean, 0, as_float, is_linear=True),
    "max": Reduction(lambda bags, x: bags.extremes(MAX, x), compares=True),
    "min": Reduction(lambda bags, x: bags.extremes(MIN, x), compares=True),
    "prod": Reduction(product, 1),
    "logsumexp": Reduction(_logsumexp, -np.inf, as_float, compares=True),
    "argmax": Reduction(lambda bags, x: bags.positions(MAX, x), None, _as_position, compares=True),
    "argmin": Reduction(lambda bags, x: bags.positions(MIN, x), None, _as_position, compares=True),
}


def reduction_named(reduce: object, dtype: np.dtype, terms: str) -> Reduction:
    """`terms` names the argument that holds them, and `dtype` is their type."""
    if not isinstance(reduce, str) or reduce not in REDUCTIONS:
        raise ValueError(
            f"reduce must be one of {', '.join(map(repr, REDUCTIONS))}, got {reduce!r}"
        )
    check_terms(dtype, terms, f"reduce={reduce!r}" * REDUCTIONS[reduce].compares)
    return REDUCTIONS[reduce]


def check_terms(dtype: np.dtype, terms: str, what_compares: str) -> None:
    if not jnp.issubdtype(dtype, jnp.number):
        raise TypeError(f"{terms} must hold numbers, got {dtype}; cast it with .astype(int)")
    if what_compares and jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(
            f"{what_compares} needs real numbers, and {terms} gives {dtype}; take their real parts "
            "or their absolute values"
        )
