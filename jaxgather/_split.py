"""Separates the arrays of a call, which are traced, from its other arguments, which are static."""

from typing import Any

import jax
import numpy as np


class Split:
    """A pytree as its arrays and everything else."""

    def __init__(self, tree: Any) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        self.arrays = [leaf for leaf in leaves if self.is_array(leaf)]
        self.others = [None if self.is_array(leaf) else leaf for leaf in leaves]

    def is_array(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.Array | np.ndarray)

    def merge(self, arrays: Any) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(
            self.structure, [next(given) if x is None else x for x in self.others]
        )
