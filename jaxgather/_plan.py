"""The loop plan: an access as strides, with no axes left. `kernels/plan.h` shows an example."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxgather._access import Arrays, Axis, Job


class Loop(NamedTuple):
    """An extent, and how many elements one step moves in each array. Zero broadcasts."""

    extent: int
    table: int
    mask: int
    weights: int
    indices: tuple[int, ...]  # for each component
    window_of: int | None = None  # the component to whose coordinate a padded window's step adds

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.table, self.mask, self.weights, *self.indices)


class Component(NamedTuple):
    """An entry of the index vector: where it is stored, and the table axis that it indexes."""

    array: int
    column: int
    size: int
    last: int
    stride: int


class Plan(NamedTuple):
    loops: tuple[Loop, ...]
    run: int
    bag: int
    table_size: int
    components: tuple[Component, ...]


def make_plan(job: Job, arrays: Arrays[Any]) -> Plan:
    access = job.access
    # To a sum, a complex number is two real ones.
    is_complex = jnp.issubdtype(job.dtype_of("operand", arrays), jnp.complexfloating)
    parts = 2 if is_complex and not job.only_copies else 1
    table_strides = _row_major((*access.operand_shape, parts))
    indexed = access.dimension_numbers.start_index_map
    stored = [(a, c) for a, array in enumerate(arrays.indices) for c in range(array.shape[-1])]
    components = tuple(
        Component(*place, access.operand_shape[a], access.last_start(a), table_strides[a])
        for place, a in zip(stored, indexed, strict=True)
    )

    def loop_of(axis: Axis) -> Loop:
        def step(array: Any) -> int:
            if array is None or axis.batch is None or array.shape[axis.batch] == 1:
                return 0
            return _row_major(array.shape)[axis.batch]

        steps = tuple(step(arrays.indices[component.array]) for component in components)
        if access.padded and axis.operand in indexed:
            return Loop(axis.extent, 0, 0, 0, steps, indexed.index(axis.operand))
        table = 0 if axis.operand is None else table_strides[axis.operand]
        return Loop(axis.extent, table, step(arrays.mask), step(arrays.weights), steps)

    axes, run, bag = access.axes, parts, 1
    if access.summed:
        run *= math.prod(axis.extent for axis in axes if axis.batch is None)
        axes, bag = [axis for axis in axes if axis.batch is not None], access.batch_shape[-1]
    loops = _merged([loop_of(axis) for axis in axes if axis.extent != 1])
    if not access.summed and loops and loops[-1].table == run and not any(loops[-1].strides[1:]):
        run *= loops.pop().extent
    loops = loops or [Loop(1, 0, 0, 0, (0,) * len(components))]
    return Plan(tuple(loops), run, bag, math.prod(access.operand_shape) * parts, components)


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _merged(loops: Sequence[Loop]) -> list[Loop]:
    merged: list[Loop] = []
    for loop in loops:
        outer = merged[-1] if merged else None
        if (
            outer is not None
            and outer.window_of is None
            and loop.window_of is None
            and outer.strides == tuple(stride * loop.extent for stride in loop.strides)
        ):
            merged[-1] = loop._replace(extent=outer.extent * loop.extent)
        else:
            merged.append(loop)
    return merged
