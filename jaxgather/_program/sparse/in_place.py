"""Changes some rows of several tables, and touches no others."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather import _compat
from jaxgather._backends.cpu_costs import FRESH_TABLE_BYTES
from jaxgather._program.sparse.blocks import ByBlocks
from jaxgather._program.sparse.rows import with_rows_set
from jaxgather._program.sparse.slots import add_rows, take_rows

BLOCK_BYTES = 2**20  # of each table's rows; less would not keep XLA's threads busy


class Group(NamedTuple):
    """The numbers of the arrays in which the same rows change."""

    rows: jax.Array
    members: list[int]


def with_rows_changed(
    change: Callable[[Sequence[jax.Array]], list[jax.Array]],
    arrays: Sequence[jax.Array],
    groups: Sequence[Group],
) -> list[jax.Array]:
    """`change` gets and returns only a group's rows of its members, and all of any other array."""
    before = list(arrays)
    for group in groups:
        for n in group.members:
            before[n] = _read(arrays[n], group.rows)
    is_large = [_is_large([before[n] for n in group.members]) for group in groups]
    by_blocks = ByBlocks(change, before) if any(is_large) else None
    after = list(change(before) if by_blocks is None else by_blocks.whole_results)

    def at_once(group: Group) -> list[jax.Array]:
        return [_written(arrays[n], group.rows, after[n]) for n in group.members]

    for group, large in zip(groups, is_large, strict=True):
        if by_blocks is not None and large and by_blocks.can_split(group.members):
            tables = [jnp.asarray(arrays[n]) for n in group.members]
            written = lax.platform_dependent(
                cpu=functools.partial(_changed_by_blocks, by_blocks, group, tables),
                default=functools.partial(at_once, group),
            )
        else:
            written = at_once(group)
        for n, table in zip(group.members, written, strict=True):
            after[n] = table
    return after


def _is_large(rows: Sequence[jax.Array]) -> bool:
    """Whether the rows, before and after, would take fresh pages at every step on a CPU."""
    is_static = all(isinstance(n, int) for n in rows[0].shape)
    is_local = all(jax.typeof(each).sharding.mesh.empty for each in rows)
    if not (is_static and is_local and _compat.is_being_compiled()):
        return False
    return 2 * sum(each.nbytes for each in rows) >= FRESH_TABLE_BYTES


def _changed_by_blocks(
    by_blocks: ByBlocks, group: Group, tables: list[jax.Array]
) -> list[jax.Array]:
    count, row_bytes = len(group.rows), math.prod(tables[0].shape[1:]) * tables[0].dtype.itemsize
    length = min(max(BLOCK_BYTES // row_bytes, 1), count)

    def change_block(tables: list[jax.Array], first: jax.Array) -> tuple[list[jax.Array], None]:
        # The last block is moved back to fit, and leaves out the rows that are done.
        start = jnp.minimum(first, count - length)
        rows = lax.dynamic_slice_in_dim(group.rows, start, length)
        rows = jnp.where(lax.iota(np.int32, length) < first - start, len(tables[0]), rows)
        after = by_blocks.block_results(group.members, [_read(t, rows) for t in tables], start)
        return [_written(t, rows, new) for t, new in zip(tables, after, strict=True)], None

    return lax.scan(change_block, tables, jnp.arange(0, count, length, np.int32))[0]


def _read(array: jax.Array, rows: jax.Array) -> jax.Array:
    """An unused place reads zeros, so that it adds nothing to a norm."""
    return take_rows(jnp.asarray(array), rows, "fill")


def _written(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    array = jnp.asarray(array)
    values = values.astype(array.dtype)
    assigned = functools.partial(with_rows_set, array, rows, values)

    def cleared_and_added() -> jax.Array:
        cleared = add_rows(array, rows, -_read(array, rows))
        return add_rows(cleared, rows, values)

    if _compat.WIDENS_BFLOAT16 and array.dtype == jnp.bfloat16:
        return lax.platform_dependent(cpu=cleared_and_added, default=assigned)
    return assigned()
