"""Terms that lie in bags or segments, and the jobs that reduce them."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxgather._api.arguments import Options
from jaxgather._api.take import gather_along_axis
from jaxgather._backends import segments
from jaxgather._backends.places import both, over_windows, slots_inside, steps_along
from jaxgather._core import primitives, specs
from jaxgather._core.access import Access, Axis, Geometry, Segments, Shape, geometry_of
from jaxgather._core.derivatives import with_derivative
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs, Role, with_roles
from jaxgather._core.job import Job
from jaxgather._core.notes import Checked, Notes, Reader
from jaxgather._core.reducers import MAX, Extreme, Reducer

_INT32 = np.dtype(np.int32)
# For a job that reads the ids with no mask. `checkify` checks them in the job that has one.
_UNCHECKED = Notes(checked=Checked(0))


def geometry_with_heads(table: Shape, slots: Shape, head_rank: int) -> Geometry:
    """The geometry of a lookup along axis 0, whose next `head_rank` table axes join the batch."""
    axes = [Axis(n, None, b) for b, n in enumerate(slots)]
    for a, n in enumerate(table[1:], 1):
        axes.append(Axis(n, a, len(axes) if a <= head_rank else None))
    return geometry_of(axes, [0], table)


def in_segments(
    slots: int, count: int, segment_ids: jax.Array | None, offsets: jax.Array | None
) -> jax.Array:
    """Whether each slot is in a segment. The slots lie along axis 0."""
    if offsets is not None:
        slot = lax.broadcasted_iota(np.int32, (slots, *offsets.shape[1:]), 0)
        return (slot >= offsets.min()) & (slot < offsets.max())
    assert segment_ids is not None
    return (segment_ids >= 0) & (segment_ids < count)


class Bags(NamedTuple):
    """The terms `weights * table[indices]`. With no indices, the table holds the terms."""

    access: Access
    inputs: Inputs[jax.Array]
    is_fixed: bool  # each bag is one segment

    def sums(self, dtype: np.dtype) -> jax.Array:
        inputs = self.inputs
        if not (inputs.indices or self.is_fixed) and inputs.segment_ids is not None:
            # As a scatter it needs no sort, and `accelerate` fuses it with what makes the terms.
            job, at = self._by_id()
            return primitives.bind(Job("table", dtype, job), at.replace(dense=inputs.table))
        # The primitive takes real weights only, so complex ones make two sums.
        real = np.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.complexfloating) else dtype
        made = np.dtype(dtype if jnp.iscomplexobj(inputs.table) else real)

        def weighted(factors: jax.Array | None) -> jax.Array:
            factors = None if factors is None else factors.astype(sum_dtype(real))
            return primitives.bind(Job("dense", made, self.access), inputs.replace(weights=factors))

        if inputs.weights is None or not jnp.iscomplexobj(inputs.weights):
            return weighted(inputs.weights)
        first, second = weighted(inputs.weights.real), weighted(inputs.weights.imag)
        return lax.complex(first.real - second.imag, first.imag + second.real)

    def combined(self, reducer: Reducer, dtype: np.dtype) -> jax.Array:
        """The extreme or the product of each segment, which has no derivative."""
        return primitives.bind(*self._job(reducer, dtype))

    def extremes(self, reducer: Extreme, dtype: np.dtype) -> jax.Array:
        """The derivative is that of a plain lookup of the slots that win."""
        if not jnp.issubdtype(dtype, jnp.floating):
            return self.combined(reducer, dtype)
        job, inputs = self._job(reducer, dtype)
        return _extremes(job, inputs.roles, inputs.flat)

    def positions(self, reducer: Extreme, dtype: np.dtype) -> jax.Array:
        """Where the first slot that wins is in its bag, or else the bag's size."""
        size = self.access.bag_size
        if jnp.issubdtype(dtype, jnp.floating):
            found = _positions(*self._job(reducer, dtype))
            return jnp.where(found < 0, size, found)
        # The kernels give positions only for floats. So find the winner with most slots after it.
        held = self.holding(terms := self.terms(dtype))
        wins = terms == held.spread(held.combined(reducer, dtype))
        remaining = size - self.steps()
        return size - self.holding(jnp.where(wins, remaining, 0)).combined(MAX, _INT32)

    def steps(self) -> jax.Array:
        """Each slot's position in its bag, with the rank of the terms."""
        return steps_along(_INT32, self.access.axes, self.access.bag_axes.start)

    def counts(self) -> jax.Array:
        """How many slots count in each segment, with the rank of the result."""
        found = self._counts()
        return lax.expand_dims(found, range(found.ndim, len(self.access.dense_axes)))

    def terms(self, dtype: np.dtype) -> jax.Array:
        """A row for each slot. It is unspecified where the slot does not count."""
        access, inputs = self.access, self.inputs
        if not inputs.indices:
            return inputs["table"].astype(dtype)
        copies = dataclasses.replace(access, summed=False, segments=None)
        job = Job("dense", inputs["table"].dtype, copies)
        at = Inputs(inputs.table, indices=inputs.indices, mask=self._counted())
        rows = primitives.bind(job, at).astype(dtype)
        if inputs.weights is None:
            return rows
        return rows * self.where_counted(over_windows(access, inputs.weights.astype(dtype)), 0)

    def holding(self, terms: jax.Array) -> "Bags":
        """The same slots and segments, with other terms."""
        inputs = self.inputs.replace(table=terms, indices=(), weights=None, mask=self._read())
        return Bags(self.access.on_gathered_rows, inputs, self.is_fixed)

    def spread(self, values: jax.Array) -> jax.Array:
        """Each slot's row of `values`, which has one for each segment, if the slot counts.

        The bags must hold their terms, and the result is sharded like those.
        """
        access, at = self._by_id()
        job = Job("dense", values.dtype, access, _UNCHECKED).with_notes(readers=Reader.ELEMENTWISE)
        sharding = specs.sharding_to_match(jax.typeof(self.inputs.table))
        return primitives.bind(job, at.replace(table=values, mask=None), sharding)

    def where_counted(self, values: jax.Array, otherwise: float) -> jax.Array:
        """`values`, which have a row for each slot, in the slots that count."""
        counted = self._counted()
        if counted is None:
            return values
        return jnp.where(over_windows(self.access, counted), values, values.dtype.type(otherwise))

    def _job(self, reducer: Reducer, dtype: np.dtype) -> tuple[Job, Inputs[jax.Array]]:
        job = Job("dense", dtype, dataclasses.replace(self.access, reducer=reducer))
        weights = self.inputs.weights
        weights = None if weights is None else weights.astype(sum_dtype(dtype))
        return job, self.inputs.replace(weights=weights)

    def _by_id(self) -> tuple[Access, Inputs[jax.Array]]:
        """The plain access of the result at each slot's id, and its inputs."""
        access = self.access
        assert access.segments is not None
        by_id = dataclasses.replace(
            segments.dense_side(access),
            implementation=access.implementation,
            is_repeatable=access.is_repeatable,
            sums_in_blocks=access.sums_in_blocks,
            # XLA may trust the hint if it is asked for by name, and ours may be false.
            indices_are_sorted=access.segments.are_sorted and access.implementation != "xla",
        )
        return by_id, Inputs(indices=(self._ids()[..., None],), mask=self._read())

    def _ids(self) -> jax.Array:
        if self.inputs.segment_ids is not None:
            return self.inputs.segment_ids
        # Each segment's number is spread over its slots. The kernels do that in one pass.
        access, offsets = self.access, self.inputs["offsets"].ravel()
        slots = access.batch_shape[:1]
        ragged = Access(
            *geometry_of([Axis(slots[0], 0, 0)], [], slots),
            mode="fill",
            summed=True,
            segments=Segments(offsets.shape[0] - 1),
            implementation=access.implementation,
        )
        numbers = Inputs(dense=lax.iota(_INT32, offsets.shape[0] - 1), offsets=offsets)
        ids = primitives.bind(Job("table", _INT32, ragged, Notes(readers=Reader.MEMORY)), numbers)
        return lax.expand_dims(ids, range(1, len(access.batch_shape)))

    def _read(self) -> jax.Array | None:
        """Whether each slot is unmasked and has an index in range, with the batch's rank."""
        inside = slots_inside(Job("dense", _INT32, self.access), self.inputs.indices)
        return both(inside, self.inputs.mask)

    def _counted(self) -> jax.Array | None:
        """Whether it is also in a segment."""
        access, inputs = self.access, self.inputs
        if self.is_fixed or access.segments is None:
            return self._read()
        has = in_segments(
            access.bag_size, access.segments.count, inputs.segment_ids, inputs.offsets
        )
        return both(self._read(), has)

    def _counts(self) -> jax.Array:
        access, inputs, read = self.access, self.inputs, self._read()
        rank = access.bag_axes.stop
        slots = access.batch_shape[:rank]

        def by_slot(array: jax.Array) -> jax.Array:
            return lax.squeeze(array, range(rank, array.ndim))

        counted = jnp.ones([1] * rank, bool) if read is None else by_slot(read)
        ragged = access.segments
        if self.is_fixed or ragged is None:
            return jnp.broadcast_to(counted, slots).sum(-1, _INT32, keepdims=ragged is not None)
        if inputs.segment_ids is not None:
            into = Access(
                *geometry_with_heads((ragged.count,), slots, 0),
                mode="fill",
                implementation=access.implementation,
            )
            ids, ones = by_slot(inputs.segment_ids), jnp.broadcast_to(counted, slots).astype(_INT32)
            return primitives.bind(
                Job("table", _INT32, into, _UNCHECKED), Inputs(indices=(ids[:, None],), dense=ones)
            )
        of_ones, arrays = segments.counting(access, inputs, counted)

        def count() -> jax.Array:
            return primitives.bind(of_ones, arrays)

        if inputs.mask is not None or any(jax.typeof(arrays.offsets).sharding.spec.partitions):
            return count()
        # Nearly always, every slot counts. The product gives both branches one type on a shard.
        all_count, lengths = counted.all(), jnp.diff(jnp.clip(arrays["offsets"], 0, slots[0]))
        return lengths if read is None else lax.cond(all_count, lambda: lengths * all_count, count)


def _positions(job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    winning = dataclasses.replace(job.access, gives_positions=True)
    return primitives.bind(Job("dense", _INT32, winning), inputs.map(lax.stop_gradient))


def _extremes_jvp(
    job: Job, roles: tuple[Role, ...], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    access, inputs = job.access, with_roles(roles, primals[0])
    positions = _positions(job, inputs)
    axis, wide = access.bag_axes.start, sum_dtype(job.dtype)
    is_read = positions >= 0
    clipping = Options(
        "clip",
        access.implementation,
        is_repeatable=access.is_repeatable,
        sums_in_blocks=access.sums_in_blocks,
    )
    table_options = clipping._replace(
        mode=access.mode, wrap_negative_indices=access.wrap_negative_indices
    )
    if access.is_static:
        lookups = math.prod(access.batch_shape[: access.bag_axes.stop])
        table_options = table_options._replace(
            notes=Notes(lookups_per_pick=Fraction(lookups, positions.size))
        )

    def of_winners(by_slot: jax.Array) -> jax.Array:
        expanded = lax.expand_dims(by_slot, range(by_slot.ndim, positions.ndim))
        return gather_along_axis(clipping, axis, expanded, positions, is_read)

    def looked_up(perturbed: dict[Role, jax.Array]) -> jax.Array:
        given = inputs.replace(**perturbed)
        if not given.indices:  # no slot wins twice, so its gradient is no sum
            once = Options("clip", access.implementation)
            return gather_along_axis(once, axis, given["table"], positions, is_read)
        table, rows = lax.expand_dims(given["table"], range(axis)), given.indices[0][..., 0]
        values = gather_along_axis(table_options, axis, table, of_winners(rows), is_read)
        if given.weights is not None:
            values = values.astype(wide) * of_winners(given.weights)
        return values.astype(job.dtype)

    changes = {r: t for r, t in zip(roles, tangents[0], strict=True) if type(t) is not SymbolicZero}
    return jax.jvp(looked_up, ({role: inputs[role] for role in changes},), (changes,))


@with_derivative(_extremes_jvp, 2, symbolic_zeros=True)
def _extremes(job: Job, roles: tuple[Role, ...], arrays: Sequence[jax.Array]) -> jax.Array:
    return primitives.bind(job, with_roles(roles, arrays))
