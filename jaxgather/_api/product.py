"""The product of each segment, and derivatives that hold for zeros and for tiny or huge factors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._api.bags import Bags
from jaxgather._core.access import Access
from jaxgather._core.derivatives import with_derivative
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Role, with_roles
from jaxgather._core.reducers import MIN, PRODUCT

_MOST_DRIFT = 60  # the largest exponent of a product that is safely inside the range of float32


class _Layout(NamedTuple):
    """The static part of `Bags`."""

    access: Access
    roles: tuple[Role, ...]
    is_fixed: bool

    def bags(self, arrays: Any) -> Bags:
        return Bags(self.access, with_roles(self.roles, arrays), self.is_fixed)


def _split(bags: Bags) -> tuple[_Layout, Any]:
    return _Layout(bags.access, bags.inputs.roles, bags.is_fixed), bags.inputs.flat


def product(bags: Bags, dtype: np.dtype) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return bags.combined(PRODUCT, dtype)
    return _product(dtype, *_split(bags))


def _product_jvp(
    dtype: np.dtype, layout: _Layout, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    """Weighs each term's tangent by the product of the others."""
    wide = sum_dtype(dtype)
    terms, changes = jax.jvp(lambda arrays: layout.bags(arrays).terms(wide), primals, tangents)
    bags = layout.bags(*primals).holding(terms)
    whole = product(bags, wide)
    tangent = _sums(bags, _others(*_split(bags), whole) * bags.where_counted(changes, 0))
    return whole.astype(dtype), tangent.astype(dtype)


@with_derivative(_product_jvp, 2)
def _product(dtype: np.dtype, layout: _Layout, arrays: Any) -> jax.Array:
    return layout.bags(arrays).combined(PRODUCT, dtype)


def _sums(bags: Bags, terms: jax.Array) -> jax.Array:
    return bags.holding(terms).sums(terms.dtype)


def _others_jvp(layout: _Layout, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Takes each segment's least term out first, since a division by it would swamp the rest."""
    bags = layout.bags(primals[0])
    terms = bags.where_counted(bags.inputs["table"], 1)
    changes = bags.where_counted(layout.bags(tangents[0]).inputs["table"], 0)
    sizes = jnp.abs(terms)
    is_least = bags.spread(bags.holding(sizes).positions(MIN, sizes.dtype)) == bags.steps()
    least = bags.spread(_sums(bags, jnp.where(is_least, terms, 0)))
    rest = bags.holding(jnp.where(is_least, 1, terms))
    without_least = _others(*_split(rest), product(rest, terms.dtype))

    # A second zero needs the ratio 0, which has no derivative. The square root of zero has that
    # value too, and makes a third derivative NaN where a constant would make it silently wrong.
    is_zero = (terms == 0) & ~is_least
    of_zeros = jnp.sqrt(jnp.where(is_zero, terms, 1))
    ratios = jnp.where(is_least, 1, least / jnp.where(terms == 0, 1, terms))
    shares = jnp.where(is_zero, of_zeros, ratios) * changes
    tangent = jnp.where(
        is_least,
        bags.spread(_sums(bags, jnp.where(is_least, 0, without_least) * changes)),
        without_least * (bags.spread(_sums(bags, shares)) - shares),
    )
    return _others(layout, *primals), bags.where_counted(tangent, 0)


@with_derivative(_others_jvp, 1)
def _others(layout: _Layout, arrays: Any, whole: jax.Array) -> jax.Array:
    """For each slot that counts, the product of the other terms. `whole` is that of them all."""
    bags = layout.bags(arrays)
    terms = bags.inputs["table"]
    others = lax.cond(
        (jnp.isfinite(whole) & (whole != 0)).all(),
        lambda: bags.spread(whole) / bags.where_counted(terms, 1),
        lambda: _others_in_any_range(bags, bags.where_counted(terms, 1)),
    )
    return bags.where_counted(others, 0)


def _others_in_any_range(bags: Bags, terms: jax.Array) -> jax.Array:
    """Also where a term cannot be divided out of the product, as that is zero or not finite."""
    dtype, real = terms.dtype, jnp.finfo(terms.dtype).dtype

    def sum_of_others(own: jax.Array) -> jax.Array:
        return bags.spread(_sums(bags, own)) - own

    def scaled(values: jax.Array, exponents: jax.Array) -> jax.Array:
        halves = exponents // 2, exponents - exponents // 2  # or the factor itself might overflow
        first, second = (jnp.ldexp(np.ones((), real), x).astype(dtype) for x in halves)
        return values * first * second

    # The usual terms are multiplied as numbers near 1, with their exponents apart.
    is_usual = jnp.isfinite(terms) & (terms != 0)
    usual = jnp.where(is_usual, terms, jnp.where(jnp.real(terms) < 0, -1, 1))
    exponents = jnp.round(jnp.log2(jnp.abs(usual))).astype(np.int32)
    near_one = scaled(usual, -exponents)
    whole = bags.holding(near_one).combined(PRODUCT, dtype)
    # Hundreds of those may still leave the range. Then their logarithms are summed instead.
    logs = jnp.log2(sizes := jnp.abs(near_one))
    coarse = jnp.round(logs * 256) / 256  # whose sum is exact
    drift, fine = _sums(bags, coarse), _sums(bags, logs - coarse)
    is_in_range = jnp.isfinite(whole) & (whole != 0) & (jnp.abs(drift) < _MOST_DRIFT)
    shift = jnp.where(is_in_range, 0, jnp.round(drift + fine))
    sign = bags.holding(near_one / sizes.astype(dtype)).combined(PRODUCT, dtype)
    whole = jnp.where(is_in_range, whole, sign * jnp.exp2(drift - shift + fine).astype(dtype))
    exponents = sum_of_others(exponents) + bags.spread(shift.astype(np.int32))
    others = scaled(bags.spread(whole) / near_one, exponents)

    zeros, infinities, nans = (
        sum_of_others(x.astype(np.int32)) > 0
        for x in (terms == 0, jnp.isinf(terms), jnp.isnan(terms))
    )
    return jnp.where(zeros, 0, others) * jnp.where(nans, np.nan, jnp.where(infinities, np.inf, 1))
