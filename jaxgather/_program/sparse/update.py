"""`sparse_update`: runs an optimizer on the rows that a gradient touches."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxgather._program.sparse.in_place import Group, with_rows_changed
from jaxgather._program.sparse.rows import SparseRows

Params = TypeVar("Params")
State = TypeVar("State")

# An axis of a stand-in table is about this long, so that an optimizer that factors large arrays
# shows it. Nothing is allocated.
_LARGE = 1021


class Optimizer(Protocol):
    """Such as an `optax.GradientTransformation`."""

    def init(self, params: Any) -> Any: ...

    def update(self, updates: Any, state: Any, params: Any) -> tuple[Any, Any]: ...


def sparse_update(
    optimizer: Optimizer, grads: object, state: State, params: Params
) -> tuple[Params, State]:
    """`optimizer.update` and `optax.apply_updates`, which returns the new `params` and `state`.

    Where `grads` has a `SparseRows`, only those rows of the parameter and of its state are read and
    written, in place if they are donated. That equals the dense step for SGD and Adagrad. With
    momentum, Adam or weight decay it is the lazy variant, in which other rows do not move.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must have init and update, as optax.adam(...) has; got "
            f"{type(optimizer).__name__}"
        )
    tables, structure = jax.tree.flatten(params)
    gradients = _gradients_for(params, grads)
    rows = [g.indices if isinstance(g, SparseRows) else None for g in gradients]
    held, state_structure = jax.tree.flatten(state)
    arrays, count = [*tables, *held], len(tables)
    sparse = [None if own is None else n for n, own in enumerate(rows)]
    owners = [*sparse, *_owners(optimizer, state, params, rows)]
    values = [g.values if isinstance(g, SparseRows) else g for g in gradients]
    new_structures = []

    def stepped(before: Sequence[jax.Array]) -> list[jax.Array]:
        updates, changed = optimizer.update(
            jax.tree.unflatten(structure, values),
            jax.tree.unflatten(state_structure, before[count:]),
            jax.tree.unflatten(structure, before[:count]),
        )
        pairs = zip(before[:count], jax.tree.leaves(updates), strict=True)
        after = [jnp.asarray(old + update).astype(jnp.result_type(old)) for old, update in pairs]
        new_structures.append(jax.tree.structure(changed))
        return [*after, *jax.tree.leaves(changed)]

    groups = [
        Group(own, [k for k, owner in enumerate(owners) if owner == n])
        for n, own in enumerate(rows)
        if own is not None
    ]
    new = with_rows_changed(stepped, arrays, groups)
    new_params = jax.tree.unflatten(structure, new[:count])
    return new_params, jax.tree.unflatten(new_structures[0], new[count:])


def _gradients_for(params: object, grads: object) -> list[jax.Array | SparseRows]:
    """One for each leaf of `params`."""
    named, structure = jax.tree.flatten_with_path(params)
    gradients, found = jax.tree.flatten(grads, is_leaf=lambda x: isinstance(x, SparseRows))
    if cast(object, found) != structure:
        raise ValueError(
            f"grads must have the structure of params, {structure}, but has {found}; pass the "
            "gradients that value_and_sparse_grad returned for these params"
        )
    for (path, leaf), gradient in zip(named, gradients, strict=True):
        name, shape = f"grads{keystr(path)}", np.shape(leaf)
        if np.shape(gradient) != shape:
            raise ValueError(
                f"{name} has shape {np.shape(gradient)}, but params{keystr(path)} has {shape}; "
                "pass the gradients of these params"
            )
        if not isinstance(gradient, SparseRows):
            continue
        indices, values = gradient.indices, gradient.values
        if not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TypeError(
                f"{name}.indices holds {indices.dtype}, as after arithmetic on every leaf of "
                "grads; change only .values, or chain optax.scale into the optimizer"
            )
        if indices.ndim != 1 or values.shape != (len(indices), *shape[1:]):
            raise ValueError(
                f"{name} has indices of shape {indices.shape} and values of shape {values.shape}; "
                f"it needs a vector of indices, and a row of shape {shape[1:]} for each"
            )
    return gradients


def _owners(
    optimizer: Optimizer, state: object, params: object, rows: Sequence[jax.Array | None]
) -> list[int | None]:
    """For each leaf of `state`, the number of the sparse leaf of `params` that it belongs to.

    Each of those is given a shape of its own, to see which leaves of a fresh state follow it.
    """
    held, state_structure = jax.tree.flatten_with_path(state)
    leaves, structure = jax.tree.flatten(params)
    sparse = [n for n, own in enumerate(rows) if own is not None]
    if not sparse:
        return [None] * len(held)
    beyond = max(_LARGE, *(len(x) for x in leaves if np.ndim(x))) + 1
    owner_of = {(beyond + n, *[_LARGE] * (np.ndim(leaves[n]) - 1)): n for n in sparse}
    stand_ins = list(leaves)
    for shape, n in owner_of.items():
        stand_ins[n] = jax.ShapeDtypeStruct(shape, leaves[n].dtype)
    fresh, found = jax.tree.flatten(
        jax.eval_shape(optimizer.init, jax.tree.unflatten(structure, stand_ins))
    )
    if len(fresh) != len(held):
        raise ValueError(
            f"state has the structure {state_structure}, but optimizer.init(params) gives {found}; "
            "pass this optimizer's own state, and let its masks and labels go by name, not by shape"
        )
    owners = [owner_of.get(leaf.shape) for leaf in fresh]
    for (path, leaf), own, owner in zip(held, fresh, owners, strict=True):
        if np.shape(leaf) != (own.shape if owner is None else np.shape(leaves[owner])):
            raise ValueError(
                f"state{keystr(path)}, of shape {np.shape(leaf)}, cannot be cut by rows: it does "
                "not hold a number for each element of its table. Either state is not this "
                "optimizer's, or the optimizer is not elementwise, as Adafactor is not. Give the "
                "tables another one with optax.multi_transform, or call .todense() on their "
                "gradients"
            )
    return owners
