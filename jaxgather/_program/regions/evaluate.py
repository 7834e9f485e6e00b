"""Runs an equation of a region with the region's axis at another length."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jaxgather._program.graph import bind_equation
from jaxgather._program.regions.axes import Link

# The parameters that hold a size for each axis of the result.
_SIZES = ("shape", "new_sizes", "limit_indices")


def bind_resized(
    eqn: JaxprEqn, link: Link, operands: Sequence[jax.Array], resize: Callable[[int], int]
) -> Sequence[jax.Array]:
    """`operands` have their new sizes already. The resized axis is not sharded."""
    axis = link.results[0]
    if axis is None:
        return bind_equation(eqn, operands)

    def changed(name: str, value: Any) -> Any:
        if name in _SIZES:
            return (*value[:axis], resize(value[axis]), *value[axis + 1 :])
        if name == "slice_sizes":  # for each axis of the first operand
            is_paired = eqn.primitive.name == "gather" and link.operands[1] is not None
            own = None if is_paired else link.operands[0]
            return tuple(resize(n) if a == own else n for a, n in enumerate(value))
        if isinstance(value, NamedSharding):
            entries = [None if d == axis else n for d, n in enumerate(value.spec.partitions)]
            return value.update(spec=value.spec.update(partitions=entries))
        return value

    params = {name: changed(name, value) for name, value in eqn.params.items()}
    return bind_equation(eqn.replace(params=params), operands)
