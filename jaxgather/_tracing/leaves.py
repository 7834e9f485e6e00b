"""Separates the arrays of a pytree, which are traced, from its other leaves, which are static."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import jax

from jaxgather._compat import Tracer

Tree = TypeVar("Tree")


class Leaves(Generic[Tree]):
    """A pytree as the leaves that `is_array` accepts, and everything else."""

    def __init__(
        self,
        tree: Tree,
        is_array: Callable[[object], bool],
        is_leaf: Callable[[object], bool] | None = None,
    ) -> None:
        leaves, self.structure = jax.tree.flatten(tree, is_leaf)
        chosen = [is_array(leaf) for leaf in leaves]
        self.arrays = [leaf for leaf, taken in zip(leaves, chosen, strict=True) if taken]
        # None marks the position of an array. That is safe, since None is never a leaf.
        self.others = [None if taken else leaf for leaf, taken in zip(leaves, chosen, strict=True)]

    def merge(self, arrays: Iterable[object]) -> Tree:
        """A copy of the tree, with these arrays in place of its own."""
        given = iter(arrays)
        return jax.tree.unflatten(
            self.structure, [next(given) if x is None else x for x in self.others]
        )


def device_of(args: object) -> jax.Device:
    """One of the devices on which `jit` would run a function of `args`."""
    for leaf in jax.tree.leaves(args):
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.Array) and not isinstance(leaf, Tracer):
            sharding = leaf.sharding if getattr(leaf, "committed", True) else None
            is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
            if sharding is not None and not is_abstract:
                return min(sharding.device_set, key=lambda device: device.id)
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        return min(jax.device_put(0).devices(), key=lambda device: device.id)
