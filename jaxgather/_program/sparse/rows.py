"""`SparseRows`: an array that is zero but for a few rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxgather._core import specs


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
        return zeros.at[self.indices].set(self.values, mode="drop", out_sharding=sharding)
