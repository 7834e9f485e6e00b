"""`value_and_sparse_grad`: takes `jax.value_and_grad`'s program, and keeps scatters as slots."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var
from jax.tree_util import keystr

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr
from jaxgather._compiler.accelerate import default_plan
from jaxgather._compiler.compiled import run_compiled_if_eager
from jaxgather._compiler.flow import Boundary, Flow
from jaxgather._core.notes import STORED, Reader
from jaxgather._sparse import ordering, slots, verdicts
from jaxgather._sparse.analysis import Dense, Level, has_rows, mark_sparse
from jaxgather._sparse.casts import with_casts_at_readers
from jaxgather._sparse.evaluation import evaluate, parts_of
from jaxgather._sparse.rows import SparseRows
from jaxgather._tracing import wording
from jaxgather._tracing.calls import TracedCall
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.leaves import Leaves
from jaxgather._tracing.sites import Atom, type_of


def value_and_sparse_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, except that an embedding table's gradient is a `SparseRows`.

    That holds for each leaf that `fn` reads only by gathers of whole rows along axis 0. Any other
    leaf gets its dense gradient, and `explain` says why. A leaf that holds no floats gets None.
    `fn` is traced as `jax.jit` traces it, and runs as under `accelerate`. Pass the gradients to
    `sparse_update`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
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
        leaves = [leaf for _, leaf in named]
        differentiated = _differentiated(leaves)

        def with_arrays(arrays: Sequence[Any], others: Sequence[Any]) -> Any:
            given = dict(zip(differentiated, arrays, strict=True))
            return jax.tree.unflatten(structure, (given.get(n, x) for n, x in enumerate(others)))

        def loss(arrays: Sequence[jax.Array]) -> Any:
            given, trees = list(args), with_arrays(arrays, leaves)
            for n, tree in zip(numbers, [trees] if is_one else trees, strict=True):
                given[n] = tree
            before, result = jax.tree.leaves(trees), fn(*given, **kwargs)
            is_changed = list(map(id, jax.tree.leaves(trees))) != list(map(id, before))
            if is_changed and len(differentiated) < len(leaves):
                raise ValueError(
                    "fn changed the argument that it is differentiated by, as Dropout does in Flax "
                    "NNX; pass only the parameters there, as docs/sparse.md shows"
                )
            return result

        values: list[Leaves[Any]] = []

        def flat(*tracers: jax.Array) -> list[jax.Array]:
            value, gradients = jax.value_and_grad(loss, has_aux=has_aux)(tracers)
            values.append(Leaves(value, lambda leaf: isinstance(leaf, jax.Array)))
            return [*gradients, *values[0].arrays]

        arrays, names = (
            [leaves[n] for n in differentiated],
            tuple(keystr(named[n][0]) for n in differentiated),
        )
        program = jax.make_jaxpr(flat)(*arrays)
        gradients, results = run_compiled_if_eager(_run, program, names, *program.consts, *arrays)
        return values[0].merge(results), with_arrays(gradients, [None] * len(leaves))

    return value_and_gradients


def _differentiated(leaves: Sequence[object]) -> list[int]:
    """The positions of the leaves to differentiate.

    If `jax.grad` would refuse some leaf, only the arrays of floats count, as in Equinox.
    """

    def holds_floats(leaf: object) -> bool:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return is_array and jnp.issubdtype(cast(Any, leaf).dtype, jnp.inexact)

    arrays = [n for n, leaf in enumerate(leaves) if holds_floats(leaf)]
    are_all_floats = all(holds_floats(leaf) or isinstance(leaf, float | complex) for leaf in leaves)
    return list(range(len(leaves))) if are_all_floats or not arrays else arrays


def _run(
    program: ClosedJaxpr, names: Sequence[str], *arrays: jax.Array
) -> tuple[list[jax.Array | SparseRows], list[jax.Array]]:
    """`arrays` are the program's constants, and then the leaves to differentiate."""
    consts, leaves = arrays[: len(arrays) - len(names)], arrays[len(arrays) - len(names) :]
    jaxpr = open_jaxpr(_compat.without_constants(program))
    sparse = TracedCall(functools.partial(_run_sparsely, jaxpr, names, consts), leaves)
    return sparse.run(default_plan(sparse.jaxpr))


def _run_sparsely(
    jaxpr: Jaxpr, names: Sequence[str], consts: Sequence[jax.Array], *leaves: jax.Array
) -> tuple[list[jax.Array | SparseRows], list[jax.Array]]:
    """`jaxpr` makes a gradient for each of the `leaves`, and then other results."""
    level, reasons = _analysed(jaxpr, len(leaves))
    inputs = jaxpr.invars[len(consts) :]
    if tables := {var for var, reason in zip(inputs, reasons, strict=True) if reason is None}:
        level, reasons = _analysed(with_casts_at_readers(jaxpr, tables), len(leaves))
    results = evaluate(level, [*consts, *leaves])
    types = [type_of(atom) for atom in jaxpr.outvars]
    sparse = {n for n, reason in enumerate(reasons) if reason is None}
    made: list[Any] = [
        slots.as_rows(parts_of(value), types[n]) if n in sparse else jnp.asarray(value)
        for n, value in enumerate(results)
    ]
    if indices := [made[n][0] for n in sorted(sparse) if made[n][0].size]:
        made = ordering.with_indices_last(made, indices)
    gradients = [
        SparseRows(value[0], value[1], types[n].shape) if n in sparse else value
        for n, value in enumerate(made[: len(leaves)])
    ]
    return list(map(verdicts.labelled, gradients, names, reasons)), made[len(leaves) :]


def _analysed(jaxpr: Jaxpr, count: int) -> tuple[Level, list[Dense | None]]:
    """Analyses the gradients of the last `count` inputs.

    Returns the marked level, and for each gradient the reason that it is dense, or None.
    """
    level = Level(jaxpr)
    boundary = Boundary.around(jaxpr, STORED, Reader.MEMORY)
    flow = Flow(jaxpr, level.graph.eqns, level.results, boundary)

    def reason(leaf: Var, gradient: Atom) -> Dense | None:
        try:
            mark_sparse(level, gradient)
        except Dense as dense:
            is_looked_up = bool(flow.readers(leaf)) and flow.is_only_gathered(leaf)
            is_frozen = is_looked_up and level.graph.is_zeros(gradient)
            return None if is_frozen and has_rows(type_of(gradient).shape) else dense
        return None

    return level, list(map(reason, jaxpr.invars[len(jaxpr.invars) - count :], level.results))
