"""Gives a site its index arrays as the user made them, before JAX normalised them.

For `x[i, j]`, JAX adds the axis size to negative indices, broadcasts `i` and `j` together and
stacks them. XLA fuses all that into its gather, but a custom call would need it stored. Our kernels
do the same on the fly, and need no array at all for an iota index such as `arange(n)`.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Labelled, Rewrite, arranged
from jaxgather._core import primitives
from jaxgather._core.access import Axis, Shape
from jaxgather._core.dtypes import bit_width
from jaxgather._core.inputs import with_roles
from jaxgather._tracing.sites import site_of, type_of


class _Part(NamedTuple):
    """Some components of the index vector. Its labels number the batch axes, then the vector's."""

    array: Labelled
    table_axes: tuple[int, ...]


def unstack_indices(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    site = site_of(eqn)
    if site is None or not site.can_rewrite or site.job.access.padded:
        return None
    job, access = site.job, site.job.access
    if any(array.shape[-1] == 0 for array in site.types.indices):
        return None
    rank, table_axes = len(access.batch_shape), iter(access.indexed)
    given = [Labelled.of(atom) for atom in site.inputs.indices]
    parts = [part for array in given for part in _unstacked(graph, array, rank, table_axes)]
    fused = ["the stacking of indices"] if len(parts) > len(given) else []

    wraps = access.wrap_negative_indices
    raw = [_before_wrapping(graph, part, access.table_shape) for part in parts]
    if not wraps and access.mode != "wrap" and any(raw):
        # One flag serves all components, so the others must have nothing to wrap.
        wraps = all(
            r or _is_never_negative(graph, p.array) for r, p in zip(raw, parts, strict=True)
        )
        if wraps:
            parts = [r or part for r, part in zip(raw, parts, strict=True)]
            fused.append("the wrapping of negative indices")
    narrow = [part._replace(array=_before_widening(graph, part.array)) for part in parts]
    if any(new.array is not old.array for new, old in zip(narrow, parts, strict=True)):
        parts, fused = narrow, [*fused, "the widening of indices"]

    axes, kept = access.axes, []
    for part in parts:
        position = _axis_counted_by(graph, part, axes, access.table_shape)
        if len(parts) > 1 and graph.constant(part.array.atom) == 0:
            fused.append("an index that is zero")  # `vmap` of a dynamic slice makes these
        elif position is None:
            kept.append(part)
        else:
            axes[position] = axes[position]._replace(table=part.table_axes[0])
            fused.append("an index that counts along an axis")
    parts = _rejoined(graph, kept, rank)
    if sum(type_of(p.array.atom).size for p in parts) < sum(x.size for x in site.types.indices):
        fused += [] if fused else ["the broadcasting of indices"]
    if not fused:
        return None

    indexed = [axis for part in parts for axis in part.table_axes]
    access = dataclasses.replace(
        access.with_axes(axes, indexed, access.table_shape),
        wrap_negative_indices=wraps,
        indices_are_sorted=access.indices_are_sorted and tuple(indexed) == access.indexed,
    )
    inputs = site.inputs.replace(indices=tuple(part.array.atom for part in parts))

    def unstacked(*args: jax.Array) -> jax.Array:
        arrays = with_roles(inputs.roles, args)
        pairs = zip(arrays.indices, parts, strict=True)
        indices = tuple(arranged(x, part.array.labels, range(rank + 1)) for x, part in pairs)
        simpler = job.with_access(access).with_fused(*fused)
        return primitives.bind(simpler, arrays.replace(indices=indices))

    return graph.rewrite(eqn, unstacked, inputs.flat, needs_kernel=True)


def _unstacked(
    graph: Graph, array: Labelled, vector: int, table_axes: Iterator[int]
) -> Iterator[_Part]:
    """Splits `array` into the parts it was stacked from. `vector` labels the stacked axis."""
    width = dict(zip(array.labels, type_of(array.atom).shape, strict=True)).get(vector, 1)
    array = graph.origin(array)
    if vector not in array.labels:
        yield from (_Part(array, (axis,)) for axis in itertools.islice(table_axes, width))
        return
    stack, along = graph.maker(array.atom, ops.concatenate, ops.stack), array.labels.index(vector)
    if stack is None or stack.params.get("dimension", stack.params.get("axis")) != along:
        yield _Part(array, tuple(itertools.islice(table_axes, width)))
        return
    labels = [a for a in array.labels if a != vector or stack.primitive is ops.concatenate]
    for atom in stack.invars:
        yield from _unstacked(graph, Labelled.of(atom, labels), vector, table_axes)


def _before_wrapping(graph: Graph, part: _Part, table_shape: Shape) -> _Part | None:
    """`i`, if the part is `where(i < 0, i + size, i)`."""
    select = graph.maker(part.array.atom, ops.select_n)
    if select is None or len(select.invars) != 3 or len(part.table_axes) != 1:
        return None
    test, index, shifted = graph.operands(select, part.array.labels)

    def is_of_index(value: Labelled, op: Primitive, constant: int) -> bool:
        eqn = graph.maker(value.atom, op)
        if eqn is None:
            return False
        left, right = graph.operands(eqn, value.labels)
        known = graph.constant(index.atom)
        is_same = left == index or (known is not None and graph.constant(left.atom) == known)
        return bool(is_same and graph.constant(right.atom) == constant)

    size = table_shape[part.table_axes[0]]
    is_wrap = is_of_index(test, ops.lt, 0) and is_of_index(shifted, ops.add, size)
    return part._replace(array=index) if is_wrap else None


def _is_never_negative(graph: Graph, array: Labelled) -> bool:
    value = graph.constant(array.atom)
    if value is not None:
        return bool(value >= 0)
    return _is_exact_iota(graph, array) or type_of(array.atom).dtype.kind == "u"


def _is_exact_iota(graph: Graph, array: Labelled) -> bool:
    """Whether `array` is an iota whose type is wide enough not to overflow."""
    iota, aval = graph.maker(array.atom, ops.iota), type_of(array.atom)
    return iota is not None and aval.shape[iota.params["dimension"]] <= jnp.iinfo(aval.dtype).max


def _before_widening(graph: Graph, array: Labelled) -> Labelled:
    while cast := graph.maker(array.atom, ops.convert_element_type):
        before, after = type_of(cast.invars[0]).dtype, type_of(array.atom).dtype
        if before.kind not in "iu" or bit_width(before) < 8 or not np.can_cast(before, after):
            break
        (array,) = graph.operands(cast, array.labels)
    return array


def _axis_counted_by(graph: Graph, part: _Part, axes: list[Axis], table_shape: Shape) -> int | None:
    """If `part` is an iota, the position of an axis in `axes` that can walk the table instead."""
    iota, (table_axis, *more) = graph.maker(part.array.atom), part.table_axes
    if iota is None or more or not _is_exact_iota(graph, part.array):
        return None
    batch = part.array.labels[iota.params["dimension"]]
    if batch is None or any(axis.table == table_axis for axis in axes):
        return None
    free = (d for d, axis in enumerate(axes) if axis.batch == batch and axis.table is None)
    return next((d for d in free if axes[d].extent <= table_shape[table_axis]), None)


def _rejoined(graph: Graph, parts: list[_Part], vector: int) -> list[_Part]:
    """Replaces parts by the array that they are all the columns of, as in `x[i[:, 0], i[:, 1]]`."""
    columns: dict[Labelled, dict[int, _Part]] = {}
    for part in parts:
        if vector not in part.array.labels and (found := _as_column(graph, part.array, vector)):
            columns.setdefault(found[0], {})[found[1]] = part
    for whole, by_position in columns.items():
        width = type_of(whole.atom).shape[-1]
        if len(by_position) == width:
            parts = [part for part in parts if not any(part is p for p in by_position.values())]
            parts.append(_Part(whole, tuple(by_position[c].table_axes[0] for c in range(width))))
    return parts


def _as_column(graph: Graph, array: Labelled, vector: int) -> tuple[Labelled, int] | None:
    """`(x, k)`, if `array` is `x[..., k]`."""
    eqn = graph.maker(array.atom, ops.slice, ops.unstack)
    if eqn is None:
        return None
    whole, shape = type_of(eqn.invars[0]).shape, type_of(array.atom).shape
    if eqn.primitive is ops.slice and shape == (*whole[:-1], 1):
        position = eqn.params["start_indices"][-1]
    elif eqn.primitive is ops.unstack and eqn.params["axis"] == len(whole) - 1:
        position = [var is array.atom for var in eqn.outvars].index(True)
    else:
        return None
    return Labelled.of(eqn.invars[0], (*array.labels[: len(whole) - 1], vector)), position
