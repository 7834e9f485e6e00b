"""`sparse_update`: checks its arguments, and traces the dense step whose values it reproduces."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jax.tree_util import keystr

from jaxgather._compat import ClosedJaxpr, ShapedArray, without_constants
from jaxgather._compiler.compiled import run_compiled_if_eager
from jaxgather._compiler.graph import Graph
from jaxgather._compiler.regions.flatten import run_flat
from jaxgather._sparse.in_place import run_step
from jaxgather._sparse.optimizer import Leaf, tables_of
from jaxgather._sparse.rows import SparseRows, check_shapes
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.leaves import Leaves

Params = TypeVar("Params")
State = TypeVar("State")


class Optimizer(Protocol):
    """Such as an `optax.GradientTransformation`."""

    def init(self, params: Any) -> Any: ...

    def update(self, updates: Any, state: Any, params: Any) -> tuple[Any, Any]: ...


class _Layout(NamedTuple):
    """Describes the inputs of a step: the gradients, the parameters and then the state's arrays."""

    leaves: tuple[Leaf, ...]
    successors: tuple[int | None, ...]


def sparse_update(
    optimizer: Optimizer, grads: object, state: State, params: Params, **extra_args: object
) -> tuple[Params, State]:
    """Does `optimizer.update` and `optax.apply_updates`, and returns the new `params` and `state`.

    Where `grads` has a `SparseRows`, those rows of the parameter and of its state get the dense
    step's values, in place if they are donated, and the other rows are unchanged. That equals the
    dense step for SGD and Adagrad, and the lazy variant for momentum, Adam and weight decay. An
    optimizer that needs the other rows raises a `ValueError`. `extra_args` go to
    `optimizer.update`.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must have init and update, as optax.adam(...) has; got "
            f"{type(optimizer).__name__}"
        )
    named, gradients, structure = _paired(params, grads)
    trained = [n for n, gradient in enumerate(gradients) if gradient is not None]
    own = [jnp.asarray(named[n][1]) for n in trained]
    held = Leaves(state, _is_array)
    count = len(trained)
    new_states: list[Leaves[State]] = []
    positions: dict[str, int] = {}  # of the new state's arrays among the results, by path

    def as_tree(arrays: Sequence[jax.Array]) -> Any:
        given = dict(zip(trained, arrays, strict=True))
        return jax.tree.unflatten(structure, map(given.get, range(len(named))))

    def dense_step(*arrays: jax.Array) -> list[jax.Array]:
        old = arrays[count : 2 * count]
        updates, changed = optimizer.update(
            as_tree(arrays[:count]), held.merge(arrays[2 * count :]), as_tree(old), **extra_args
        )
        updates = structure.flatten_up_to(updates)
        new = [
            x if updates[n] is None else (x + updates[n]).astype(x.dtype)
            for n, x in zip(trained, old, strict=True)
        ]
        new_states.append(Leaves(changed, _is_array))
        positions.update((path, count + n) for n, path in enumerate(_array_paths(changed)))
        return [*new, *new_states[0].arrays]

    types = [_dense_type(gradients[n], x) for n, x in zip(trained, own, strict=True)]
    try:
        program = jax.make_jaxpr(dense_step)(*types, *own, *held.arrays)
    except (TypeError, ValueError, AttributeError):
        _check_state(optimizer, state, as_tree(own))
        raise
    leaves = [
        Leaf(keystr(named[n][0]), k, count + k)
        for k, n in enumerate(trained)
        if isinstance(gradients[n], SparseRows)
    ]
    successors = (*[None] * count, *range(count), *map(positions.get, _array_paths(state)))
    arrays = [*program.consts, *(gradients[n] for n in trained), *own, *held.arrays]
    results = run_compiled_if_eager(_run, program, _Layout(tuple(leaves), successors), *arrays)
    new = dict(zip(trained, results, strict=False))
    new_params = [new.get(n, leaf) for n, (_, leaf) in enumerate(named)]
    return jax.tree.unflatten(structure, new_params), new_states[0].merge(results[count:])


def _check_state(optimizer: Optimizer, state: object, params: object) -> None:
    given, fresh = map(jax.tree.structure, (state, jax.eval_shape(optimizer.init, params)))
    if cast(object, given) != fresh:
        raise ValueError(
            f"state has the structure {given}, but optimizer.init(params) gives {fresh}; pass this "
            "optimizer's own state, made with None in place of each leaf that has no gradient"
        )


def _run(program: ClosedJaxpr, layout: _Layout, *arrays: Any) -> list[jax.Array]:
    program = without_constants(program)
    constants = len(arrays) - len(layout.successors)
    sparse = [arrays[constants + leaf.gradient] for leaf in layout.leaves]
    lengths = {rows.shape[0] for rows in sparse}

    def may_have_rows(eqn: JaxprEqn) -> bool:
        shapes = (getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars))
        return any(size and size % n == 0 for shape in shapes for size in shape for n in lengths)

    flat = jax.make_jaxpr(lambda *args: run_flat(program, args, may_have_rows))(*program.in_avals)
    jaxpr = open_jaxpr(without_constants(flat))
    graph, whole = (
        Graph(jaxpr.eqns, jaxpr.outvars),
        dict(zip(jaxpr.invars, [*flat.consts, *arrays], strict=True)),
    )
    tables = tables_of(jaxpr, graph, layout.leaves, layout.successors)
    changed = run_step(graph, whole, dict(zip(tables, map(_non_empty, sparse), strict=True)))
    inputs = jaxpr.invars[len(jaxpr.invars) - len(layout.successors) :]
    written = {
        n: changed[x] for x, n in zip(inputs, layout.successors, strict=True) if x in changed
    }
    return [
        written[n] if n in written else whole[x] if isinstance(x, Var) else jnp.asarray(x.val)
        for n, x in enumerate(jaxpr.outvars)
    ]


def _non_empty(rows: SparseRows) -> tuple[jax.Array, jax.Array]:
    """The indices and values, padded to at least one row, since a maximum needs an element."""
    indices, values = rows.indices, jnp.asarray(rows.values)
    if len(indices):
        return indices, values
    return jnp.full(1, rows.shape[0], np.int32), jnp.zeros_like(values, shape=(1, *rows.shape[1:]))


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _array_paths(tree: object) -> list[str]:
    return [keystr(path) for path, leaf in jax.tree.leaves_with_path(tree) if _is_array(leaf)]


def _dense_type(gradient: Any, parameter: jax.Array) -> ShapedArray:
    if not isinstance(gradient, SparseRows):
        return jax.typeof(gradient)
    like = jax.typeof(parameter)
    return jax.typeof(gradient.values).update(shape=like.shape, sharding=like.sharding)


def _paired(params: object, grads: object) -> tuple[list[Any], list[Any], Any]:
    """The leaves of `params` with their paths, a gradient or None for each, and their structure."""
    named, structure = jax.tree.flatten_with_path(params, lambda x: x is None)
    gradients, found = jax.tree.flatten(grads, lambda x: x is None or isinstance(x, SparseRows))
    if cast(object, found) != structure:
        raise ValueError(
            f"grads must have the structure of params, {structure}, but has {found}; pass the "
            "gradients that value_and_sparse_grad returned for these params"
        )
    for (path, leaf), gradient in zip(named, gradients, strict=True):
        name = f"grads{keystr(path)}"
        if gradient is not None and np.shape(gradient) != np.shape(leaf):
            raise ValueError(
                f"{name} has shape {np.shape(gradient)}, but params{keystr(path)} has "
                f"{np.shape(leaf)}; pass the gradients of these params"
            )
        if isinstance(gradient, SparseRows):
            check_shapes(name, gradient)
    return named, gradients, structure
