"""A job is one call of a primitive: an access, and the array that it makes."""

import dataclasses
from typing import Any

import numpy as np

from jaxgather._core.access import Access, Output, Shape
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.notes import Notes


@dataclasses.dataclass(frozen=True)
class Job:
    output: Output
    dtype: np.dtype
    access: Access
    notes: Notes = Notes()  # noqa: RUF009 (immutable)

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
        return self.access.shape_of(self.output)

    @property
    def name(self) -> str:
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

    def dtype_of(self, role: Output, inputs: Inputs[Typed]) -> np.dtype:
        return self.dtype if role == self.output else inputs[role].dtype
