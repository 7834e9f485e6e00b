"""`value_and_sparse_grad`: takes `jax.value_and_grad`'s program, and keeps scatters as slots."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var

from jaxgather._compat import ClosedJaxpr, ShapedArray
from jaxgather._core import specs
from jaxgather._core.notes import STORED, Reader
from jaxgather._program import wording
from jaxgather._program.accelerate import default_plan
from jaxgather._program.checks import is_original
from jaxgather._program.constructs import open_jaxpr
from jaxgather._program.flow import Boundary, Flow
from jaxgather._program.graph import live
from jaxgather._program.leaves import Leaves
from jaxgather._program.sites import Atom, type_of
from jaxgather._program.sparse import ordering, slots, verdicts
from jaxgather._program.sparse.analysis import Dense, Level, mark_sparse
from jaxgather._program.sparse.casts import with_casts_at_readers
from jaxgather._program.sparse.evaluation import evaluate, parts_of
from jaxgather._program.sparse.rows import SparseRows
from jaxgather._program.sparse.slots import Slots
from jaxgather._program.tracing import TracedCall


def value_and_sparse_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, except that an embedding table's gradient is a `SparseRows`.

    That holds for each leaf that `fn` reads only by gathers of whole rows along axis 0. Any other
    leaf gets its dense gradient, and `explain` says why. `fn` is traced as `jax.jit` traces it, and
    runs as under `accelerate`. Pass the gradients to `sparse_update`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    dense = jax.value_and_grad(fn, argnums, has_aux)
    is_one = not isinstance(argnums, Sequence)
    numbers = list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))

    @functools.wraps(fn, updated=())
    def value_and_gradients(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= n < len(args) for n in numbers):
            raise TypeError(
                f"argnums is {argnums}, but the call has "
                f"{wording.counted(len(args), 'positional argument')}; pass those to differentiate "
                "by position"
            )
        chosen = [args[n] for n in numbers]
        named, structure = jax.tree.flatten_with_path(chosen[0] if is_one else tuple(chosen))
        leaves, names = [leaf for _, leaf in named], [jax.tree_util.keystr(p) for p, _ in named]
        others: list[Leaves[Any]] = []

        def flat(*tracers: jax.Array) -> list[jax.Array]:
            given, trees = list(args), jax.tree.unflatten(structure, tracers)
            for n, tree in zip(numbers, [trees] if is_one else trees, strict=True):
                given[n] = tree
            value, gradients = dense(*given, **kwargs)
            others.append(Leaves(value, lambda leaf: isinstance(leaf, jax.Array)))
            return [*jax.tree.leaves(gradients), *others[0].arrays]

        jaxpr = jax.make_jaxpr(flat)(*leaves)
        sparse = TracedCall(functools.partial(_run_sparsely, jaxpr, names), leaves)
        gradients, arrays = sparse.run(default_plan(_without_dead_code(sparse.jaxpr)))
        return others[0].merge(arrays), jax.tree.unflatten(structure, gradients)

    return value_and_gradients


def _without_dead_code(program: ClosedJaxpr) -> ClosedJaxpr:
    body = open_jaxpr(program)
    needed = set(map(id, live(body.eqns, body.outvars)))
    kept = body.replace(eqns=[eqn for eqn in body.eqns if id(eqn) in needed or is_original(eqn)])
    return cast(ClosedJaxpr, kept) if body is program else program.replace(jaxpr=kept)


def _run_sparsely(
    program: ClosedJaxpr, names: Sequence[str], *leaves: jax.Array
) -> tuple[list[jax.Array | SparseRows], list[jax.Array]]:
    """`program` makes a gradient for each of its inputs, and then other results."""
    jaxpr = open_jaxpr(program)
    level, reasons = _analysed(jaxpr)
    tables = {var for var, reason in zip(jaxpr.invars, reasons, strict=True) if reason is None}
    if tables:
        level, reasons = _analysed(with_casts_at_readers(jaxpr, tables))
        level.original = jaxpr.eqns
    results = evaluate(level, [*program.consts, *leaves])
    made = zip(results, jaxpr.outvars, reasons, strict=False)
    gradients = [
        value if reason else _as_sparse_rows(parts_of(value), type_of(atom))
        for value, atom, reason in made
    ]
    gradients = list(map(verdicts.labelled, gradients, names, reasons))
    indices = [g.indices for g in gradients if isinstance(g, SparseRows) and g.indices.size]
    both = gradients, results[len(leaves) :]
    return ordering.all_at_once(both, indices) if indices else both


def _analysed(jaxpr: Jaxpr) -> tuple[Level, list[Dense | None]]:
    """With the reason that each gradient is dense, if it is."""
    level = Level(jaxpr)
    boundary = Boundary.around(jaxpr, STORED, Reader.MEMORY)
    flow = Flow(jaxpr, level.graph.eqns, level.results, boundary)

    def reason(leaf: Var, gradient: Atom) -> Dense | None:
        try:
            mark_sparse(level, gradient)
        except Dense as dense:
            is_looked_up = bool(flow.readers(leaf)) and flow.is_only_gathered(leaf)
            is_frozen = is_looked_up and level.graph.is_zeros(gradient)
            return None if is_frozen else dense
        return None

    return level, list(map(reason, jaxpr.invars, level.results))


def _as_sparse_rows(parts: Sequence[Slots], gradient: ShapedArray) -> SparseRows:
    rows, *row = gradient.shape
    if parts:
        indices, sums = slots.summed(parts, rows, gradient.dtype)
    else:
        indices, sums = jnp.zeros(0, np.int32), jnp.zeros(0, gradient.dtype)
    values = sums.reshape(len(indices), *row)
    if (sharding := specs.sharding_to_match(gradient)) is not None:
        columns = jax.P(None, *sharding.spec.partitions[1:])
        values = jax.reshard(values, sharding.update(spec=columns))
    return SparseRows(indices, values, gradient.shape)
