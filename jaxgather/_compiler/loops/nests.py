"""Schedules a stage's nests, and adds those that start and finish each total.

Tasks that may store to one place each get a copy of the table. The copies are combined in order.
"""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgather._compiler.loops.elements import Index
from jaxgather._compiler.loops.expressions import (
    BOOL,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    affine,
    binary,
    bits_as,
    checked,
    compare,
    constant,
    flat_index,
    identity,
    in_order,
    limits,
    load,
    node,
    resized,
    select,
    shifted,
)
from jaxgather._compiler.loops.formulas import both, cast, ranked
from jaxgather._compiler.loops.roots import (
    Group,
    Roots,
    Stores,
    Total,
    by_part,
    copied,
    over,
    stores_of,
    with_loops_merged,
)
from jaxgather._compiler.loops.schedule import Room, Schedule, Store, scheduled
from jaxgather._core.access import Shape
from jaxgather._tracing.sites import Atom, type_of

PADDING = 32  # elements; each copy of a table starts on a cache line of its own


class Nest(NamedTuple):
    schedule: Schedule
    stores: list[Store]

    def of(self, table: Buffer) -> dict[int, Store]:
        return {n: store for n, store in enumerate(self.stores) if store.buffer is table}


class Nests:
    def __init__(self, roots: Roots, room: Room) -> None:
        self._lifter, self._room, self.results = roots.lifter, room, roots.results
        self.scratch: list[Buffer] = []
        self.in_place: dict[Buffer, Buffer] = {}  # for a result, the input whose memory it takes
        self._before, self._after = list[Nest](), list[Nest]()
        main = [self._scheduled(group) for group in roots.groups.values()]
        others = [total for total in roots.totals if not self._is_made_apart(total, main)]
        for total in others:  # last, since a base that any nest reads cannot be written in place
            self._start_in_place(total)
        self.all = [
            Nest(plan, [_accumulated(plan, store) if store.op else store for store in stores])
            for plan, stores in (*self._before, *main, *self._after)
        ]
        self.time = sum(nest.schedule.time for nest in self.all)
        exprs = in_order(x for nest in self.all for store in nest.stores for x in store.exprs)
        used = {x.detail for x in exprs if x.op == "load"} | {*self.in_place.values()}
        self.inputs: dict[Buffer, Atom] = {
            buffer: atom for buffer, atom in self._lifter.inputs.items() if buffer in used
        }

    def _scheduled(self, group: Group) -> Nest:
        group = with_loops_merged(group)
        stores = group.stores if group.is_ordered else _combined(group.stores)
        return Nest(
            scheduled(group.variables, stores, group.is_ordered, self._room, group.step), stores
        )

    def _nest(self, shape: Shape, stores: Stores) -> Nest:
        return self._scheduled(over(shape, stores))

    def _fill(self, buffer: Buffer, value: Expr) -> None:
        self._before.append(self._nest((buffer.size,), lambda at: stores_of(buffer, at[0], value)))

    def _is_made_apart(self, total: Total, nests: list[Nest]) -> bool:
        """Has the total made in registers, or in copies of its table, if it can or must be."""
        table, own = total.table, [nest for nest in nests if nest.of(total.table)]
        count = max(x.schedule.tasks if table in x.schedule.shared else 1 for x in own)
        if count == 1 and not total.is_scatter and _finish_in_registers(own[0], total):
            return True
        if count == 1 and table is total.result:
            return False
        dtype = _encoded(total.op, load(table, ZERO)).dtype
        stride = math.ceil(table.size / PADDING) * PADDING
        self.scratch.append(copies := Buffer(dtype, count * stride))
        for nest in own:
            task = nest.schedule.task if table in nest.schedule.shared else ZERO
            for n, store in nest.of(table).items():
                offset = checked(copies, affine([(task, stride), (store.offset, 1)]))
                value = _encoded(total.op, store.value)
                nest.stores[n] = store._replace(buffer=copies, offset=offset, value=value)
        start = (
            _encoded(total.op, identity(total.op, table.dtype)) if total.op else constant(0, dtype)
        )
        self._fill(copies, start)
        finished = functools.partial(self._finished, total, copies, stride)
        self._after.append(self._nest(type_of(total.root).shape, finished))
        return True

    def _finished(self, total: Total, copies: Buffer, stride: int, index: Index) -> Iterator[Store]:
        """The result is its base and all the copies, combined in order and rounded once."""
        aval = type_of(total.root)
        base = _start(total) if total.base is None else self._lifter.element(total.base, index)
        for offset, value in by_part(flat_index(index, aval.shape), cast(base, aval.dtype)):
            value = cast(value, total.table.dtype)
            for start in range(0, copies.size, stride):
                term = load(copies, shifted(offset, start))
                value = _with_encoded(total.op, value, term)
            yield from stores_of(total.result, offset, value)

    def _start_in_place(self, total: Total) -> None:
        if total.base is None:
            self._fill(total.result, _start(total))
        elif self._lifter.maker(total.base) is None and not self._lifter.reads(total.base):
            self.in_place[total.result] = self._lifter.buffer(total.base)
        else:
            copy = functools.partial(copied, self._lifter, total.result, total.base)
            self._before.append(self._nest(type_of(total.root).shape, copy))


def _start(total: Total) -> Expr:
    """What XLA starts from where there is no base. A sum starts from positive zero."""
    assert total.op is not None
    dtype = total.table.dtype
    return constant(0, dtype) if total.op == "add" else identity(total.op, dtype)


def _encoded(op: str | None, value: Expr) -> Expr:
    """A value as the copies of a table hold it."""
    size = value.dtype.itemsize
    if op is None:  # twice as wide, with one more bit to say that it is there
        bits = resized(bits_as(value, np.dtype(f"u{size}")), np.dtype(f"u{2 * size}"))
        return binary("or", bits, constant(1 << 8 * size, bits.dtype))
    if op in ("min", "max") and value.dtype.kind == "f":  # integers are quicker to compare
        rank = ranked(value)
        return select(
            compare("ne", value, value), constant(limits(rank.dtype)[op == "max"], rank.dtype), rank
        )
    return value


def _with_encoded(op: str | None, value: Expr, term: Expr) -> Expr:
    """Combines `value` with an element of a copy."""
    if op is None:
        bits = resized(term, np.dtype(f"u{value.dtype.itemsize}"))
        return select(cast(term, BOOL), bits_as(bits, value.dtype), value)
    return binary(
        op, value, term if term.dtype == value.dtype else bits_as(ranked(term), value.dtype)
    )


def _combined(stores: list[Store]) -> list[Store]:
    """Combines the values that go to one place before they are stored."""
    found: dict[Hashable, Store] = {}
    for store in stores:
        if earlier := found.get(key := (store.buffer, store.offset, store.mask)):
            assert store.op is not None
            store = store._replace(value=binary(store.op, earlier.value, store.value))
        found[key] = store
    return list(found.values())


def _finish_in_registers(nest: Nest, total: Total) -> bool:
    """Has a reduction store each result once, if its loops finish that before they move on."""
    plan, own = nest.schedule, nest.of(total.table)
    kept = next(iter(own.values())).offset.variables
    if not kept.issuperset(list(plan.loops)[: plan.depth(kept)]):
        return False
    assert total.op is not None
    for n, store in own.items():
        value = binary(total.op, _start(total), _accumulated(plan, store).value)
        (nest.stores[n],) = stores_of(total.result, store.offset, value)
    return True


def _accumulated(plan: Schedule, store: Store) -> Store:
    """`store`, with its terms combined in a register for as long as its address stays the same."""
    assert store.op is not None
    depth, is_new = plan.depth(store.offset.variables), TRUE
    over_lanes = plan.vector is not None and plan.vector not in store.offset.variables
    if plan.vector is not None and plan.loops[plan.vector] % plan.width:
        is_new = node("is new", BOOL, plan.vector)  # false in the lanes that the last step repeats
    if depth == len(plan.loops) and not over_lanes:
        return store._replace(mask=both(store.mask, is_new))
    counts = both(store.mask, is_new) if over_lanes else store.mask
    term = select(counts, store.value, identity(store.op, store.value.dtype))
    total = node("total", term.dtype, term, detail=(store.op, depth, over_lanes))
    return store._replace(value=total, mask=TRUE if over_lanes else is_new)
