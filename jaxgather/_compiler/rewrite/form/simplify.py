"""Small rules that respell a program so that a job can be selected, or work can be hoisted.

None gains by itself. Each is undone unless a later rule removes the need for the values in its
`must_become_dead`.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._backends import determinism, places
from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Labelled, Rewrite, arranged
from jaxgather._compiler.regions.axes import links_through
from jaxgather._compiler.regions.elementwise import is_elementwise
from jaxgather._compiler.regions.evaluate import bind_resized
from jaxgather._compiler.rewrite.form import lift
from jaxgather._compiler.rewrite.form.lift import Factor, Form, Values
from jaxgather._compiler.rewrite.hoisting import tables
from jaxgather._compiler.rewrite.hoisting.tables import Tables
from jaxgather._core import primitives
from jaxgather._core.access import Shape
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import with_roles
from jaxgather._core.reducers import SUM
from jaxgather._tracing.sites import (
    Atom,
    described_as_site,
    is_fusable_scatter,
    site_of,
    type_of,
)

MOST_ADDENDS = 16


def subtract_by_adding(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    if eqn.primitive is not lax.scatter_sub_p or not is_fusable_scatter(eqn):
        return None
    site = described_as_site(eqn)

    def added(*arrays: jax.Array) -> jax.Array:
        return primitives.bind(site.job, with_roles(site.inputs.roles, [*arrays[:2], -arrays[2]]))

    # Our repeatable sum gains even if the updates are stored.
    dead = [] if determinism.applies_to(site.job) else eqn.invars[2:]
    return graph.rewrite(eqn, added, eqn.invars, must_become_dead=dead)


def split_blocks(draft: Tables, eqn: JaxprEqn) -> Rewrite | None:
    """`concatenate([h[s], e]) @ w` becomes `h[s] @ w[:n] + e @ w[n:]`. Other operations too."""
    op, (made,) = eqn.primitive, eqn.outvars
    if draft.per_index(made) or not any(draft.maker(x, ops.concatenate) for x in eqn.invars):
        return None
    if not (op in (ops.dot_general, ops.reduce_sum) or is_elementwise(eqn)):
        return None

    def is_block(atom: Atom) -> bool:
        factors = () if op is ops.dot_general else lift.product_of(draft, Labelled.of(atom)).factors
        found = (
            (x, draft.per_index(x)) for x in (atom, *(factor.value.atom for factor in factors))
        )
        return any(
            each and tables.width(x, each.index) >= tables.LEAST_SAVED_WORK for x, each in found
        )

    joins = ((n, draft.maker(atom, ops.concatenate)) for n, atom in enumerate(eqn.invars))
    with_blocks = ((n, join) for n, join in joins if join and any(map(is_block, join.invars)))
    position, join = next(with_blocks, (0, None))
    if join is None or not tables.can_resize(eqn):
        return None
    axis, dtype, count = join.params["dimension"], type_of(made).dtype, len(eqn.invars)
    if not (links := links_through(eqn, position, [axis])):
        return None
    link, wide, each = links[0], sum_dtype(dtype), eqn
    if link.reducer and wide != dtype:  # the sum of a block must not be rounded
        if op is not ops.dot_general or not isinstance(eqn.params["precision"], tuple | None):
            return None
        each = eqn.replace(params=eqn.params | {"preferred_element_type": wide})
    shapes = [type_of(atom).shape for atom in eqn.invars]
    are_blocks = list(map(is_block, join.invars))
    sources = [draft.origin(Labelled.of(atom)) for atom in eqn.invars]

    def by_blocks(*arrays: jax.Array) -> jax.Array:
        pieces, results, start = enumerate(arrays[count:]), list[jax.Array](), 0
        # The other pieces stay joined to their neighbours.
        for _, group in itertools.groupby(pieces, lambda pair: are_blocks[pair[0]] and object()):
            block = lax.concatenate([array for _, array in group], axis)
            size = block.shape[axis]
            part = functools.partial(_part, slice(start, start + size))
            operands = list(map(part, arrays, sources, shapes, link.operands))
            operands[position], start = block, start + size
            resizes = {link: lambda _, size=size: size}
            results += bind_resized(each, primitives.varying_alike(operands), resizes)
        if link.results[0] is None:
            return _stored(functools.reduce(lax.add, results)).astype(dtype)
        return lax.concatenate(results, link.results[0])

    dead = {ops.dot_general: [], ops.reduce_sum: eqn.invars}.get(op, [made])
    return draft.rewrite(
        eqn, by_blocks, [*(x.atom for x in sources), *join.invars], must_become_dead=dead
    )


def _stored(array: jax.Array) -> jax.Array:
    """The same values, which XLA:CPU then stores in place of all the blocks that they are a sum of.

    No generated loop can do this work, which lies between matrix products. XLA never repeats a
    division, so this divides by ones that it cannot recognise. JAX 0.10 would drop a barrier.
    """
    if not jnp.issubdtype(array.dtype, jnp.floating) or not array.ndim:
        return array
    steps = (lax.broadcasted_iota(array.dtype, array.shape, d) for d in range(array.ndim))
    return array / jnp.minimum(sum(steps, 1), 1)


def _part(
    part: slice, array: jax.Array, source: Labelled, shape: Shape, axis: int | None
) -> jax.Array:
    """A slice of `array` broadcast to `shape`. It broadcasts last, so that the rules can see it."""
    array = arranged(array, source.labels, range(len(shape)))
    if axis is not None and axis in source.labels:
        array = lax.slice_in_dim(array, part.start, part.stop, axis=axis)
    sizes = [part.stop - part.start if d == axis else n for d, n in enumerate(shape)]
    return jnp.broadcast_to(array, sizes)


def _addends(draft: Tables, atom: Atom) -> list[Atom]:
    """The terms of the sum `atom`. A difference is kept as one term."""
    found, waiting = list[Atom](), [atom]
    while waiting:
        eqn = draft.maker(atom := waiting.pop(), ops.add, ops.add_any)
        shapes = {type_of(x).shape for x in eqn.invars} if eqn else set()
        has_room = len(found) + len(waiting) < MOST_ADDENDS
        if eqn and len(shapes) == 1 and has_room and not lift.is_difference(draft, eqn):
            waiting += eqn.invars[::-1]
        else:
            found.append(atom)
    return found


def split_scores(draft: Tables, eqn: JaxprEqn) -> Rewrite | None:
    """`(h[s] * a + h[r] * b).sum(-1)` becomes `(h[s] * a).sum(-1) + (h[r] * b).sum(-1)`."""
    if eqn.primitive is not ops.reduce_sum or draft.per_index(eqn.outvars[0]):
        return None
    cast, axes = draft.maker(eqn.invars[0], ops.convert_element_type), eqn.params["axes"]
    dtype = type_of(eqn.outvars[0]).dtype
    summed = (cast if cast and lift.keeps_precision(cast) else eqn).invars[0]
    terms = _addends(draft, summed)

    def is_product(atom: Atom) -> bool:
        """A product is rounded already, so adding such terms before the sum is no more exact."""
        maker = draft.maker(atom, ops.mul, ops.reshape, ops.transpose)
        if maker is not None and maker.primitive is not ops.mul:
            return is_product(maker.invars[0])
        return maker is not None and all(draft.constant(x) is None for x in maker.invars)

    if len(terms) < 2 or dtype != sum_dtype(dtype) or not all(map(is_product, terms)):
        return None
    if not any(found and set(found.axes).isdisjoint(axes) for found in map(draft.per_index, terms)):
        return None

    def apart(*arrays: jax.Array) -> jax.Array:
        return functools.reduce(lax.add, (lax.reduce_sum(x.astype(dtype), axes) for x in arrays))

    return draft.rewrite(eqn, apart, terms, must_become_dead=terms)


def regroup(draft: Tables, eqn: JaxprEqn) -> Rewrite | None:
    """Multiplies the rows of one index together, so that they need only one lookup."""
    form = lift.lift(draft, eqn)
    if form is None or form.reducer != SUM or len(factors := form.product.factors) < 3:
        return None
    for atom, labels in (f.value for f in factors if f.value.varies_along == form.labels):
        if found := draft.per_index(atom):
            rows, others = lift.split_by_index(
                draft, factors, found.index, [labels[a] for a in found.axes]
            )
            if len(rows) > 1 and others:
                return _regrouped(draft, form, [others, rows])
    return None


def _regrouped(draft: Tables, form: Form, groups: Sequence[Sequence[Factor]]) -> Rewrite | None:
    order = form.terms[0].labels if form.scatter else sorted(form.labels)
    wide, site = sum_dtype(form.dtype), form.scatter

    def regrouped(values: Values) -> jax.Array:
        terms = values.regrouped(groups, order, wide)
        terms = places.select(values.kept(form.product.masks, order), terms, np.zeros((), wide))
        if site is not None:
            return primitives.bind(site.job, values.inputs(site).replace(dense=terms))
        sums = lax.reduce_sum(terms, [d for d, a in enumerate(order) if a not in form.kept])
        return arranged(sums, tuple(a for a in order if a in form.kept), form.kept).astype(
            form.dtype
        )

    atoms = [*(x.atom for x in form.product.arrays), *(site.inputs.flat if site else ())]
    if (rewrite := lift.rewrite_with(draft, form.eqn, regrouped, atoms)) is None:
        return None
    *_, last = (new for new in rewrite.eqns if new.primitive is ops.reduce_sum or site_of(new))
    terms = last.invars[0] if (added := site_of(last)) is None else added.inputs["dense"]
    return rewrite._replace(must_become_dead=[terms])
