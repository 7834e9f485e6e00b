"""Fuses a lookup of whole rows with a second site, so that neither stores a row for each slot.

    zeros.at[receivers].add(h[senders] * w[:, None])      message passing, and its gradient
    (a[i] * b[j]).sum(-1)                                 edge scores, and the weights' gradient

The lookup's table becomes the dense array of a ragged job, and its indices the segment ids.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._backends import places, segments
from jaxgather._core import primitives
from jaxgather._core.access import Output, Segments
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._core.notes import Checked
from jaxgather._program.graph import Graph, Labelled, Rewrite, arranged, rewrite_as
from jaxgather._program.rules.layouts import Layout, can_sum, has_moving_window, row_of
from jaxgather._program.rules.products import (
    Factor,
    Product,
    Values,
    are_surely_finite,
    as_factor,
    product_of,
    spanned_by,
    summed_product,
)
from jaxgather._program.sites import Site, site_of, type_of


class _Lookup(NamedTuple):
    """A factor that is a gather, and gives zero or NaN for a slot that it does not read."""

    factor: Factor
    site: Site

    @property
    def fills(self) -> bool:
        return self.site.job.access.mode == "fill" and bool(self.site.job.access.indexed)

    @property
    def fills_nan(self) -> bool:
        job = self.site.job
        return self.fills and bool(np.isnan(job.access.fill.values(job.dtype)[0]))

    def outer_and_row(self) -> tuple[list[int], list[int]] | None:
        """The labels of its table's axes before and after the indexed one, if all are whole."""
        access = self.site.job.access
        if len(access.indexed) != 1 or has_moving_window(access) or places.needs_int64(access):
            return None
        walks = {
            axis.table: (label, axis)
            for label, axis in zip(self.factor.value.labels, access.axes, strict=True)
        }
        outer: list[int] = []
        row: list[int] = []
        for a, size in enumerate(access.table_shape):
            if a in access.indexed or size == 1:
                continue
            label, axis = walks.get(a, (None, None))
            is_outer = a < access.indexed[0]
            if label is None or axis is None or axis.extent != size:
                return None
            if not is_outer and axis.batch is not None:
                return None
            (outer if is_outer else row).append(label)
        return outer, row

    @property
    def mode(self) -> str:
        """Of its side of the job. A clipped row times `nan_factor` stands for a fill of NaN."""
        return "promise_in_bounds" if self.fills_nan else self.site.job.access.mode

    def _inside(self, layout: Layout, inputs: Inputs[jax.Array]) -> jax.Array | None:
        inside = places.places_of(self.site.job, inputs.indices).inside
        if inside is None:
            return None
        labels = zip(self.factor.value.labels, inside.shape, strict=True)
        return arranged(inside, tuple(a if n != 1 else None for a, n in labels), layout.batch)

    def gate(self, layout: Layout, inputs: Inputs[jax.Array], values: Values) -> jax.Array | None:
        """For each slot, whether the factor is anything but a fill of zeros."""
        own = layout._replace(site=self.site, labels=self.factor.value.labels).rebatched(inputs)
        inside = None if self.fills_nan else self._inside(layout, inputs)
        return places.both(
            places.both(inside, own.mask), values.kept(self.factor.masks, layout.batch)
        )

    def nan_factor(self, layout: Layout, inputs: Inputs[jax.Array], values: Values) -> jax.Array:
        """For each slot, 1 or NaN."""
        inside, is_read = self._inside(layout, inputs), values.kept(self.factor.masks, layout.batch)
        assert inside is not None
        is_number = inside if is_read is None else inside | ~is_read
        return jnp.where(is_number, 1, np.nan).astype(sum_dtype(self.site.job.dtype))


def _lookups(graph: Graph, product: Product, labels: set[int], wide: np.dtype) -> list[_Lookup]:
    found = []
    for factor in product.factors:
        site = site_of(graph.maker(factor.value.atom))
        if site is None or not can_sum(site, "gather") or sum_dtype(site.job.dtype) != wide:
            continue
        access, lookup = site.job.access, _Lookup(factor, site)
        outside, masked = access.fill.values(site.job.dtype)
        is_plain = factor.value.varies_along == labels and not (factor.divides or factor.rounded_to)
        has_plain_fills = (access.mode != "fill" or outside == 0 or lookup.fills_nan) and (
            site.inputs.mask is None or (masked == 0 and not lookup.fills_nan)
        )
        if is_plain and has_plain_fills:
            found.append(lookup)
    return found


def _layout(site: Site, labels: Labelled, dense: _Lookup, heads: Collection[int]) -> Layout | None:
    """Of `site`, if it has the same row as `dense`, and any `heads` in that row come first."""
    if (found := dense.outer_and_row()) is None or has_moving_window(site.job.access):
        return None
    outer, row = found
    count = len(set(row) & set(heads))
    if row_of(site.job.access, labels.labels, row) != row or not set(row[:count]) <= set(heads):
        return None
    bag = [a for a in labels.labels if a is not None and a not in (*outer, *row)]
    return Layout(site, labels.labels, outer, bag, row[count:], row[:count]) if bag else None


def _job(layout: Layout, dense: _Lookup, output: Output, dtype: np.dtype, fused: str) -> Job:
    job, lookup = layout.job(output, dtype, fused), dense.site.job.access
    ragged = Segments(
        lookup.table_shape[lookup.indexed[0]],
        len(layout.outer),
        len(layout.heads),
        mode=dense.mode,
        are_sorted=lookup.indices_are_sorted,
    )
    if dense.site.inputs.mask is not None:
        job = job.with_notes(checked=layout.site.job.notes.checked)
    is_sorted = layout.site.job.access.indices_are_sorted
    return job.with_access(
        dataclasses.replace(job.access, segments=ragged, indices_are_sorted=is_sorted)
    )


def _with_dense(
    job: Job, layout: Layout, dense: _Lookup, own: Inputs[jax.Array], looked_up: Inputs[jax.Array]
) -> Inputs[jax.Array]:
    """The job's inputs, from those of the two sites."""
    inputs = layout.rebatched(own)
    other = layout._replace(site=dense.site, labels=dense.factor.value.labels).rebatched(looked_up)
    return inputs.replace(
        dense=other["table"].reshape(job.access.shape_of("dense")),
        segment_ids=segments.ids_from_indices(dense.site.job.access, other.indices[0][..., 0]),
        mask=places.both(inputs.mask, other.mask),
    )


def _split(args: Sequence[jax.Array], *groups: Inputs[object]) -> list[Inputs[jax.Array]]:
    given = iter(args)
    return [with_roles(g.roles, itertools.islice(given, len(g.roles))) for g in groups]


def fuse_messages(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """A scatter of gathered rows, perhaps weighted or masked."""
    site = site_of(eqn)
    if site is None or not can_sum(site, "scatter_add") or site.job.notes.may_round_early:
        return None
    updates, wide = Labelled.of(site.inputs["dense"]), sum_dtype(site.job.dtype)
    product = product_of(graph, updates)
    for dense in _lookups(graph, product, updates.varies_along, wide):
        others = [factor for factor in product.factors if factor is not dense.factor]
        masks = product.masks + dense.factor.masks
        layout = _layout(site, updates, dense, spanned_by(others))
        if layout is None or not spanned_by(masks=masks).isdisjoint([*layout.heads, *layout.row]):
            continue
        # A weight for each element is worth reading only where it lies.
        is_lone = len(others) == 1 and type_of(others[0].value.atom).dtype == wide
        if layout.row or not layout.heads or (is_lone and not dense.fills_nan):
            break
    else:
        return None
    given = site.inputs.replace(dense=None)
    job = _job(layout, dense, "table", site.job.dtype, "a lookup of the updates")
    if not others:  # any weights then stand for a fill
        job = job.with_notes(checked=job.notes.checked & ~Checked.PRODUCTS)

    def fused(*args: jax.Array) -> jax.Array:
        own, looked_up = _split(args, given, dense.site.inputs)
        values = Values(product, args[-len(product.arrays) :])
        inputs = _with_dense(job, layout, dense, own, looked_up)
        if not are_surely_finite(graph, others):
            inputs = inputs.replace(
                table_gate=layout.gate(
                    layout.rebatched(own), values.kept(product.masks, layout.batch)
                ),
                dense_gate=dense.gate(layout, looked_up, values),
            )
        weights = values.product(others, layout.batch, wide)
        weights = None if weights is None else widened(weights, wide)
        if dense.fills_nan:
            ones = dense.nan_factor(layout, looked_up, values)
            weights = ones if weights is None else as_factor(weights) * ones
        if weights is not None:
            heads = layout.extents(layout.heads)
            weights = jnp.broadcast_to(
                weights, (*weights.shape[: weights.ndim - len(heads)], *heads)
            )
        mask = places.both(inputs.mask, values.kept(masks, layout.batch))
        return primitives.bind(job, inputs.replace(weights=weights, mask=mask))

    args = [*given.flat, *dense.site.inputs.flat, *(array.atom for array in product.arrays)]
    # With weights, their products are spared even if something else needs the rows.
    return rewrite_as(eqn, fused, args, spares=[] if others else [dense.factor.value.atom])


def fuse_dots(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """A sum or a contraction over the rows of two lookups."""
    if (found := summed_product(graph, eqn)) is None:
        return None
    (product, kept), dtype = found, type_of(eqn.outvars[0]).dtype
    wide = sum_dtype(dtype)
    for table, dense in itertools.permutations(
        _lookups(graph, product, product.varies_along, wide), 2
    ):
        others = [f for f in product.factors if f is not table.factor and f is not dense.factor]
        masks = product.masks + table.factor.masks + dense.factor.masks
        if not are_surely_finite(graph, others):
            continue  # infinity times each term is not infinity times their sum
        heads = {a for a in kept if a is not None} | spanned_by(others)
        layout = _layout(table.site, table.factor.value, dense, heads)
        if (
            layout
            and layout.row
            and spanned_by(masks=masks).isdisjoint([*layout.heads, *layout.row])
        ):
            break
    else:
        return None
    job = _job(layout, dense, "weights", wide, "dot products of two lookups")
    job = job.with_access(dataclasses.replace(job.access, mode=table.mode))

    def fused(*args: jax.Array) -> jax.Array:
        own, looked_up = _split(args, table.site.inputs, dense.site.inputs)
        values = Values(product, args[-len(product.arrays) :])
        inputs = _with_dense(job, layout, dense, own, looked_up)
        is_read = values.kept(table.factor.masks + dense.factor.masks, layout.batch)
        inputs = inputs.replace(
            mask=places.both(inputs.mask, is_read),
            table_gate=table.gate(layout, own, values),
            dense_gate=dense.gate(layout, looked_up, values),
        )
        dots = primitives.bind(job, inputs)
        weights = values.product(others, layout.batch, wide)
        dots = dots if weights is None else dots * as_factor(widened(weights, wide))
        for lookup, given in ((table, own), (dense, looked_up)):
            if lookup.fills_nan:
                dots *= lookup.nan_factor(layout, given, values)
        dots = places.select(values.kept(product.masks, layout.batch), dots, np.zeros((), wide))
        dots = lax.reduce_sum(dots, [d for d, a in enumerate(layout.batch) if a not in kept])
        return arranged(dots, tuple(a for a in layout.batch if a in kept), kept).astype(dtype)

    args = [*table.site.inputs.flat, *dense.site.inputs.flat, *(a.atom for a in product.arrays)]
    rows = [table.factor.value.atom, dense.factor.value.atom]
    return rewrite_as(eqn.replace(source_info=table.site.source), fused, args, spares=rows)
