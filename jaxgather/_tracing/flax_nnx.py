"""Lets a traced function change Flax NNX objects among its arguments, as `nnx.jit` does.

NNX is used only if the program has imported it.
"""

import sys
from typing import Any

import jax

from jaxgather._tracing.leaves import Leaves


class Objects:
    """The NNX objects in a pytree, copied through NNX so that shared variables remain shared."""

    def __init__(self, tree: object) -> None:
        self._nnx: Any = sys.modules.get("flax.nnx")
        kinds = () if self._nnx is None else (self._nnx.Pytree, self._nnx.Variable)

        def is_object(node: object) -> bool:
            return isinstance(node, kinds)

        self._leaves = Leaves(tree, is_object, is_leaf=is_object)
        self._objects = self._leaves.arrays
        self._stand_ins = [_StandIn(n) for n in range(len(self._objects))]
        self.tree: Any = self._leaves.merge(self._stand_ins) if self._objects else tree

    def copied_into(self, tree: Any) -> Any:
        """Puts copies of the objects into `tree`, a copy of `self.tree`. Call it in the trace."""
        if not self._objects:
            return tree
        self._copies = self._nnx.merge(*self._nnx.split(self._objects), copy=True)
        self._graph, self._before = self._split_copies()
        return jax.tree.map(lambda x: self._copies[x.number] if type(x) is _StandIn else x, tree)

    def changes(self) -> dict[int, object]:
        """The new values in the copies, by their position among the leaves of the state."""
        if not self._objects:
            return {}
        graph, after = self._split_copies()
        if graph != self._graph:
            raise ValueError(
                "fn changed the structure of a Flax NNX object, as sow() and eval() do, and "
                "accelerate can pass on only new values of its variables; make that change outside"
            )
        return {n: new for n, new in enumerate(after) if new is not self._before[n]}

    def apply(self, changes: dict[int, object]) -> None:
        if changes:
            leaves, structure = jax.tree.flatten(self._nnx.state(self._objects))
            state = jax.tree.unflatten(structure, [changes.get(n, x) for n, x in enumerate(leaves)])
            self._nnx.update(self._objects, state)

    def _split_copies(self) -> tuple[object, list[object]]:
        graph, state = self._nnx.split(self._copies)
        return graph, jax.tree.leaves(state)


class _StandIn:
    def __init__(self, number: int) -> None:
        self.number = number
