"""Makes the update of a table wait for everything that reads it.

If XLA cannot tell that a read comes before the update, as for a loss on which no gradient depends,
it copies the whole table.
"""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather import _compat

Tree = TypeVar("Tree")

COPIED_BYTES = 2**16  # a result up to this size costs nothing to pass through a branch


def with_indices_last(results: Tree, indices: Sequence[jax.Array]) -> Tree:
    """`results`, with the leaves in `indices` held back until all the other leaves are made."""
    if not _compat.FORGETS_BARRIERS:
        return _through_barrier(results, indices)
    return lax.platform_dependent(
        cpu=lambda: _through_branch(results, indices),
        default=lambda: _through_barrier(results, indices),
    )


def _through_barrier(results: Tree, indices: Sequence[jax.Array]) -> Tree:
    """Orders the leaves with an `optimization_barrier`.

    In a `shard_map`, a barrier makes all its operands vary along the same mesh axes. So it gets
    only the leaves that already vary as the indices do.
    """
    leaves, structure = jax.tree.flatten(results)
    varying = [jax.typeof(x).manual_axis_type.varying for x in (indices[0], *leaves)]
    passed = lax.optimization_barrier(
        {n: x for n, x in enumerate(leaves) if varying[n + 1] == varying[0]}
    )
    return jax.tree.unflatten(structure, [passed.get(n, x) for n, x in enumerate(leaves)])


def _through_branch(results: Tree, indices: Sequence[jax.Array]) -> Tree:
    """Orders the leaves with a `cond`, whose branch that is never taken reads them all.

    That branch has a sort, since XLA would otherwise merge the two branches.
    """
    leaves, structure = jax.tree.flatten(results)
    numbers = {n: x for n, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.number)}
    waiting = [n for n, x in numbers.items() if any(x is own for own in indices)]
    # Small results go through the `cond` too, or XLA would recompute them from the table inside
    # their readers.
    small = {n: x for n, x in numbers.items() if n in waiting or x.nbytes <= COPIED_BYTES}

    def reading() -> dict[int, jax.Array]:
        count = jnp.asarray(sum(map(jnp.count_nonzero, numbers.values())), np.int32)
        if varying := jax.typeof(count).manual_axis_type.varying:
            count = lax.psum(count, tuple(varying))
        return {n: jnp.sort(x) + count if n in waiting else -x for n, x in small.items()}

    passed = lax.cond(indices[0][0] < 0, reading, lambda: small)
    return jax.tree.unflatten(structure, [passed.get(n, x) for n, x in enumerate(leaves)])
