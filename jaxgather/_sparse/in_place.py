"""Runs an optimizer's step on the touched rows of each table, and writes them back."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxgather import _compat
from jaxgather._backends.caches import FRESH_BYTES
from jaxgather._compiler.graph import Graph, Labelled, arranged, live
from jaxgather._compiler.regions.evaluate import bind_resized
from jaxgather._core import specs
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.primitives import varying_alike
from jaxgather._core.reducers import PRODUCT, SUM
from jaxgather._sparse.assign import with_rows_set
from jaxgather._sparse.optimizer import Table
from jaxgather._sparse.slots import take_rows
from jaxgather._sparse.untouched import Untouched
from jaxgather._tracing.binding import bind_equation, value_of
from jaxgather._tracing.sites import Atom, type_of

BLOCK_BYTES = 2**20  # of each array; a smaller block would not keep XLA's threads busy

Values = dict[Var, Any]


def run_step(
    graph: Graph, whole: Values, touched: dict[Table, tuple[jax.Array, jax.Array]]
) -> dict[Var, jax.Array]:
    """Runs the step, and returns a map from each table's old arrays to their new values.

    `whole` holds the step's inputs, and receives every value that is not made row by row. `touched`
    has each table's row indices, and the gradient at those rows.
    """
    parts = [_Rows(table, graph, whole, *arrays) for table, arrays in touched.items()]
    owners = {id(eqn): part for part in parts for eqn in part.table.eqns}
    for eqn in graph.eqns:
        part = owners.get(id(eqn))
        if part is None:
            operands = [value_of(whole, atom) for atom in eqn.invars]
            whole.update(zip(eqn.outvars, bind_equation(eqn, operands), strict=True))
        elif eqn.outvars[0] in part.table.contributions:
            whole[eqn.outvars[0]] = part.reduced(eqn)
    is_large = _scratch_bytes(parts) >= FRESH_BYTES
    return {old: new for part in parts for old, new in _updated_arrays(part, is_large).items()}


class _Rows:
    """A table's values at some of its rows. Each is computed when it is first needed."""

    def __init__(
        self, table: Table, graph: Graph, whole: Values, rows: jax.Array, gradient: jax.Array
    ) -> None:
        self.table, self.graph, self.whole, self.rows = table, graph, whole, rows
        self.values: Values = {table.gradient: gradient}

    def at(self, rows: jax.Array, gradient: jax.Array, arrays: Values) -> "_Rows":
        return _Rows(self.table, self.graph, self.whole | arrays, rows, gradient)

    def of(self, atom: Atom, axis: int | None) -> jax.Array:
        if not isinstance(atom, Var) or axis is None:
            whole = value_of(self.whole, atom)
            return whole if axis is None else self._taken(jnp.asarray(whole), axis)
        if atom not in self.table.row_values:
            return self._of_whole(atom, axis)
        for eqn in [] if atom in self.values else live(self.table.eqns, [atom]):
            if eqn.outvars[0] in self.table.row_values and eqn.outvars[0] not in self.values:
                self.values.update(zip(eqn.outvars, self._bind(eqn), strict=True))
        if atom not in self.values:
            self.values[atom] = self._taken(self.whole[atom], axis)
        return self.values[atom]

    def _operands(self, eqn: JaxprEqn) -> list[jax.Array]:
        return list(map(self.of, eqn.invars, self.table.region.links[id(eqn)].operands))

    def _bind(self, eqn: JaxprEqn) -> Sequence[jax.Array]:
        link = self.table.region.links[id(eqn)]
        return bind_resized(eqn, self._operands(eqn), {link: self._resize})

    def _resize(self, size: int) -> int:
        return size // self.table.length * len(self.rows)

    def _of_whole(self, var: Var, axis: int) -> jax.Array:
        """These rows of a value that was computed whole.

        A broadcast along the rows is redone at the smaller size, so that it never has the table's
        size.
        """
        source, aval = self.graph.origin(Labelled.of(var)), type_of(var)
        if axis in source.labels:
            return self._taken(self.whole[var], axis)
        shape = [self._resize(n) if d == axis else n for d, n in enumerate(aval.shape)]
        array = arranged(jnp.asarray(self.of(source.atom, None)), source.labels, range(aval.ndim))
        spec = jax.P(
            *(None if d == axis else n for d, n in enumerate(aval.sharding.spec.partitions))
        )
        sharding = specs.sharding_to_match(aval) and aval.sharding.update(spec=spec)
        made = jnp.broadcast_to(array.astype(aval.dtype), shape, out_sharding=sharding)
        return varying_alike([made, self.whole[var]])[0]

    def _taken(self, array: jax.Array, axis: int) -> jax.Array:
        """Gathers these rows of `array`. Padding reads the last row, and never reaches a result."""
        rows, each = self.rows, array.shape[axis] // self.table.length
        if each != 1:
            rows = jnp.minimum(rows, self.table.length - 1)
            rows = (rows[:, None] * each + lax.iota(np.int32, each)).ravel()
        return jnp.moveaxis(take_rows(jnp.moveaxis(array, axis, 0), rows, "clip"), 0, axis)

    def reduced(self, eqn: JaxprEqn) -> jax.Array:
        """Reduces over all the table's rows: the touched ones, and what each other contributes."""
        table, is_used = self.table, self.rows < self.table.length
        link, dtype = table.region.links[id(eqn)], type_of(eqn.outvars[0]).dtype
        assert link.reducer is not None
        operands = []
        for array, axis in zip(self._operands(eqn), link.operands, strict=True):
            assert axis is not None
            counts = jnp.repeat(is_used, array.shape[axis] // len(is_used))
            counts = lax.expand_dims(counts, [d for d in range(array.ndim) if d != axis])
            operands.append(jnp.where(counts, array, link.reducer.identity(array.dtype)))
        (touched,) = bind_equation(eqn, operands)
        if link.reducer == SUM and table.contributions[eqn.outvars[0]] is Untouched.ZERO:
            return touched

        others = table.length - is_used.sum(dtype=np.int32)
        if table.contributions[eqn.outvars[0]] is Untouched.ZERO:
            each = jnp.zeros_like(touched)
        else:
            zeros = jnp.zeros_like(self.values[table.gradient][:1])
            (each,) = self.at(self.rows[:1], zeros, {})._bind(eqn)
        if link.reducer in (SUM, PRODUCT):
            wide = each.astype(sum_dtype(dtype))
            repeat = jnp.multiply if link.reducer == SUM else jnp.power
            each = repeat(wide, others.astype(wide.dtype)).astype(dtype)
        return jnp.where(others > 0, link.reducer.combine(touched, each), touched)

    def written(self) -> Values:
        """Each of the table's arrays, with these rows replaced by their new values."""
        arrays = {}
        for old, new in self.table.held:
            axis, array = self.table.region.axes[old], self.whole[old]
            if new is not old:
                values = jnp.moveaxis(self.of(new, axis).astype(array.dtype), axis, 0)
                array = with_rows_set(jnp.moveaxis(array, axis, 0), self.rows, values)
                array = jnp.moveaxis(array, 0, axis)
            arrays[old] = array
        return arrays


def _scratch_bytes(parts: Sequence[_Rows]) -> int:
    """About what XLA:CPU needs to hold all the touched rows, before and after the step."""
    sizes = [part.values[part.table.gradient].nbytes for part in parts]
    counts = [2 * len(part.table.held) - 1 for part in parts]
    return sum(map(operator.mul, sizes, counts)) + max(sizes, default=0)


def _updated_arrays(part: _Rows, is_large: bool) -> Values:
    """The table's arrays after the step, updated in blocks on CPU if the scratch `is_large`.

    A large scratch would be fresh pages at every step, and blocks are twice as fast.
    """
    gradient = part.values[part.table.gradient]
    length = max(BLOCK_BYTES * len(gradient) // max(gradient.nbytes, 1), 1)
    is_local = jax.typeof(gradient).sharding.mesh.empty
    if not (is_large and is_local and _compat.is_being_compiled() and len(gradient) > length):
        return part.written()
    # Each branch is traced on its own, so neither may keep values in `part`.
    at_once = part.at(part.rows, gradient, {})
    arrays = lax.platform_dependent(
        cpu=functools.partial(_by_blocks, part, length),
        default=lambda: list(at_once.written().values()),
    )
    return dict(zip((old for old, _ in part.table.held), arrays, strict=True))


def _by_blocks(part: _Rows, length: int) -> list[jax.Array]:
    olds, count = [old for old, _ in part.table.held], len(part.rows)
    gradient = part.values[part.table.gradient]

    def change_block(arrays: list[jax.Array], first: jax.Array) -> tuple[list[jax.Array], None]:
        # The last block is moved back to fit, and leaves out the rows that are done.
        start = jnp.minimum(first, count - length)
        rows, own = (lax.dynamic_slice_in_dim(x, start, length) for x in (part.rows, gradient))
        rows = jnp.where(lax.iota(np.int32, length) < first - start, part.table.length, rows)
        return list(
            part.at(rows, own, dict(zip(olds, arrays, strict=True))).written().values()
        ), None

    firsts = jnp.arange(0, count, length, np.int32)
    return lax.scan(change_block, [part.whole[old] for old in olds], firsts)[0]
