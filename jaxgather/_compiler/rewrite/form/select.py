"""Selects the job for a sum, so that no row is stored for each slot, or says why there is none.

Each job is a derivative of `sum(weights * table[indices] * dense)`, where the dense array is a
second lookup or has one row for each bag. The job's output is the one of the three that the
reduction computes:

    zeros.at[i].add(h[j] * w[:, None])        the table; or with `dense[:, None]` for `h[j]`
    (table[i] * w[..., None]).sum(1)          the dense array
    (table[i] * h[j]).sum(-1)                 the weights; or with `dense[:, None]` for `h[j]`
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._backends import places
from jaxgather._compat import ops
from jaxgather._compiler.graph import Rewrite, arranged
from jaxgather._compiler.rewrite.form import extremes, lift, matches
from jaxgather._compiler.rewrite.form.lift import Factor, Form, Values, as_factor, spanned_by
from jaxgather._compiler.rewrite.form.sides import NEW_BAG, Layout, Side
from jaxgather._compiler.rewrite.hoisting.tables import Tables
from jaxgather._core import primitives
from jaxgather._core.access import Output
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.job import LONG_SUM
from jaxgather._core.reducers import SUM
from jaxgather._tracing.sites import Atom, type_of

_NAMES = {
    ("table", True): "a lookup of the updates",
    ("table", False): "the spreading of a bag's row",
    ("weights", True): "dot products of two lookups",
    ("weights", False): "dot products",
    ("dense", False): "a sum",
    ("dense", True): "a sum by segment",
}


class _Selection(NamedTuple):
    output: Output
    layout: Layout
    weights: Sequence[Factor]
    dense: Sequence[Factor] = ()  # if each bag has one row


def select(draft: Tables, eqn: JaxprEqn) -> Rewrite | str | None:
    if (form := lift.lift(draft, eqn)) is None:
        return None
    if form.reducer != SUM:
        return extremes.select_extreme(draft, form)
    return matches.select_match(draft, form) or select_sum(draft, form)


def select_sum(draft: Tables, form: Form) -> Rewrite | str | None:
    if form.scatter is not None and form.scatter.job.notes.may_round_early:
        return None
    lookups, reasons = [], []
    for factor in form.product.factors:
        is_whole = factor.value.varies_along == form.labels and not (
            factor.divides or factor.rounded_to
        )
        side = Side.of_lookup(draft, factor.value, factor.masks) if is_whole else None
        if side is not None and (reason := _why_no_side(side, form)):
            reasons.append(reason)
        elif side is not None:
            lookups.append((side, factor))
    scatter = Side.of_scatter(form)
    tables = lookups if scatter is None else [(scatter, None)]
    pairs = [*itertools.product(tables, lookups), *itertools.product(tables, [(None, None)])]
    for (table, first), (dense, second) in pairs:
        if table is not dense:
            others = [f for f in form.product.factors if f is not first and f is not second]
            found = _selection(form, table, dense, others)
            if isinstance(found, _Selection):
                if reasons:  # if this job is undone, report why the better one was refused
                    draft.refusals[form.eqn.outvars[0]] = reasons[0]
                # A weighted scatter avoids storing its products, so it gains even if the rows live.
                rows = [] if scatter and others else [f.value.atom for f in (first, second) if f]
                return _rewrite(draft, form, found, rows)
            reasons.append(found)
    return reasons[0] if reasons else None


def _why_no_side(side: Side, form: Form) -> str | None:
    dtype, (outside, masked) = side.site.job.dtype, side.fills
    if not lift.is_plain_float(dtype) or sum_dtype(dtype) != sum_dtype(form.dtype):
        return f"it sums {dtype} as {form.dtype}"
    if masked != 0 or (outside != 0 and not math.isnan(outside)):
        return "the fill value is neither zero nor NaN"
    return None


def _selection(
    form: Form, table: Side, dense: Side | None, others: list[Factor]
) -> _Selection | str:
    masked = spanned_by(masks=[*form.product.masks, *table.masks, *(dense.masks if dense else ())])
    output: Output = "weights" if form.scatter is None else "table"
    kept, free = {a for a in form.kept if a is not None}, form.labels - masked
    if table.has_windows:
        return "it has windows in place of rows"
    if dense is not None:
        layout = Layout.of_segments(table, dense, dense.table_labels, kept | spanned_by(others))
        if layout is None:
            return "the two sides are not whole rows of one shape"
        if not masked.isdisjoint([*layout.heads, *layout.row]):
            return "a mask varies along the rows"
        # One weight per element pays only if the kernel can read the array as it is stored.
        is_lone = [type_of(f.value.atom).dtype for f in others] == [sum_dtype(form.dtype)]
        is_scatter = output == "table" and (not layout.heads or (is_lone and not _fills_nan(dense)))
        if is_scatter and (swapped := _as_sum_by_segment(layout)):
            return _Selection("dense", swapped, others)
        if layout.row or is_scatter:
            return _Selection(output, layout, others)
        return "a third factor varies along both the slots and the rows"
    if form.scatter is None and (row := table.row(free - spanned_by(others))):
        layout = Layout.of_bags(table, row, form.labels - kept)
        return (
            "it sums over no slots"
            if layout.bag == [NEW_BAG]
            else _Selection("dense", layout, others)
        )
    row = table.row(free - kept)
    along = [f for f in others if not spanned_by([f]).isdisjoint(row)]
    layout = Layout.of_bags(table, row, form.labels - spanned_by(along))
    if not along or (output == "table" and layout.bag == [NEW_BAG]):
        return "its other factors vary along the rows" if row else "it has no whole rows"
    return _Selection(output, layout, [f for f in others if not any(f is g for g in along)], along)


def _as_sum_by_segment(layout: Layout) -> Layout | None:
    """For a `segment_sum` of looked-up scalars, the layout in which the lookup is the table.

    A kernel wraps and clips the table's indices itself, but XLA must store a wrapped copy of the
    dense side's. For scalars that copy is a good part of the work.
    """
    scatter, lookup, access = layout.table, layout.dense, layout.table.access
    if lookup is None or layout.row or layout.heads or scatter.site.inputs.base is not None:
        return None
    has_promise = access.is_repeatable or access.sums_in_blocks or access.density > LONG_SUM
    if has_promise or access.mode != "fill" or access.wrap_negative_indices:
        return None
    is_alike = lookup.site.job.dtype == scatter.site.job.dtype and bool(lookup.access.indexed)
    return Layout.of_segments(lookup, scatter, scatter.table_labels, ()) if is_alike else None


def _fills_nan(side: Side) -> bool:
    return math.isnan(side.fills[0])


def _rewrite(
    draft: Tables, form: Form, selection: _Selection, rows: Sequence[Atom]
) -> Rewrite | None:
    output, layout, factors, dense_factors = selection
    table, dense, wide = layout.table, layout.dense, sum_dtype(form.dtype)
    bags = [*layout.outer, *layout.row]
    made = bags if output == "dense" else layout.batch
    remaining = [] if form.scatter else [d for d, a in enumerate(made) if a not in form.kept]
    dtype = wide if remaining or output == "weights" else form.dtype
    job = layout.job(output, dtype, _NAMES[output, dense is not None], dense is not None)
    if form.eqn.primitive is ops.dot_general and dense is None:
        job = job.with_notes(contraction=(form.eqn.params["precision"],))
    has_gates = output == "weights" or not lift.are_surely_finite(draft, factors)

    def fused(values: Values) -> jax.Array:
        inputs = layout.inputs(values, dense is not None)
        counts = None if form.scatter else values.kept(form.product.masks, layout.batch)
        if dense is not None and output != "dense":
            array = values[dense.site.inputs["table"]].reshape(job.access.shape_of("dense"))
            inputs = inputs.replace(dense=array)
        elif (product := values.product(dense_factors, bags, wide)) is not None:
            inputs = inputs.replace(dense=jnp.broadcast_to(product, layout.extents(bags)))
        if has_gates:
            gate = layout.gate(dense, values) if dense else counts if output == "dense" else None
            inputs = inputs.replace(table_gate=layout.gate(table, values), dense_gate=gate)

        weights = values.product(factors, layout.batch, wide)
        weights = None if weights is None else widened(weights, wide)
        for role, side in (("table_nans", table), ("dense_nans", dense)):
            if side and _fills_nan(side):
                inputs = inputs.replace(**{role: layout.unread(side, values)[-1][0]})
        if output == "weights":
            result = primitives.bind(job, inputs)
            result = result if weights is None else result * as_factor(weights)
            result = places.select(counts, result, np.zeros((), wide))
        else:
            weights, mask = layout.for_each_head(weights), places.both(inputs.mask, counts)
            result = primitives.bind(job, inputs.replace(weights=weights, mask=mask))
        if form.scatter:
            return result.reshape(form.scatter.job.shape)
        result = lax.reduce_sum(result, remaining) if remaining else result
        return arranged(result, tuple(a for a in made if a in form.kept), form.kept).astype(
            form.dtype
        )

    atoms = [*(x.atom for x in form.product.arrays), *layout.atoms]
    eqn = form.eqn.replace(source_info=table.site.source)
    return lift.rewrite_with(draft, eqn, fused, atoms, must_become_dead=rows, needs_kernel=True)
