"""The two sides of a job, the table and the dense array, and how a form's axes map onto them.

A side is either a lookup among the form's factors, or the form's scatter. Axes are identified by
their labels.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgather._backends import places, segments
from jaxgather._compiler.graph import Labelled, Labels, arranged
from jaxgather._compiler.rewrite.form.lift import Form, Mask, Values, is_plain
from jaxgather._compiler.rewrite.hoisting.tables import Tables, width
from jaxgather._core.access import Access, Axis, Fill, Output, Segments, geometry_of
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job
from jaxgather._core.notes import Checked
from jaxgather._tracing.sites import Atom, Site, site_of, type_of

NEW_BAG = -1  # the label of a bag of one, for dot products that share no dense row
INDEXED = -2  # the label of a table's indexed axis, or of an index vector


class Side(NamedTuple):
    site: Site
    labels: Labels  # of the site's gathered array
    masks: tuple[Mask, ...] = ()  # a slot that these exclude holds the value `masked`
    masked: float = 0

    @classmethod
    def of_lookup(cls, draft: Tables, value: Labelled, masks: tuple[Mask, ...]) -> "Side | None":
        """The side that reads `value`, or None if it is not a lookup.

        A value that depends only on the index is hoisted into a table of its own, if it is not a
        gather or if its row comes before the index, as in `x[:, i]`.
        """
        site, found = site_of(draft.maker(value.atom)), draft.per_index(value.atom)
        side = cls(site, value.labels, masks) if site and is_plain(site, "gather") else None
        if found is None or (
            side and (side.row(value.varies_along) or width(value.atom, found.index) == 1)
        ):
            return side
        return (
            cls(draft.lookup(value.atom), value.labels, masks)
            if draft.gain(value.atom) >= 0
            else None
        )

    @classmethod
    def of_scatter(cls, form: Form) -> "Side | None":
        return form.scatter and cls(form.scatter, form.terms[0].labels, form.product.masks)

    @classmethod
    def of_array(cls, form: Form, value: Labelled, masks: tuple[Mask, ...]) -> "Side":
        """A lookup with no index, which repeats the array along the axes that it lacks."""
        terms, aval = form.terms[0], type_of(value.atom)
        shape, own = type_of(terms.atom).shape, [a for a in value.labels if a is not None]
        axes, batch = [], 0
        for label, n in zip(terms.labels, shape, strict=True):
            is_window = label is not None and own[-1:] == [label]
            table = value.labels.index(label) if label in own else None
            axes.append(Axis(n, table, None if is_window else batch))
            batch += not is_window
        job = Job("dense", aval.dtype, Access(*geometry_of(axes, [], aval.shape), mode="clip"))
        return cls(Site(job, Inputs(value.atom), form.eqn), terms.labels, masks)

    @property
    def access(self) -> Access:
        return self.site.job.access

    @property
    def atoms(self) -> list[Atom]:
        return [*self.site.inputs.replace(dense=None).flat, *(m.value.atom for m in self.masks)]

    @property
    def fills(self) -> tuple[float, float]:
        """What a slot holds if it is out of range, and if the site's own mask is false."""
        outside, masked = (float(x) for x in self.access.fill.values(self.site.job.dtype))
        return outside if self.may_be_outside else 0, 0 if self.site.inputs.mask is None else masked

    @property
    def may_be_outside(self) -> bool:
        return self.access.mode == "fill" and bool(self.access.indexed)

    @property
    def table_labels(self) -> Labels | None:
        """The labels of the table's axes, if at most one is indexed and the others are whole."""
        access, labels = self.access, list[int | None]()
        walks = {
            a.table: (label, a.extent) for label, a in zip(self.labels, access.axes, strict=True)
        }
        for a, size in enumerate(access.table_shape):
            label, extent = (INDEXED, size) if a in access.indexed else walks.get(a, (None, 1))
            if extent != size:
                return None
            labels.append(label)
        is_simple = len(access.indexed) < 2 and not (self.has_windows or places.needs_int64(access))
        return tuple(labels) if is_simple else None

    @property
    def has_windows(self) -> bool:
        """Whether a window extends along an indexed axis. Such an axis cannot join the batch."""
        return any(self.access.slice_sizes[a] != 1 for a in self.access.indexed)

    def axis(self, label: int) -> Axis:
        return (
            Axis(1, None, None) if label == NEW_BAG else self.access.axes[self.labels.index(label)]
        )

    def row(self, allowed: Collection[int]) -> list[int]:
        """The labels of the table's trailing axes, as far as they are read whole and `allowed`."""
        access, row = self.access, list[int]()
        windows = {self.axis(a).table: a for a in allowed if self.axis(a).batch is None}
        for a, size in reversed(list(enumerate(access.table_shape))):
            if size != 1 and (
                a not in windows or a in access.indexed or access.slice_sizes[a] != size
            ):
                break
            row[:0] = [windows[a]] if size != 1 else []
        return row


class Layout(NamedTuple):
    """The part that each label plays in a job. The axes are in the order outer, bag, heads, row."""

    table: Side
    dense: Side | None  # if the job is ragged
    outer: list[int]
    bag: list[int]
    row: list[int]
    heads: Sequence[int] = ()

    @classmethod
    def of_bags(cls, table: Side, row: list[int], bag_from: Collection[int]) -> "Layout":
        """A layout whose bag is the longest batch axis among `bag_from`, or else a new axis."""
        labels = [a for a in table.labels if a is not None and a not in row]
        options = [a for a in labels if a in bag_from and table.axis(a).batch is not None]
        bag = max(reversed(options), key=lambda a: table.axis(a).extent, default=NEW_BAG)
        return cls(table, None, [a for a in labels if a != bag], [bag], row)

    @classmethod
    def of_segments(
        cls, table: Side, dense: Side | None, labels: Labels | None, heads: Collection[int]
    ) -> "Layout | None":
        """A ragged layout, for a dense array with these `labels`.

        None unless that array has the same row as the table, with any `heads` as its first axes.
        """
        if labels is None or INDEXED not in labels:
            return None
        at = labels.index(INDEXED)
        outer, row = (
            [a for a in part if a is not None] for part in (labels[:at], labels[at + 1 :])
        )
        count = len(set(row) & set(heads))
        is_paired = dense is not None and any(dense.axis(a).batch is not None for a in row)
        if is_paired or table.row(row) != row or not set(row[:count]) <= set(heads):
            return None
        bag = [a for a in table.labels if a is not None and a not in (*outer, *row)]
        return cls(table, dense, outer, bag, row[count:], row[:count]) if bag else None

    @property
    def batch(self) -> list[int]:
        return [*self.outer, *self.bag, *self.heads]

    @property
    def atoms(self) -> list[Atom]:
        return self.table.atoms + (self.dense.atoms if self.dense else [])

    def extents(self, labels: Iterable[int]) -> list[int]:
        return [self.table.axis(label).extent for label in labels]

    def job(
        self, output: Output, dtype: np.dtype, fused: str, is_ragged: bool, **fields: Any
    ) -> Job:
        """The job with this layout. If it is ragged with no dense side, each bag is one segment."""
        side, old, notes = self.table, self.table.access, self.table.site.job.notes
        axes = [side.axis(label)._replace(batch=b) for b, label in enumerate(self.batch)]
        access = old.with_axes([*axes, *map(side.axis, self.row)], old.indexed, old.table_shape)
        ragged = Segments(1, len(self.outer), len(self.heads)) if is_ragged else None
        access = dataclasses.replace(
            access.without_hints(), summed=True, fill=Fill(), segments=ragged, **fields
        )
        if ragged is not None and self.dense is not None:
            other = self.dense.access
            count, are_sorted = other.table_shape[other.indexed[0]], other.indices_are_sorted
            ragged = dataclasses.replace(
                ragged, count=count, mode=other.mode, are_sorted=are_sorted
            )
            access = dataclasses.replace(
                access, segments=ragged, indices_are_sorted=old.indices_are_sorted
            )
        sides = [each.site for each in (side, self.dense) if each]
        job = Job(output, dtype, access, notes).with_notes(is_fused=True)
        if all(site.inputs.mask is None for site in sides):
            job = job.with_notes(checked=notes.checked | Checked.MASKED_INDICES)
        return job.with_fused(*sides[-1].job.notes.fused[-1:] * (output == "table"), fused)

    def inputs(self, values: Values, is_ragged: bool) -> Inputs[jax.Array]:
        """The job's table or base, with its indices, mask and segment ids."""
        inputs = self._selectors(self.table, values)
        if self.dense is None:
            ids = jnp.zeros([1] * len(self.batch), np.int32)
            return inputs.replace(segment_ids=ids if is_ragged else None)
        other = self._selectors(self.dense, values)
        ids = segments.ids_from_indices(self.dense.access, other.indices[0][..., 0])
        return inputs.replace(segment_ids=ids, mask=places.both(inputs.mask, other.mask))

    def for_each_head(self, weights: jax.Array | None) -> jax.Array | None:
        if weights is None or not self.heads:
            return weights
        slots = weights.shape[: -len(self.heads)]
        return jnp.broadcast_to(weights, (*slots, *self.extents(self.heads)))

    def _selectors(self, side: Side, values: Values) -> Inputs[jax.Array]:
        inputs = values.inputs(side.site)
        indices = tuple(self._by_batch(side, array, INDEXED) for array in inputs.indices)
        own = None if inputs.mask is None else self._by_batch(side, inputs.mask)
        return inputs.replace(
            indices=indices, mask=places.both(own, values.kept(side.masks, self.batch))
        )

    def _by_batch(self, side: Side, array: jax.Array, *last: int) -> jax.Array:
        old = [
            a
            for a, axis in zip(side.labels, side.access.axes, strict=True)
            if axis.batch is not None
        ]
        own = (None if n == 1 else a for n, a in zip(array.shape, (*old, *last), strict=True))
        return arranged(array, tuple(own), (*self.batch, *last))

    def unread(self, side: Side, values: Values) -> list[tuple[jax.Array, float]]:
        """For each way to skip a slot (masked, out of range): those slots, and their value."""
        inputs, found = values.inputs(side.site), []
        inside = places.slots_inside(side.site.job, inputs.indices) if side.may_be_outside else None
        own = (None if x is None else self._by_batch(side, x) for x in (inputs.mask, inside))
        so_far = None
        for kept, held in zip(
            (values.kept(side.masks, self.batch), *own),
            (side.masked, *side.fills[::-1]),
            strict=True,
        ):
            if kept is not None:
                found.append((~kept if so_far is None else so_far & ~kept, held))
                so_far = places.both(so_far, kept)
        return found

    def gate(self, side: Side, values: Values) -> jax.Array | None:
        """For each slot, whether the side is read."""
        gates = (~slots for slots, _ in self.unread(side, values))
        return functools.reduce(places.both, gates, None)
