"""Separates the arrays of a call, which are traced, from its other arguments, which are static."""

from collections.abc import Callable, Iterable
from typing import Any

import jax


class Split:
    """A pytree as the leaves that `is_array` accepts, and everything else."""

    def __init__(self, tree: Any, is_array: Callable[[Any], bool]) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        chosen = [is_array(leaf) for leaf in leaves]
        self.arrays = [leaf for leaf, taken in zip(leaves, chosen, strict=True) if taken]
        self.others = [None if taken else leaf for leaf, taken in zip(leaves, chosen, strict=True)]

    def merge(self, arrays: Iterable[Any]) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(
            self.structure, [next(given) if x is None else x for x in self.others]
        )
