"""A job is one call of a primitive: an access, and the array that it makes."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgather._core.access import Access, Output, Shape
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.notes import Notes
from jaxgather._core.reducers import SUM

LONG_SUM = 2**16  # a float32 sum of this many terms, added in turn, can be off by a thousandth


@dataclasses.dataclass(frozen=True)
class Job:
    output: Output
    dtype: np.dtype
    access: Access
    notes: Notes = Notes()  # noqa: RUF009 (immutable)
    # If not 0, the result keeps only the distinct rows, padded to this many; see `compact.py`.
    capacity: int = 0

    def with_access(self, access: Access) -> "Job":
        return dataclasses.replace(self, access=access)

    def with_dtype(self, dtype: np.dtype) -> "Job":
        return dataclasses.replace(self, dtype=dtype)

    def with_notes(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, notes=dataclasses.replace(self.notes, **changes))

    def with_fused(self, *more: str) -> "Job":
        return self.with_notes(fused=tuple(dict.fromkeys((*self.notes.fused, *more))))

    @property
    def shape(self) -> Shape:
        shape = self.access.shape_of(self.output)
        return (self.capacity, *shape[1:]) if self.capacity else shape

    @property
    def name(self) -> str:
        if self.capacity:
            return "sum_distinct_rows"
        if self.output == "dense" and self.access.segments:
            return "gather_reduce"
        if self.output == "dense":
            return "gather_sum" if self.access.summed else "gather"
        return "scatter_add" if self.output == "table" else "gather_dot"

    @property
    def only_copies(self) -> bool:
        return self.name == "gather"

    @property
    def rounds_sums(self) -> bool:
        """Whether it is a scatter that must add in a wider type than its table's."""
        return (
            self.output == "table"
            and sum_dtype(self.dtype) != self.dtype
            and (self.access.may_collide or self.access.summed)
            and not self.notes.may_round_early
        )

    @property
    def adds_floats(self) -> bool:
        """Whether it sums floats, so that the order of its slots can change the result's bits."""
        access = self.access
        adds = access.summed if self.output == "dense" else self.output == "table"
        return adds and access.reducer == SUM and jnp.issubdtype(self.dtype, jnp.inexact)

    @property
    def is_said_sorted(self) -> bool:
        """Whether a hint says that the slots come in the order of the rows that they add to."""
        access = self.access
        if self.output == "table":
            return access.indices_are_sorted
        return access.segments is not None and access.segments.are_sorted

    @property
    def may_sum_long(self) -> bool:
        """Whether a float sum may have so many terms that it is more accurate in blocks."""
        access = self.access
        if not (self.adds_floats and access.is_static and access.may_collide):
            return False
        may_crowd = access.sums_in_blocks or access.indices_are_sorted or access.density > LONG_SUM
        return may_crowd and math.prod(a.extent for a in access.axes if a.table is None) > LONG_SUM

    @property
    def must_sum_in_blocks(self) -> bool:
        """Whether it must sum in blocks even where that is slower.

        A sorted hint alone does not justify that in a scatter that `accelerate` took from JAX.
        """
        access = self.access
        is_promised = access.sums_in_blocks or not self.notes.is_planned
        is_ours = self.may_sum_long and not self.notes.is_in_loop
        return is_ours and (is_promised or access.density > LONG_SUM)

    def term_dtype(self, inputs: Inputs[Typed]) -> np.dtype:
        """The type in which products are made, and then added or compared."""
        if self.access.gives_positions:
            return sum_dtype(inputs["table" if inputs.weights is None else "weights"].dtype)
        return sum_dtype(self.dtype_of("dense", inputs))

    def dtype_of(self, role: Output, inputs: Inputs[Typed]) -> np.dtype:
        return self.dtype if role == self.output else inputs[role].dtype
