"""Reducers as values: the identity, the combination, the derivative and the collective of each."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._core.dtypes import bit_width

Map = Callable[[jax.Array], jax.Array]
# Combines the arrays that several devices hold, by one of XLA's two collectives that we use.
AllReduce = Callable[[jax.Array, Literal["sum", "max"]], jax.Array]


@dataclasses.dataclass(frozen=True, repr=False)
class Reducer:
    name: str
    combine: Callable[[jax.Array, jax.Array], jax.Array] = dataclasses.field(compare=False)
    neutral: float = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return self.name

    def identity(self, dtype: np.dtype) -> np.ndarray:
        return np.asarray(self.neutral).astype(dtype)

    def reduce(self, values: jax.Array, axes: Sequence[int]) -> jax.Array:
        return getattr(lax, f"reduce_{self.name}")(values, tuple(axes))

    @property
    def scatter(self) -> Callable[..., jax.Array]:
        return getattr(lax, f"scatter_{'mul' if self.name == 'prod' else self.name}")


class Addition(Reducer):
    """A sum. It is linear, and so is its own derivative."""

    def across_devices(self, values: jax.Array, all_reduce: AllReduce) -> jax.Array:
        return all_reduce(values, "sum")


class Extreme(Reducer):
    """A maximum or a minimum. A NaN beats any number."""

    def identity(self, dtype: np.dtype) -> np.ndarray:
        if jnp.issubdtype(dtype, jnp.inexact):
            infinity, limits = super().identity(dtype), jnp.finfo(dtype)
            finite = np.asarray((limits.min, limits.max)[self.neutral > 0], dtype)
            return finite if np.isnan(infinity) else infinity  # some 8-bit floats have none
        ends = (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        return np.asarray(ends[self.neutral > 0], dtype)

    def tangent(
        self,
        terms: tuple[jax.Array, jax.Array],
        base: tuple[jax.Array, jax.Array, jax.Array] | None,
        result: jax.Array,
        total: Map,
        spread: Map,
    ) -> jax.Array:
        """JAX's derivative: the mean of the tangents of all the terms that equal the result.

        `terms` holds the values and their tangents. A scatter's `base` holds its values, its
        tangents, and a mask of the elements that any term lands on. `total` sums terms into the
        shape of the result, and `spread` is its transpose.
        """
        values, tangents = terms
        wins = values == spread(result)
        if base is None:
            return total(tangents * wins.astype(tangents.dtype)) / total(
                wins.astype(tangents.dtype)
            )
        ones = lax.select(wins, jnp.ones_like(values), jnp.zeros_like(values))
        base_wins = base[0] == result
        winners = total(ones) + base_wins
        share = jnp.where(winners > 0, 1 / jnp.maximum(winners, 1), 0)
        of_base = jnp.where(base[2], jnp.where(base_wins, share, 0), 1)
        return share * total(tangents * ones) + of_base * base[1]

    def across_devices(self, values: jax.Array, all_reduce: AllReduce) -> jax.Array:
        """Takes a maximum of integers, since a collective's maximum of floats may drop a NaN."""

        def flipped(ranks: jax.Array) -> jax.Array:
            return ~ranks if self.neutral > 0 else ranks

        if not jnp.issubdtype(values.dtype, jnp.floating):
            return flipped(all_reduce(flipped(values), "max"))
        bits = lax.bitcast_convert_type(values, jnp.dtype(f"int{bit_width(values.dtype)}"))
        highest = jnp.iinfo(bits.dtype).max  # as a float it is NaN, whether or not it is flipped

        def ordered(bits: jax.Array) -> jax.Array:
            return jnp.where(bits < 0, bits ^ highest, bits)

        best = all_reduce(jnp.where(jnp.isnan(values), highest, flipped(ordered(bits))), "max")
        return lax.bitcast_convert_type(ordered(flipped(best)), values.dtype)


SUM = Addition("sum", jnp.add, 0)
MAX = Extreme("max", jnp.maximum, -np.inf)
MIN = Extreme("min", jnp.minimum, np.inf)
PRODUCT = Reducer("prod", jnp.multiply, 1)
# These cannot be jobs.
ALL = Reducer("and", jnp.bitwise_and, -1)
ANY = Reducer("or", jnp.bitwise_or, 0)
