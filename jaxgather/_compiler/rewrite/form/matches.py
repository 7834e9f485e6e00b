"""Selects the jobs for the derivative of a maximum or a minimum.

JAX compares each row with the result, counts those that equal it, and shares the gradient among
them. Each of these sums becomes a job with a *match*: it includes a term only where two arrays, its
*keys*, are equal. The keys are the table and the result of the maximum or minimum.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._compat import ops
from jaxgather._compiler.graph import Labelled, Labels, Rewrite
from jaxgather._compiler.rewrite.form import lift
from jaxgather._compiler.rewrite.form.extremes import (
    as_result,
    layout_of,
    result_labels,
    slot_count,
    split_mask,
)
from jaxgather._compiler.rewrite.form.lift import Factor, Form, Mask, Product, Values
from jaxgather._compiler.rewrite.form.sides import INDEXED, Layout, Side
from jaxgather._compiler.rewrite.hoisting.distinct import index_of
from jaxgather._compiler.rewrite.hoisting.tables import Tables
from jaxgather._core import primitives
from jaxgather._core.access import Match
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.job import Job
from jaxgather._tracing.sites import Atom, site_of, type_of


def _comparison(draft: Tables, value: Labelled) -> list[Labelled] | None:
    """The two operands, if `value` is the result of `==`."""
    equal = draft.maker(value.atom, ops.eq)
    return None if equal is None else draft.operands(equal, value.labels)


def _without_match(draft: Tables, form: Form) -> tuple[list[Labelled], Match, Product] | None:
    """Finds an `==` in the product. Returns its keys, how it applies, and what remains."""
    factors, masks = form.product

    def keys_of(mask: Mask) -> list[Labelled] | None:
        is_whole = mask.keeps and mask.value.varies_along == form.labels
        keys = _comparison(draft, mask.value) if is_whole else None
        return (
            keys
            if keys and sum_dtype(type_of(keys[0].atom).dtype) == sum_dtype(form.dtype)
            else None
        )

    for mask in masks:
        if keys := keys_of(mask):
            return keys, "select", Product(factors, tuple(m for m in masks if m is not mask))
    for factor in factors:
        rest, (atom, labels) = (
            Product(tuple(f for f in factors if f is not factor), masks),
            factor.value,
        )
        is_one = len(factor.masks) == 1 and draft.constant(atom) == 1
        if is_one and (keys := keys_of(factor.masks[0])):
            return keys, "multiply", rest
        # XLA turns a product with booleans into a selection.
        cast = (
            draft.maker(atom, ops.convert_element_type) if factor == Factor(factor.value) else None
        )
        if cast and (keys := keys_of(Mask(draft.operands(cast, labels)[0], keeps=True))):
            return keys, "select", rest
    return None


def _keys(
    draft: Tables, key: Labelled, side: Side | None, labels: Labels, masks: Sequence[Mask]
) -> Labelled | None:
    """An array shaped like the side's table, whose lookup gives `key` at each slot that counts."""
    key, own_masks, _ = split_mask(draft, key)
    if any(mask not in masks for mask in own_masks):
        return None
    if side is None or not side.access.indexed:
        return key if key.varies_along <= set(labels) else None
    if (found := index_of(draft, side.site)) is None:
        return None
    index, slots = found[0], [side.labels[axis] for axis in found[1]]
    drops = side.access.bounds(side.site.job.output) == "drop"
    site, per_index, own = site_of(draft.maker(key.atom)), draft.per_index(key.atom), None
    if site and lift.is_plain(site, "gather") and site.inputs.mask is None:
        own = index_of(draft, site) if drops or site.job.access.mode != "fill" else None
    if not (site and own and own[0] == index):
        if per_index is None:
            return None
        # A table of bins lines up with the side if the side is indexed by the same bins, or if it
        # drops indices that are out of range and so needs only the real rows.
        if not (
            draft.has_bins(per_index.index, index.array) or (drops and per_index.index == index)
        ):
            return None
        site, own = draft.lookup(key.atom), (per_index.index, per_index.axes)
    table, own_slots = Side(site, key.labels).table_labels, [key.labels[axis] for axis in own[1]]
    if table is None or own_slots != slots or {*table, None} != {*labels, None}:
        return None
    return Labelled(site.inputs["table"], table)


def select_match(draft: Tables, form: Form) -> Rewrite | str | None:
    if len(form.terms) > 1 or (found := _without_match(draft, form)) is None:
        return None
    keys, match, rest = found
    scalars = [
        f for f in rest.factors if not lift.spanned_by([f]) and lift.are_surely_finite(draft, [f])
    ]
    factors = [f for f in rest.factors if not any(f is scalar for scalar in scalars)]
    if len(factors) > 1 or any(f.divides or f.rounded_to for f in factors):
        return "rows are compared, and have more than one other factor"
    masks = (*rest.masks, *(mask for f in factors for mask in f.masks))
    rows = [split_mask(draft, key)[0] for key in keys] + [f.value for f in factors]
    dead = [x.atom for x in rows if x.varies_along == form.labels]
    for own, other in (keys, keys[::-1]):
        source = _source(draft, form, factors, masks, own)
        layout = source and layout_of(form, source)
        if not (source and layout and (labels := source.table_labels)):
            continue
        table_keys = _keys(draft, own, source, labels, masks) if factors else None
        dense_keys = _keys(draft, other, layout.dense, result_labels(form, source) or (), masks)
        if dense_keys and (table_keys or not factors):
            job = layout.job(
                "dense",
                sum_dtype(form.dtype),
                "a comparison of rows",
                True,
                match=match if factors else "count",
            )
            atoms = [*(x.atom for x in (table_keys, dense_keys) if x), *layout.atoms]
            atoms += [x.atom for x in Product(tuple(scalars)).arrays]
            run = functools.partial(_run, form, layout, job, table_keys, dense_keys, scalars)
            return lift.rewrite_with(
                draft, form.eqn, run, atoms, must_become_dead=dead, needs_kernel=True
            )
    return "rows are compared that are not looked up by the sum's own two indices"


def _source(
    draft: Tables, form: Form, factors: Sequence[Factor], masks: tuple[Mask, ...], key: Labelled
) -> Side | None:
    """The side for the job's table: the only factor, or for a count the keys themselves."""
    if not factors:
        rows, own_masks, masked = split_mask(draft, key)
        is_lookup = rows.varies_along == form.labels and not masks
        side = Side.of_lookup(draft, rows, own_masks) if is_lookup else None
        return side and side._replace(masked=masked)
    if (value := factors[0].value).varies_along != form.labels:
        return form.scatter and Side.of_array(form, value, masks)
    side = Side.of_lookup(draft, value, masks)
    return None if side is None or any(side.fills) else side


def _run(
    form: Form,
    layout: Layout,
    job: Job,
    table_keys: Labelled | None,
    dense_keys: Labelled,
    scalars: Sequence[Factor],
    values: Values,
) -> jax.Array:
    def like(keys: Labelled, labels: Labels | None, shape: Sequence[int]) -> jax.Array:
        array = values.of(keys, labels or ())[tuple(map(slice, shape))]  # drop the 2 extra bins
        return widened(lax.stop_gradient(jnp.broadcast_to(array, shape)), job.dtype)

    wanted = like(dense_keys, (*layout.outer, INDEXED, *layout.row), job.shape)
    inputs = layout.inputs(values, is_ragged=True).replace(dense_keys=wanted)
    table = widened(inputs["table"], job.dtype)
    if table_keys is not None:
        keys = like(table_keys, layout.table.table_labels, table.shape)
        sums = primitives.bind(job, inputs.replace(table=table, table_keys=keys))
    else:
        sums = primitives.bind(job, inputs.replace(table=lax.stop_gradient(table)))
        for slots, held in layout.unread(layout.table, values):
            if not math.isnan(held):  # a fill may equal the result too
                sums += jnp.where(wanted == held, slot_count(job, inputs, slots), 0)
    scale = values.product(scalars, (), job.dtype)
    sums = as_result(form, layout, sums if scale is None else sums * scale)
    if form.scatter is not None and form.scatter.inputs.base is not None:
        sums += widened(values[form.scatter.inputs.base], job.dtype)
    return sums.astype(form.dtype)


def share_as_factor(draft: Tables, eqn: JaxprEqn) -> Rewrite | None:
    """Turns `where(wins, 1 / winners, 0)`, in the derivative of `.at[].max`, into a product.

    The share `1 / winners` is finite wherever a slot wins, so the product has the same value.
    """
    if eqn.primitive is not ops.select_n or len(eqn.invars) != 3:
        return None
    wins, otherwise, share = eqn.invars

    def read_from(atom: Atom) -> JaxprEqn | None:
        site = site_of(draft.maker(atom))
        return draft.original(site.inputs["table"]) if site and site.job.only_copies else None

    def is_share(atom: Atom) -> bool:
        if choice := draft.maker(atom, ops.select_n):
            return all(map(is_share, choice.invars[1:]))
        if not (division := draft.maker(atom, ops.div)) or draft.constant(division.invars[0]) != 1:
            return False
        with_base = draft.maker(count := division.invars[1], ops.add)
        if with_base and draft.constant(with_base.invars[1]) == 1:
            count = with_base.invars[0]
        counting, lookup = site_of(read_from(count)), site_of(draft.original(count))
        if not (counting and lookup and counting.inputs.dense) or counting.inputs.base:
            return False
        ones = draft.maker(counting.inputs.dense, ops.select_n)
        if (
            ones is None
            or ones.invars[0] is not wins
            or counting.inputs.indices != lookup.inputs.indices
        ):
            return False
        # JAX 0.10 does not count a slot that was clipped into its segment.
        counts_all = counting.job.access.mode == "clip" or not is_clipped
        return counts_all and [draft.constant(x) for x in ones.invars[1:]] == [0, 1]

    keys = _comparison(draft, Labelled.of(wins)) if draft.is_zeros(otherwise) else None
    tables = filter(None, (read_from(key.atom) for key in keys or ()))
    is_clipped = any(table.params.get("mode") == lax.GatherScatterMode.CLIP for table in tables)
    if not (keys and draft.per_index(share) and is_share(share)):
        return None

    def multiplied(wins: jax.Array, share: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(share)
        finite = lax.select(jnp.isfinite(share), share, zeros)
        return finite * lax.select(wins, jnp.ones_like(share), zeros)

    return draft.rewrite(eqn, multiplied, [wins, share], must_become_dead=eqn.outvars)
