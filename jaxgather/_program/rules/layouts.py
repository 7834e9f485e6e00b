"""Sorts the axes of a gather or a scatter into those of a summed access.

An axis is known by its label, which the rules follow through the products around the site.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgather._backends import places
from jaxgather._core.access import Access, Axis, Fill, Output
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job
from jaxgather._core.notes import Checked
from jaxgather._program.graph import Labels, arranged
from jaxgather._program.rules.products import is_plain_float
from jaxgather._program.sites import Site

NEW_BAG = -1  # the label of a bag of one, for dot products that share no dense row


class Layout(NamedTuple):
    site: Site
    labels: Labels  # of the site's gathered array
    outer: list[int]
    bag: list[int]
    row: list[int]
    heads: Sequence[int] = ()

    @property
    def batch(self) -> list[int]:
        return [*self.outer, *self.bag, *self.heads]

    @property
    def dense(self) -> list[int]:
        """If the bags are fixed."""
        return [*self.outer, *self.row]

    def extents(self, labels: Iterable[int]) -> list[int]:
        return [self._axis(label).extent for label in labels]

    def job(self, output: Output, dtype: np.dtype, fused: str) -> Job:
        job = self.site.job
        axes = [self._axis(label)._replace(batch=b) for b, label in enumerate(self.batch)]
        access = job.access.with_axes(
            [*axes, *map(self._axis, self.row)], job.access.indexed, job.access.table_shape
        )
        access = dataclasses.replace(access.without_hints(), summed=True, fill=Fill())
        if self.site.inputs.mask is None:
            job = job.with_notes(checked=job.notes.checked | Checked.MASKED_INDICES)
        return Job(output, dtype, access, job.notes).with_fused(fused)

    def rebatched(self, inputs: Inputs[jax.Array]) -> Inputs[jax.Array]:
        """With the indices and the mask following the new batch."""
        pairs = zip(self.labels, self.site.job.access.axes, strict=True)
        old = [label for label, axis in pairs if axis.batch is not None]

        def moved(array: jax.Array, *last: int) -> jax.Array:
            own = (None if n == 1 else a for n, a in zip(array.shape, (*old, *last), strict=True))
            return arranged(array, tuple(own), (*self.batch, *last))

        indices = tuple(moved(array, NEW_BAG - 1) for array in inputs.indices)
        return inputs.replace(
            indices=indices, mask=None if inputs.mask is None else moved(inputs.mask)
        )

    def gate(self, inputs: Inputs[jax.Array], *masks: jax.Array | None) -> jax.Array | None:
        """Where JAX would read a row of the site's table, given its rebatched inputs."""
        inside = places.slots_inside(self.job("dense", self.site.job.dtype, ""), inputs.indices)
        return functools.reduce(places.both, (inputs.mask, *masks), inside)

    def _axis(self, label: int) -> Axis:
        if label == NEW_BAG:
            return Axis(1, None, None)
        return self.site.job.access.axes[self.labels.index(label)]


def row_of(access: Access, labels: Labels, allowed: Collection[int]) -> list[int]:
    """The most of the table's last axes that are read whole and are among `allowed`."""
    windows = {
        axis.table: label
        for axis, label in zip(access.axes, labels, strict=True)
        if axis.batch is None and label is not None and label in allowed
    }
    row: list[int] = []
    for a, size in reversed(list(enumerate(access.table_shape))):
        if size != 1 and (a not in windows or a in access.indexed or access.slice_sizes[a] != size):
            break
        row[:0] = [windows[a]] if size != 1 else []
    return row


def can_sum(site: Site | None, name: str) -> bool:
    if site is None or site.job.name != name or not site.is_open:
        return False
    access = site.job.access
    return is_plain_float(site.job.dtype) and not (access.padded or access.summed)


def has_moving_window(access: Access) -> bool:
    """Such a window cannot become a batch axis."""
    return any(access.slice_sizes[a] != 1 for a in access.indexed)
