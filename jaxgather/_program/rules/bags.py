"""Fuses a site with the products and sums around it, so that no row is stored for each slot.

These are the three derivatives of `sum(weights * table[indices] * dense)`, as JAX spells them:

    (table[i] * w[..., None]).sum(1)                    the sums of bags
    (table[i] * dense[:, None]).sum(-1)                 the dot products, which are w's gradient
    zeros.at[i].add(dense[:, None] * w[..., None])      the table's gradient
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._backends import places
from jaxgather._core import primitives
from jaxgather._core.access import Fill
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._program.graph import Graph, Labelled, Labels, Rewrite, arranged, rewrite_as
from jaxgather._program.rules.layouts import NEW_BAG, Layout, can_sum, has_moving_window, row_of
from jaxgather._program.rules.products import (
    Factor,
    Values,
    are_surely_finite,
    as_factor,
    product_of,
    spanned_by,
    summed_product,
)
from jaxgather._program.sites import Site, site_of, type_of


def _bags(site: Site, labels: Labels, row: list[int], bag_from: Collection[int]) -> Layout | None:
    """The bag is the longest batch axis among `bag_from`, or a new one."""
    access = site.job.access
    axes = {a: axis for a, axis in zip(labels, access.axes, strict=True) if a is not None}
    if has_moving_window(access):
        return None
    options = [a for a in axes if a in bag_from and axes[a].batch is not None]
    bag = max(reversed(options), key=lambda a: axes[a].extent, default=NEW_BAG)
    return Layout(site, labels, [a for a in axes if a not in (bag, *row)], [bag], row)


def _touching(factors: Sequence[Factor], row: list[int]) -> tuple[list[Factor], list[Factor]]:
    """The factors that vary along the row, and the others."""
    along = [not spanned_by([factor]).isdisjoint(row) for factor in factors]
    pairs = list(zip(factors, along, strict=True))
    return [f for f, varies in pairs if varies], [f for f, varies in pairs if not varies]


def _unread(job: Job, fill: Fill, inputs: Inputs[jax.Array]) -> tuple[jax.Array, jax.Array] | None:
    """The slots that `job` skips, and what the gather gave for them. Both have the batch's rank."""
    inside = places.slots_inside(job, inputs.indices)
    read = places.both(inside, inputs.mask)
    if read is None:
        return None
    outside, masked = fill.values(inputs["table"].dtype)
    values = jnp.zeros(read.shape, outside.dtype)
    values = places.select(inputs.mask, places.select(inside, values, outside), masked)
    return ~read, values


def fuse_sum(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """A sum or a contraction of gathered rows."""
    found = summed_product(graph, eqn)
    if found is None:
        return None
    (product, kept), dtype = found, type_of(eqn.outvars[0]).dtype
    wide, spanned = sum_dtype(dtype), product.varies_along
    gathered = [
        factor
        for factor in product.factors
        if can_sum(site_of(graph.maker(factor.value.atom)), "gather")
        and factor.value.varies_along == spanned
        and not (factor.divides or factor.rounded_to)
    ]
    if not gathered:
        return None
    rows = gathered[0]
    site, labels = site_of(graph.maker(rows.value.atom)), rows.value.labels
    assert site is not None
    if eqn.primitive.name == "dot_general":
        site = site._replace(job=site.job.with_notes(contraction=(eqn.params["precision"],)))
    others = [factor for factor in product.factors if factor is not rows]
    summed, masked = spanned - set(kept), spanned_by(masks=rows.masks + product.masks)
    fill = site.job.access.fill
    if sum_dtype(site.job.dtype) != wide or np.isinf(fill.values(site.job.dtype)).any():
        return None
    if rows.masks and site.inputs.mask is not None:
        return None

    row = row_of(site.job.access, labels, spanned - spanned_by(others) - masked)
    bags = _bags(site, labels, row, summed)
    is_dot = not row and bool(dot_row := row_of(site.job.access, labels, summed - masked))
    if is_dot:
        dense, others = _touching(others, dot_row)
        bags = _bags(site, labels, dot_row, spanned - spanned_by(dense))
    if bags is None or not bags.row or (bags.bag == [NEW_BAG] and not is_dot):
        return None
    if is_dot and rows.masks and site.job.access.mode == "fill":
        return None
    may_be_nan = not are_surely_finite(graph, others)
    if is_dot and may_be_nan:
        return None  # infinity times each term is not infinity times their sum
    needs_gates = may_be_nan and bool(product.masks)
    if needs_gates and any(
        value != 0 and not np.isnan(value) for value in fill.values(site.job.dtype)
    ):
        return None
    if rows.masks:
        fill = fill._replace(masked=b"")
    made = bags.batch if is_dot else bags.dense
    remaining = [d for d, label in enumerate(made) if label not in kept]

    def fused(*args: jax.Array) -> jax.Array:
        count = len(site.inputs.flat)
        inputs = bags.rebatched(with_roles(site.inputs.roles, args[:count]))
        # The gathered rows are among the product's arrays, but nothing reads them.
        values = Values(product, args[count:])
        inputs = inputs.replace(mask=places.both(inputs.mask, values.kept(rows.masks, bags.batch)))
        weights = values.product(others, bags.batch, wide)
        weights = None if weights is None else widened(weights, wide)
        counts = values.kept(product.masks, bags.batch)
        if is_dot:
            result = _dots(bags, fill, inputs, values.product(dense, bags.dense, wide), wide)
            result = result if weights is None else result * as_factor(weights)
            result = places.select(counts, result, np.zeros((), wide))
        else:
            exact = wide if remaining else dtype
            if needs_gates:
                inputs = inputs.replace(table_gate=bags.gate(inputs), dense_gate=counts)
            result = _sums(bags, fill, inputs.replace(weights=weights), counts, exact)
        if remaining:
            result = lax.reduce_sum(result, remaining)
        return arranged(result, tuple(a for a in made if a in kept), kept).astype(dtype)

    args = [*site.inputs.flat, *(array.atom for array in product.arrays)]
    return rewrite_as(eqn.replace(source_info=site.source), fused, args, spares=[rows.value.atom])


def _sums(
    bags: Layout, fill: Fill, inputs: Inputs[jax.Array], counts: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    job = bags.job("dense", dtype, "a sum" if inputs.weights is None else "a weighted sum")
    sums = primitives.bind(job, inputs.replace(mask=places.both(inputs.mask, counts)))
    unread = _unread(job, fill, inputs)
    if unread is None or (inputs.weights is None and not any(b"".join(fill))):
        return sums
    # The kernel skipped these slots. Add what they held, which by default is NaN.
    skipped, wide = unread[0], sum_dtype(dtype)
    terms = unread[1].astype(wide)
    if inputs.weights is not None:
        terms *= jnp.where(skipped, inputs.weights, 0)
    terms = terms if counts is None else jnp.where(counts, terms, 0)
    added = jnp.broadcast_to(terms, bags.extents(bags.batch)).sum(-1).astype(dtype)
    return sums + lax.expand_dims(added, range(added.ndim, sums.ndim))


def _dots(
    bags: Layout, fill: Fill, inputs: Inputs[jax.Array], dense: jax.Array | None, wide: np.dtype
) -> jax.Array:
    assert dense is not None
    job = bags.job("weights", wide, "dot products")
    dense = jnp.broadcast_to(dense, bags.extents(bags.dense))
    dots = primitives.bind(job, inputs.replace(dense=dense))
    if (unread := _unread(job, fill, inputs)) is None:
        return dots
    totals = lax.reduce_sum(widened(dense, wide), range(len(bags.outer), dense.ndim))
    return jnp.where(unread[0], unread[1].astype(wide) * totals[..., None], dots)


def fuse_scatter(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """A scatter whose updates are the same row, perhaps weighted, for each slot of a bag."""
    site = site_of(eqn)
    if site is None or not can_sum(site, "scatter_add"):
        return None
    updates, wide = Labelled.of(site.inputs["dense"]), sum_dtype(site.job.dtype)
    product = product_of(graph, updates)
    row = row_of(
        site.job.access, updates.labels, updates.varies_along - spanned_by(masks=product.masks)
    )
    dense, others = _touching(product.factors, row)
    bags = _bags(site, updates.labels, row, updates.varies_along - spanned_by(dense))
    if bags is None or bags.bag == [NEW_BAG] or not dense:
        return None
    given = site.inputs.replace(dense=None)

    def fused(*args: jax.Array) -> jax.Array:
        inputs = bags.rebatched(with_roles(given.roles, args[: len(given.flat)]))
        values = Values(product, args[len(given.flat) :])
        rows, weights = (
            values.product(dense, bags.dense, wide),
            values.product(others, bags.batch, wide),
        )
        assert rows is not None
        counts = values.kept(product.masks, bags.batch)
        inputs = inputs.replace(
            dense=jnp.broadcast_to(rows, bags.extents(bags.dense)),
            mask=places.both(inputs.mask, counts),
            weights=None if weights is None else widened(weights, wide),
            table_gate=None if are_surely_finite(graph, others) else bags.gate(inputs, counts),
        )
        return primitives.bind(
            bags.job("table", site.job.dtype, "the spreading of a bag's row"), inputs
        )

    return rewrite_as(eqn, fused, [*given.flat, *(array.atom for array in product.arrays)])
