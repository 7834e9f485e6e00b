"""The table of how each kind of primitive treats the axes of its operands.

A *link* joins axes of an equation's operands and results, as a letter does in an `einsum`. The
equation treats the entries along a link independently, or reduces over them. It *mixes* the entries
of any axis that is in no link, and so an unknown primitive mixes them all.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Primitive

from jaxgather._compat import ops
from jaxgather._compiler.primitives import Trait, reducer_of
from jaxgather._compiler.regions.elementwise import is_elementwise
from jaxgather._core.access import Shape
from jaxgather._core.reducers import SUM, Reducer
from jaxgather._tracing.memo import per_kind
from jaxgather._tracing.sites import is_jax_indexing

# A link's axis in each array, or None where the array is the same for all entries of the link.
LinkedAxes = tuple[int | None, ...]


class Link(NamedTuple):
    operands: LinkedAxes
    results: LinkedAxes
    reducer: Reducer | None = None  # if the results lack the axis


# These keep their operands' axes in place. Each function gives the axes that the equation mixes.
_MIXED: dict[Primitive, Callable[[Mapping[str, Any], Shape], list[int]]] = {
    **dict.fromkeys(
        ops.named("cumsum cumprod cummax cummin cumlogsumexp split"), lambda p, _: [p["axis"]]
    ),
    **dict.fromkeys((ops.sort, ops.concatenate), lambda p, _: [p["dimension"]]),
    ops.top_k: lambda p, shape: [p.get("axis", -1) % len(shape)],
    ops.rev: lambda p, _: list(p["dimensions"]),
    ops.pad: lambda p, _: [d for d, sides in enumerate(p["padding_config"]) if any(sides)],
    # These read, write or repeat a part, and so mix just the axes whose sizes differ.
    **dict.fromkeys(ops.named("slice dynamic_slice dynamic_update_slice tile"), lambda p, _: []),
}


def links_through(eqn: JaxprEqn, position: int, axes: Sequence[int | None]) -> list[Link] | None:
    """The links that contain these `axes` of one array of `eqn`.

    `position` counts the operands and then the results. Returns None if the equation mixes one of
    the axes, or changes its size.
    """
    shapes = [getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars)]
    found = {}
    for link in links_of(eqn):
        own = (*link.operands, *link.results)
        if len({shape[a] for shape, a in zip(shapes, own, strict=True) if a is not None}) == 1:
            found[own[position]] = link
    return [found[axis] for axis in axes] if found.keys() >= set(axes) else None


@per_kind
def links_of(eqn: JaxprEqn) -> list[Link]:
    op, params = eqn.primitive, eqn.params
    before = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    after = [getattr(atom.aval, "shape", ()) for atom in eqn.outvars]
    if is_elementwise(eqn):
        return list(_elementwise(before, after))
    if op in _MIXED:
        mixed, ranked = _MIXED[op](params, before[0]), [s for s in (*before, *after) if s]
        return [
            Link(tuple(d if shape else None for shape in before), (d,) * len(after))
            for d in range(len(before[0]))
            if d not in mixed and len({shape[d] for shape in ranked}) == 1
        ]
    if op is ops.broadcast_in_dim:
        mapped = enumerate(params["broadcast_dimensions"])
        sources = {d: a for a, d in mapped if before[0][a] == after[0][d]}
        return [Link((sources.get(d),), (d,)) for d in range(len(after[0]))]
    if op in (ops.stack, ops.unstack):
        rank = len(before[0]) - (op is ops.unstack)
        pairs = [
            (a, a + (a >= params["axis"]))[:: 1 if op is ops.stack else -1] for a in range(rank)
        ]
        return [Link((a,) * len(before), (d,) * len(after)) for a, d in pairs]
    if op is ops.transpose:
        return [Link((a,), (d,)) for d, a in enumerate(params["permutation"])]
    if op is ops.squeeze or (op is ops.reshape and params["dimensions"] is None):
        return list(_reshaped(before[0], after[0]))
    if (reducer := reducer_of(eqn, Trait.REDUCES)) or op in (ops.argmax, ops.argmin):
        kept = [a for a in range(len(before[0])) if a not in params["axes"]]
        reduced = params["axes"] if reducer else ()
        return [
            *(Link((a,), (d,)) for d, a in enumerate(kept)),
            *(Link((a,), (None,), reducer) for a in reduced),
        ]
    if is_jax_indexing(eqn):
        return list(_not_indexed(params["dimension_numbers"], before, after[0]))
    return list(_contracted(eqn, before)) if op is ops.dot_general else []


def _not_indexed(numbers: Any, operands: list[Shape], result: Shape) -> Iterator[Link]:
    """Links the axes of a gather's or scatter's table that are whole, or paired with a batch."""
    windows, collapsed, indexed, paired, batch = numbers
    table, is_gather = operands[0], len(operands) == 2
    dense = result if is_gather else operands[2]
    slots = [d for d in range(len(dense)) if d not in windows]
    seen = (a for a in range(len(table)) if a not in (*collapsed, *paired))
    whole = [(a, None, d) for a, d in zip(seen, windows, strict=True) if table[a] == dense[d]]
    for a, b, d in (*whole, *((a, b, slots[b]) for a, b in zip(paired, batch, strict=True))):
        if a not in indexed:
            yield Link((a, b), (d,)) if is_gather else Link((a, b, d), (a,))


def _elementwise(operands: list[Shape], results: list[Shape]) -> Iterator[Link]:
    """Links equal axes. The last axis that a bitcast to another width adds or drops gets none."""
    for d, size in enumerate(results[0]):
        axes = tuple(d if len(shape) > d and shape[d] == size else None for shape in operands)
        if any(axis is not None for axis in axes):
            yield Link(axes, (d,) * len(results))


def _reshaped(before: Shape, after: Shape) -> Iterator[Link]:
    """Links the axes that are preceded by the same number of elements in both shapes.

    Their sizes may differ. Each entry of the shorter axis is then several adjacent entries of the
    longer.
    """

    def starts(shape: Shape) -> dict[int, int]:
        return {math.prod(shape[:d]): d for d, size in enumerate(shape) if size != 1}

    old, new = starts(before), starts(after)
    return (Link((old[start],), (new[start],)) for start in old if start in new)


def _contracted(dot: JaxprEqn, operands: list[Shape]) -> Iterator[Link]:
    contracted, batch = dot.params["dimension_numbers"]
    free: list[LinkedAxes] = [
        (a, None) if side == 0 else (None, a)
        for side, shape in enumerate(operands)
        for a in range(len(shape))
        if a not in (*contracted[side], *batch[side])
    ]
    for d, axes in enumerate([*zip(*batch, strict=True), *free]):
        yield Link(axes, (d,))
    for axes in zip(*contracted, strict=True):
        yield Link(axes, (None,), SUM)
