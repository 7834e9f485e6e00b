"""`SparseRows`: an array that is zero but for a few rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxgather._core import specs
from jaxgather._program.checks import unchecked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseRows:
    """An array of `shape` whose row `indices[k]` is `values[k]`, and whose other rows are zero.

    `indices` is sorted and has no repeats. Its unused places hold `shape[0]`, and zero values. It
    is a pytree whose leaves are `indices` and `values`.
    """

    indices: jax.Array
    values: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def todense(self) -> jax.Array:
        sharding = specs.sharding_to_match(jax.typeof(self.values))
        zeros = jnp.zeros(self.shape, self.dtype, out_sharding=sharding)
        return with_rows_set(zeros, self.indices, self.values)


def with_rows_set(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """It drops the unused places, which `checkify` would take for indices out of range."""
    return unchecked(_set_rows, array, jnp.asarray(rows), jnp.asarray(values))


def _set_rows(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    sharding = specs.sharding_to_match(jax.typeof(array))
    return array.at[rows].set(
        values, mode="drop", wrap_negative_indices=False, out_sharding=sharding
    )
