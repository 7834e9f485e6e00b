"""How the CPU kernels compare with XLA's. A cost of one byte is about 0.1 ns.

The figures are rounded down from sweeps over row length, table size and count, on the oldest and
the newest JAX.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jaxgather import _compat
from jaxgather._backends.caches import FRESH_BYTES, Caches
from jaxgather._backends.costs import Costs, Gain, Rows
from jaxgather._backends.plan import Plan
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.job import Job
from jaxgather._core.notes import Reader
from jaxgather._core.reducers import SUM

L1_TABLE_BYTES = 2**15
# Below this many bytes to or from a cached table, XLA's copies and scatters are as fast as ours.
SMALL_MOVE_BYTES = 1 << 20

# XLA finds the row again for each vector that it copies, until rows are this long. It then copies
# about as fast as we do.
LONG_ROW_BYTES = 256
VECTOR_ROW = 96  # elements; XLA copies such a row in a tight loop of vectors, if it has no fill
TINY_ROW_BYTES = 16  # XLA handles shorter rows element by element
SMALL_ROW_BYTES = 128
NARROW_WINDOW = 8  # elements; XLA unrolls the rows of such a window
FEW_COLUMNS = 16  # XLA keeps this many shared indices in registers
SHORT_DOT = 8  # elements; a shorter row does not repay the set-up of a bag of its own
LONG_SEGMENT = 128  # slots; from here, adding in registers beats XLA even on scalars
# We add integers of 8 and 16 bits in memory, and XLA does a small bag of them in registers.
SHORT_INTEGER_ROW, SMALL_INTEGER_BAG = 24, 2000  # elements
BAG_COST = 144  # of starting and finishing one bag's sum
SPREADING_COST = 56  # for each slot; XLA spreads and weighs short rows faster in the cache
# Costs for each slot of a ragged job. Each head takes a pass of its own.
PASS_COST = 16
SORT_COST = 40
# The loops for short rows (see `short_row_length`) gain once threads share this many slots.
SHORT_ROWS_SORTED_SLOTS, SHORT_ROWS_SLOTS = 2**16, 2**18
SHORT_ROWS_SEGMENT = 12  # slots; the least mean length of a segment of scalars that gains
SHORT_ROWS_BAG = 6  # elements; XLA sums a smaller bag as fast
COMPARING_COST = 112  # for each slot of a max, a min or a `Match`, which have no short-row loops
XLA_SORT_COST = 500


@dataclasses.dataclass(frozen=True)
class CpuCosts(Costs):
    caches: Caches
    short_row_length: int  # rows of up to this many numbers have kernel loops of their own

    stores_for = Reader.MEMORY | Reader.MATRIX_PRODUCT | Reader.REDUCTION
    fuses_around_sums = False
    trades_memory = True

    def call_bytes(self, job: Job, inputs: Inputs[Typed]) -> int:
        if _is_fused_comparison(job):
            return 384 << 10  # several passes over the result follow the call
        if _replaces_one_scatter(job, inputs):
            return 160 << 10  # XLA adds so few rows on one thread, straight from its cache
        # A few short rows stay in the L2 cache, where XLA moves them as fast.
        is_short = math.prod(job.access.slice_sizes) * job.dtype.itemsize < LONG_ROW_BYTES
        return 96 << 10 if is_short and not (job.access.summed or job.rounds_sums) else 24 << 10

    def gain(self, job: Job, inputs: Inputs[Typed], plan: Plan) -> Gain:
        rows, dtype = Rows.of(job, inputs, plan), job.dtype_of("table", inputs)
        if job.only_copies:
            return _gather_gain(job, inputs, plan, rows, self.caches)
        if job.capacity:
            return Gain(rows.bytes + XLA_SORT_COST * rows.count)
        if _is_fused_comparison(job):
            return _comparing_gain(rows, self.caches)
        if job.access.reducer != SUM or inputs.offsets is not None:
            return Gain(rows.bytes + 64 * rows.count)  # XLA takes several scatters
        is_integer = jnp.issubdtype(dtype, jnp.integer)
        is_quantised = is_integer and dtype.itemsize == 1 and sum_dtype(job.dtype) == jnp.float32
        is_narrow_integer = is_integer and dtype.itemsize < 4 and not is_quantised
        if job.output == "weights" and job.access.segments:
            return _ragged_dots_gain(plan, rows, dtype)
        is_small = plan.run < SHORT_INTEGER_ROW or plan.run * plan.bag < SMALL_INTEGER_BAG
        if is_narrow_integer and (job.access.segments or job.output == "table" or is_small):
            return Gain(why_none=f"XLA adds {dtype} faster")
        if job.access.segments:
            return _ragged_gain(job, inputs, plan, self.caches, self._has_short_rows(job, plan))
        is_quick = rows.bytes_each > 2 * TINY_ROW_BYTES or job.access.density >= LONG_SEGMENT
        if job.must_sum_in_blocks or (job.may_sum_long and is_quick):
            return Gain(rows.bytes + 8 * rows.count)
        if job.output == "table":
            return _scatter_gain(job, inputs, plan, rows, self.caches)
        is_many = rows.count >= (SHORT_ROWS_SORTED_SLOTS if plan.run > 1 else SHORT_ROWS_SLOTS)
        is_long = plan.run * plan.bag >= SHORT_ROWS_BAG
        if job.output == "dense" and is_long and is_many and self._has_short_rows(job, plan):
            return Gain(rows.bytes + 4 * rows.count)
        if plan.run == 1 or (job.output == "weights" and plan.bag == 1 and plan.run < SHORT_DOT):
            return Gain(why_none="XLA sums such short rows faster")
        return Gain(rows.bytes) if job.output == "weights" else _bags_gain(plan, rows)

    def _has_short_rows(self, job: Job, plan: Plan) -> bool:
        return (
            plan.run <= self.short_row_length
            and plan.heads == 1
            and sum_dtype(job.dtype) == job.dtype
        )


def _is_fused_comparison(job: Job) -> bool:
    return job.notes.is_fused and (job.access.reducer != SUM or bool(job.access.match))


def _replaces_one_scatter(job: Job, inputs: Inputs[Typed]) -> bool:
    """Whether XLA would run the sum as a product and one plain scatter of it."""
    access = job.access
    is_plain = access.reducer == SUM and inputs.offsets is None and not job.capacity
    scatters = access.summed if job.output == "table" else job.output == "dense" and access.segments
    needs_accuracy = job.may_sum_long or sum_dtype(job.dtype) != job.dtype
    return bool(scatters) and is_plain and not needs_accuracy


def _is_float8(dtype: np.dtype) -> bool:
    """Whether it is an 8-bit float, which XLA converts even to copy it."""
    return dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating)


def is_widened(dtype: np.dtype) -> bool:
    """Whether XLA converts a whole table of this type, and back, to change any part of it."""
    return _is_float8(dtype) or (dtype == jnp.bfloat16 and _compat.WIDENS_BFLOAT16)


def _bags_gain(plan: Plan, rows: Rows, more: float = 0) -> Gain:
    """The gain of a job on bags: XLA stores a row for each slot, but we pay for each bag."""
    saved = rows.bytes + 4 * rows.count - BAG_COST * rows.count / plan.bag + more
    return Gain(saved) if saved > 0 else Gain(why_none="XLA is faster on such small bags")


def _spreading_cost(rows: Rows, caches: Caches) -> float:
    """What the kernel loses to XLA on short weighted updates, while the data is cached."""
    xla_is_quick = (
        (rows.bytes_each < SMALL_ROW_BYTES and rows.bytes <= caches.l2 // 2)
        or (rows.bytes_each <= 2 * TINY_ROW_BYTES and rows.bytes <= caches.l3)
        or (rows.bytes_each <= TINY_ROW_BYTES and rows.table_bytes <= caches.l3 // 4)
    )
    return SPREADING_COST * rows.count if xla_is_quick else 0


def _ragged_dots_gain(plan: Plan, rows: Rows, dtype: np.dtype) -> Gain:
    # XLA multiplies a few integers, or one float, in the loop that gathers.
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    if plan.run < (SHORT_DOT if is_integer else 2):
        return Gain(why_none="XLA is faster on such short rows")
    return Gain(max(2 * rows.bytes - PASS_COST * rows.count, rows.bytes + 8 * rows.count))


def _comparing_gain(rows: Rows, caches: Caches) -> Gain:
    # Plain JAX stores a row for each slot, which costs half as much while they fit the cache.
    passes = 1 if rows.bytes <= caches.l3 // 8 else 2
    saved = passes * rows.bytes - COMPARING_COST * rows.count
    return Gain(saved) if saved > 0 else Gain(why_none="XLA compares such short rows faster")


def _cost_of_storing(rows: Rows, caches: Caches) -> float:
    """What it costs XLA to store a row for each slot, which is less while they fit a cache."""
    passes = 0.6 if rows.bytes <= caches.l2 else 1 if rows.bytes <= caches.l3 / 4 else 2
    return passes * rows.bytes


def _ragged_gain(
    job: Job, inputs: Inputs[Typed], plan: Plan, caches: Caches, has_short_rows: bool
) -> Gain:
    """The gain of a ragged sum: XLA stores a row for each slot, and then scatter-adds them."""
    access, segments, rows = job.access, job.access.segments, Rows.of(job, inputs, plan)
    assert segments is not None
    is_in_order = job.is_said_sorted or segments.count == 1
    passes = 1 if plan.heads == plan.run else plan.heads
    # XLA adds cached rows so fast that we charge ourselves for a sort even if none is needed.
    is_cached = rows.bytes <= caches.l3 / 4
    sort = 0 if is_in_order and not is_cached else SORT_COST
    saved = _cost_of_storing(rows, caches) - (sort + passes * PASS_COST) * rows.count
    is_many = rows.count >= (SHORT_ROWS_SORTED_SLOTS if is_in_order else SHORT_ROWS_SLOTS)
    # XLA's loop over scalars is as fast, unless they form long runs or it must select fill values.
    gate = inputs.dense_gate if job.output == "table" else inputs.table_gate
    is_long = rows.count >= SHORT_ROWS_SEGMENT * math.prod(job.shape)
    if (
        has_short_rows
        and is_many
        and (plan.run > 1 or (is_long and (is_in_order or gate is not None)))
    ):
        saved = max(saved, rows.bytes + PASS_COST * rows.count)
    if job.may_sum_long and access.sums_in_blocks:
        saved = max(saved, rows.bytes)
    return Gain(saved) if saved > 0 else Gain(why_none="XLA is faster on such short rows")


def _gather_gain(job: Job, inputs: Inputs[Typed], plan: Plan, rows: Rows, caches: Caches) -> Gain:
    access, innermost = job.access, plan.loops[-1]
    if access.padded and any(loop.window_of is not None for loop in plan.loops):
        return Gain(2 * rows.bytes)  # XLA pads the table, or computes an index for every element
    has_wide_indices = any(array.dtype.itemsize == 8 for array in inputs.indices)
    if access.mode == "wrap" and has_wide_indices and rows.bytes_each < SMALL_ROW_BYTES:
        return Gain(why_none="XLA takes the remainder of 64-bit indices faster")
    has_byte_indices = all(array.dtype.itemsize == 1 for array in inputs.indices)
    if (
        has_byte_indices
        and rows.bytes_each < SMALL_ROW_BYTES
        and rows.table_bytes <= L1_TABLE_BYTES
    ):
        return Gain(why_none="XLA looks bytes up in a small table faster")
    is_plain_copy = access.mode in ("clip", "promise_in_bounds") and inputs.mask is None
    is_cached = rows.table_bytes + rows.bytes <= caches.l3 // 2
    if is_plain_copy and is_cached and plan.run >= VECTOR_ROW and not _is_float8(job.dtype):
        return Gain(why_none="XLA copies long rows as fast while they are in the cache")
    has_tiny_rows = rows.bytes_each <= TINY_ROW_BYTES and not any(loop.table for loop in plan.loops)
    is_little = rows.bytes < SMALL_MOVE_BYTES or (has_tiny_rows and rows.count < SHORT_ROWS_SLOTS)
    is_near = rows.table_bytes <= caches.l2
    if job.notes.is_planned and is_little and is_near and not _is_float8(job.dtype):
        return Gain(why_none="XLA copies so little as fast while the table is in the cache")
    is_list_of_numbers = has_tiny_rows and plan.run == 1 == len(access.indexed)
    if is_list_of_numbers and rows.table_bytes > caches.l3 and not _is_float8(job.dtype):
        return Gain(why_none="each number of so large a table waits for memory, in XLA too")
    is_window = innermost.table and not any(innermost.indices)
    is_narrow = plan.run <= NARROW_WINDOW and not _is_float8(job.dtype)
    if is_window and is_narrow and rows.table_bytes <= caches.l3 // 4:
        return Gain(why_none="XLA copies narrow windows of a cached table as fast")
    shares_indices = any(loop.table and not any(loop.indices) for loop in plan.loops[:-1])
    if shares_indices and plan.run == 1 and not is_window and innermost.extent <= FEW_COLUMNS:
        return Gain(why_none="XLA picks a few columns faster")
    return Gain(rows.count * (2.5 + min(rows.bytes_each, LONG_ROW_BYTES) / 8) + rows.bytes / 40)


def _scatter_gain(job: Job, inputs: Inputs[Typed], plan: Plan, rows: Rows, caches: Caches) -> Gain:
    access = job.access
    rounds_early = job.notes.may_round_early
    if job.rounds_sums or (rounds_early and is_widened(job.dtype)):
        return Gain(rows.bytes + 2 * rows.table_bytes)  # XLA's path widens the whole table
    if rounds_early:
        return Gain(why_none="XLA adds a few 16-bit rows in place faster")
    # Our threads clear a large table together, in huge pages.
    is_fresh = inputs.base is None and rows.table_bytes >= FRESH_BYTES
    clearing = rows.table_bytes / 4 if is_fresh else 0
    if plan.run > 1 and (plan.bag > 1 or inputs.weights is not None):
        return _bags_gain(plan, rows, clearing - _spreading_cost(rows, caches))
    is_list_of_rows = len(inputs.indices) == 1 and not any(loop.table for loop in plan.loops)
    if not is_list_of_rows or access.padded:
        return Gain(8 * rows.count + rows.bytes / 8 + clearing)  # XLA stores every coordinate
    threads_gain = plan.run == 1 and rows.count >= max(
        SHORT_ROWS_SLOTS, 2 * math.prod(access.table_shape)
    )
    if rows.table_bytes > caches.l3 // 4 or threads_gain:  # XLA adds on one thread
        return Gain(2 * rows.count + rows.bytes / 32 + clearing)
    if plan.run == 1 or TINY_ROW_BYTES <= rows.bytes_each < SMALL_ROW_BYTES:
        return Gain(why_none="XLA adds such short rows faster while the table is in the cache")
    is_past_l2 = rows.table_bytes > caches.l2 and rows.bytes_each <= 2 * LONG_ROW_BYTES
    if is_past_l2 or (job.notes.is_planned and rows.bytes < SMALL_MOVE_BYTES):
        return Gain(why_none="XLA adds these rows as fast while the table is in the cache")
    return Gain(2 * rows.count + rows.bytes / 32)
