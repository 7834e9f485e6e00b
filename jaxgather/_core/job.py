"""A job is one call of a primitive: an access, the array that it makes, and its inputs."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, Literal, Protocol, TypeVar, cast

import numpy as np

from jaxgather._core.access import Access, Output, Shape

T = TypeVar("T", covariant=True)
U = TypeVar("U")

Role = Literal["table", "base", "indices", "dense", "mask", "weights"]


class Typed(Protocol):
    """An array, or the type of one."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


@dataclasses.dataclass(frozen=True)
class Inputs(Generic[T]):
    """A job's input arrays, or something known of each. `base` is what a scatter adds to."""

    table: T | None = None
    base: T | None = None
    indices: tuple[T, ...] = ()
    dense: T | None = None
    mask: T | None = None
    weights: T | None = None

    def __getitem__(self, role: Role) -> T:
        """The input with this role, which must be there."""
        value = getattr(self, role)
        assert value is not None, role
        return value

    def items(self) -> Iterator[tuple[Role, T]]:
        for role, held in vars(self).items():
            group = held if role == "indices" else () if held is None else (held,)
            yield from ((cast(Role, role), value) for value in group)

    @property
    def roles(self) -> tuple[Role, ...]:
        return tuple(role for role, _ in self.items())

    @property
    def flat(self) -> list[T]:
        return [value for _, value in self.items()]

    def map(self, fn: Callable[[T], U]) -> "Inputs[U]":
        return with_roles(self.roles, map(fn, self.flat))

    def replace(self, **changes: object) -> "Inputs[T]":
        return Inputs(**{**vars(self), **changes})


def with_roles(roles: Sequence[Role], values: Iterable[U]) -> Inputs[U]:
    pairs = list(zip(roles, values, strict=True))
    indices = tuple(value for role, value in pairs if role == "indices")
    return Inputs(indices=indices).replace(**{r: v for r, v in pairs if r != "indices"})


@dataclasses.dataclass(frozen=True)
class Job:
    output: Output
    dtype: np.dtype
    access: Access

    def with_access(self, access: Access) -> "Job":
        return Job(self.output, self.dtype, access)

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

    def dtype_of(self, role: Output, inputs: Inputs[Typed]) -> np.dtype:
        return self.dtype if role == self.output else inputs[role].dtype
