"""Selects the job for a maximum or a minimum of looked-up rows, keeping JAX's semantics."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxgather._backends import places, segments
from jaxgather._compat import ops
from jaxgather._compiler.graph import Labelled, Labels, Rewrite, arranged
from jaxgather._compiler.rewrite.form import lift
from jaxgather._compiler.rewrite.form.lift import Factor, Form, Mask, Values, spanned_by
from jaxgather._compiler.rewrite.form.sides import INDEXED, Layout, Side
from jaxgather._compiler.rewrite.hoisting.tables import Tables
from jaxgather._core import primitives
from jaxgather._core.access import Fill
from jaxgather._core.derivatives import with_derivative
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job
from jaxgather._core.notes import Checked
from jaxgather._core.reducers import SUM, Extreme
from jaxgather._tracing.sites import Atom, type_of


def split_mask(draft: Tables, value: Labelled) -> tuple[Labelled, tuple[Mask, ...], float]:
    """Splits `where(mask, rows, constant)` into rows, masks and constant, if the mask is smaller.

    Any other value is returned with no masks.
    """
    origin = draft.origin(value)
    if (select := draft.maker(origin.atom, ops.select_n)) and len(select.invars) == 3:
        mask, *cases = draft.operands(select, origin.labels)
        for n, constant in enumerate(draft.constant(case.atom) for case in cases):
            is_smaller = mask.varies_along < value.varies_along
            if is_smaller and type_of(mask.atom).dtype == np.bool_ and constant is not None:
                return cases[1 - n], (Mask(mask, keeps=n == 0),), float(constant)
    return origin, (), 0


def result_labels(form: Form, source: Side) -> Labels | None:
    """The labels of the dense array that a job makes. With no scatter, each bag is one segment."""
    if form.scatter is not None:
        return Side(form.scatter, form.terms[0].labels).table_labels
    row = source.row([a for a in form.kept if a is not None])
    return (*(a for a in source.labels if a in form.kept and a not in (None, *row)), INDEXED, *row)


def layout_of(form: Form, source: Side, weights: Sequence[Factor] = ()) -> Layout | None:
    scatter = form.scatter and Side(form.scatter, form.terms[0].labels)
    layout = Layout.of_segments(source, scatter, result_labels(form, source), spanned_by(weights))
    if layout is None or not layout.row or source.has_windows:
        return None
    return layout if spanned_by(masks=source.masks) <= {*layout.outer, *layout.bag} else None


def as_result(form: Form, layout: Layout, dense: jax.Array) -> jax.Array:
    if form.scatter is not None:
        return dense.reshape(form.scatter.job.shape)
    return arranged(dense, (*layout.outer, None, *layout.heads, *layout.row), form.kept)


def slot_count(job: Job, inputs: Inputs[jax.Array], slots: jax.Array | None) -> jax.Array:
    """For each segment, how many of its slots are true in `slots`. None counts them all."""
    counting, arrays = segments.counting(job.access, inputs, slots)
    counts = primitives.bind(counting.with_notes(is_fused=True, checked=Checked(0)), arrays)
    return jnp.broadcast_to(lax.expand_dims(counts, range(counts.ndim, len(job.shape))), job.shape)


def _lookup_and_weights(draft: Tables, rows: Labelled, dtype: np.dtype) -> list[Factor]:
    """Splits `rows` into a lookup and at most one weight, or else returns it as one factor.

    The derivative compares each product with the result, so we must round it exactly as XLA does.
    """
    factors, masks = lift.product_of(draft, rows)
    is_plain = not masks and all(f == Factor(f.value) for f in factors)
    types = {type_of(f.value.atom).dtype for f in factors}
    has_table = draft.gain(rows.atom) >= 0  # a table's derivative fuses; that of weights does not
    if has_table or not is_plain or len(factors) > 2 or types != {sum_dtype(dtype)}:
        return [Factor(rows)]
    return sorted(factors, key=lambda factor: -len(factor.value.varies_along))


def select_extreme(draft: Tables, form: Form) -> Rewrite | str | None:
    rows, masks, masked = split_mask(draft, form.terms[0])
    lookup, *weights = _lookup_and_weights(draft, rows, form.dtype)
    source = Side.of_lookup(draft, lookup.value, masks)
    if source is None or lookup.value.varies_along != form.labels:
        return None
    layout = layout_of(form, source._replace(masked=masked), weights)
    is_filled = source.may_be_outside and not math.isnan(source.fills[0])
    if layout is None or (weights and (is_filled or source.site.inputs.mask is not None)):
        return "the terms are not whole rows, with at most one weight for each head"
    atoms = [*layout.atoms, *(f.value.atom for f in weights)]
    fused = _Extremum(form, layout, weights, atoms)
    dead = [form.terms[0].atom, rows.atom, lookup.value.atom]
    return draft.rewrite(
        form.eqn, lambda *arrays: fused.run(arrays), atoms, must_become_dead=dead, needs_kernel=True
    )


class _Extremum(NamedTuple):
    form: Form
    layout: Layout
    weights: Sequence[Factor]
    atoms: Sequence[Atom]

    @property
    def reducer(self) -> Extreme:
        return cast(Extreme, self.form.reducer)

    @property
    def job(self) -> Job:
        name = f"a {self.reducer}imum"
        return self.layout.job("dense", self.form.dtype, name, is_ragged=True, reducer=self.reducer)

    def run(self, arrays: Sequence[jax.Array]) -> jax.Array:
        (form, layout, *_), job, reducer = self, self.job, self.reducer
        values = Values(self.atoms, list(map(lax.stop_gradient, arrays)))
        weights = layout.for_each_head(values.product(self.weights, layout.batch, form.dtype))
        inputs = layout.inputs(values, is_ragged=True).replace(weights=weights)
        best, identity = primitives.bind(job, inputs), reducer.identity(form.dtype)
        # The job gives zero where it read no slot. JAX also reduces the slots that it skipped.
        unread = layout.unread(layout.table, values)
        if unread or form.scatter:
            read = functools.reduce(places.both, (~slots for slots, _ in unread), None)
            best = jnp.where(slot_count(job, inputs, read) > 0, best, identity)
        for slots, held in (pair for pair in unread if pair[1] != identity):
            with_held = reducer.combine(best, jnp.asarray(held, form.dtype))
            best = jnp.where(slot_count(job, inputs, slots) > 0, with_held, best)
        best = as_result(form, layout, best)
        if form.scatter is not None:
            best = reducer.combine(best, values[form.scatter.inputs["base"]])
        return self._with_derivative(best, *arrays)

    def _with_derivative(self, *arrays: jax.Array) -> jax.Array:
        ruled = with_derivative(self._derivative, symbolic_zeros=True)
        return ruled(lambda result, *_: result)(*arrays)

    def _derivative(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        """JAX's derivative, in plain operations. Planning it later turns its sums into matches."""
        result, (form, layout, _, atoms) = self._with_derivative(*primals), self
        # This copy has no derivative, which a second one would multiply by zero and turn into NaN.
        best = primals[0]
        moved = {n: x for n, x in enumerate(tangents[1:]) if type(x) is not SymbolicZero}

        def stored(changed: dict[int, jax.Array]) -> tuple[jax.Array, jax.Array | None]:
            values = Values(atoms, [changed.get(n, x) for n, x in enumerate(primals[1:])])
            return self._terms(values), form.scatter and values[form.scatter.inputs["base"]]

        given = {n: primals[n + 1] for n in moved}
        terms, base = zip(*jax.jvp(stored, [given], [moved]), strict=True)
        if form.scatter is None:
            axes = form.eqn.params["axes"]
            maps = (lambda x: x.sum(axes), lambda x: lax.expand_dims(x, axes))
            return result, self.reducer.tangent(terms, None, best, *maps)
        values = Values(atoms, primals[1:])
        at = Inputs(indices=values.inputs(form.scatter).indices)
        access = dataclasses.replace(form.scatter.job.access, reducer=SUM, fill=Fill())
        counts = as_result(form, layout, slot_count(self.job, layout.inputs(values, True), None))
        maps = (
            lambda x: primitives.bind(Job("table", x.dtype, access), at.replace(dense=x)),
            lambda x: primitives.bind(Job("dense", x.dtype, access), at.replace(table=x)),
        )
        return result, self.reducer.tangent(terms, (base[0], base[1], counts > 0), best, *maps)

    def _terms(self, values: Values) -> jax.Array:
        source, order = self.layout.table, self.form.terms[0].labels
        rows = primitives.bind(source.site.job, values.inputs(source.site))
        rows = arranged(rows, source.labels, order)
        rows = rows * values.of(self.weights[0].value, order) if self.weights else rows
        masked = np.asarray(source.masked, rows.dtype)
        return places.select(values.kept(source.masks, order), rows, masked)
