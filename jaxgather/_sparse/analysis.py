"""Finds the gradients that are only sums of scatters into whole rows.

It walks back from a gradient through additions, casts, calls and control flow, until it meets
zeros. Each value on the way is *sparse*, and will be kept as slots instead of an array.
"""

import dataclasses
import enum
from typing import NamedTuple

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._compiler.borders import with_borders, without_borders
from jaxgather._compiler.checks import with_originals
from jaxgather._compiler.graph import Graph, Rewrite
from jaxgather._compiler.rewrite.form import lift, select
from jaxgather._compiler.rewrite.hoisting.tables import Tables
from jaxgather._core.access import Shape
from jaxgather._sparse.slots import row_axis, why_not_rows
from jaxgather._tracing import inlining
from jaxgather._tracing.constructs import first_carry, open_jaxpr
from jaxgather._tracing.sites import Atom, as_site, site_of, type_of


class Step(enum.Enum):
    """What an equation does to make a sparse value."""

    SCATTER = enum.auto()
    ONE_ROW = enum.auto()  # the transpose of `table[i]` for a scalar `i`
    ADDITION = enum.auto()
    VIEW = enum.auto()  # every element keeps its row, and its position in the row
    TRANSPOSE = enum.auto()
    SUM_OVER_DEVICES = enum.auto()
    CONSTRUCT = enum.auto()


_STEPS = {
    op: step
    for step, names in {
        Step.ONE_ROW: "dynamic_update_slice pad",
        Step.ADDITION: "add add_any",
        Step.VIEW: "convert_element_type copy name reshape squeeze broadcast_in_dim reduce_sum "
        "reshard sharding_constraint",
        Step.TRANSPOSE: "transpose",
        Step.SUM_OVER_DEVICES: "psum psum_invariant",
        Step.CONSTRUCT: "jit closed_call remat2 scan cond shard_map",
    }.items()
    for op in ops.named(names)
}


class Dense(Exception):
    def __init__(self, reason: str, source: source_info_util.SourceInfo | None = None) -> None:
        self.reason, self.source = reason, source


class Sparse(NamedTuple):
    step: Step
    rows: int  # the number of rows of the gradient that this value is a term of


class Level:
    """A jaxpr with its plain calls inlined, and the sparse values found in it so far."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._original, self.results = inlining.inlined(jaxpr)
        self.inputs = [*jaxpr.constvars, *jaxpr.invars]
        self.graph = Graph(list(map(as_site, self._original)), self.results)
        self.sparse: dict[Var, Sparse] = {}
        self._inner: dict[Var, list[Level]] = {}

    def inside(self, eqn: JaxprEqn) -> "list[Level]":
        if eqn.outvars[0] not in self._inner:
            params = eqn.params
            bodies = params.get("branches") or [params.get("jaxpr") or params["call_jaxpr"]]
            if any(getattr(body, "consts", ()) for body in bodies):
                raise Dense(f"it is read in a {eqn.primitive.name} with constants", eqn.source_info)
            self._inner[eqn.outvars[0]] = [Level(open_jaxpr(body)) for body in bodies]
        return self._inner[eqn.outvars[0]]

    def fused(self) -> tuple[list[JaxprEqn], set[Var]]:
        """The equations, with each sparse scatter fused with the product that makes its updates.

        That avoids making a row for each slot of a bag or a segment. Also returns the results of
        the fused scatters, where any mask came from a `where` around the lookup.
        """
        newly_masked = set()

        def fuse_if_still_sparse(draft: Tables, eqn: JaxprEqn) -> Rewrite | None:
            site, (made,) = site_of(eqn), eqn.outvars
            is_plain = site is not None and made in self.sparse and site.inputs.mask is None
            form = lift.lift(draft, eqn) if is_plain else None
            rewrite = form and select.select_sum(draft, form)
            if not isinstance(rewrite, Rewrite) or (new := site_of(rewrite.eqns[-1])) is None:
                return None
            if why_not_rows(new.job, new.types, self.sparse[made].rows):
                return None
            newly_masked.add(made)
            return rewrite

        graph = Graph(with_borders(self.graph.eqns), self.results)
        draft = Tables(graph, self.results, [fuse_if_still_sparse], hoists=False)
        eqns = without_borders(draft.program())
        unmade = {var for var, found in self.sparse.items() if found.step is not Step.CONSTRUCT}
        return with_originals(eqns, self._original, unmade), newly_masked


def has_rows(shape: Shape) -> bool:
    return bool(shape) and all(isinstance(size, int) and size > 0 for size in shape)


def mark_sparse(level: Level, gradient: Atom) -> None:
    """Marks the values that make `gradient`, or raises `Dense` and marks none."""
    shape = type_of(gradient).shape
    if not has_rows(shape):
        raise Dense("it has no rows, or its sizes are symbolic")
    walk = _Walk(shape[0])
    if walk.back(level, gradient):
        raise Dense("its gradient is an input of the function")
    if not walk.has_lookup:
        raise Dense("no gather reads it")
    for where, var, step in walk.found:
        where.sparse[var] = Sparse(step, walk.rows)


@dataclasses.dataclass
class _Walk:
    rows: int
    found: list[tuple[Level, Var, Step]] = dataclasses.field(default_factory=list)
    has_lookup: bool = False  # a constant slice, as in `weights[0]`, does not count

    def back(self, level: Level, start: Atom) -> list[Var]:
        """Records the sparse values that make `start`. Returns the inputs of `level` it adds to."""
        graph, waiting, inputs = level.graph, [start], []
        while waiting:
            atom = waiting.pop()
            if graph.is_zeros(atom):
                continue
            eqn = graph.maker(atom)
            source = None if eqn is None else eqn.source_info
            if not isinstance(atom, Var) or not graph.is_read_once(atom):
                raise Dense("it is combined with another array before it is read", source)
            if eqn is None:
                inputs.append(atom)
                continue
            step = Step.SCATTER if site_of(eqn) else _STEPS.get(eqn.primitive)
            operands = None if step is None else self._operands(level, eqn, atom, step)
            if step is None or operands is None:
                raise Dense(f"its gradient comes from {eqn.primitive.name}", source)
            self.found.append((level, atom, step))
            waiting += operands
        return inputs

    def _operands(self, level: Level, eqn: JaxprEqn, made: Var, step: Step) -> list[Atom] | None:
        """The operands of `eqn` that are sparse too, or None if `made` is dense."""
        after, before = type_of(made), type_of(eqn.invars[0])
        if step is Step.CONSTRUCT:
            return self._through_construct(level, eqn, eqn.outvars.index(made))
        if site := site_of(eqn):
            if reason := why_not_rows(site.job, site.types, self.rows):
                raise Dense(reason, eqn.source_info)
            self.has_lookup = True
            return [] if site.inputs.base is None else [site.inputs.base]
        if step is Step.ONE_ROW:
            self.has_lookup |= eqn.primitive is not ops.pad
            return [] if _writes_one_row_into_zeros(level.graph, eqn, self.rows) else None
        if step is Step.ADDITION:
            is_broadcast = any(type_of(atom).shape != after.shape for atom in eqn.invars)
            return None if is_broadcast else list(eqn.invars)
        if step is Step.SUM_OVER_DEVICES:
            is_plain = not eqn.params.get("axis_index_groups") and before.shape == after.shape
            return [eqn.invars[eqn.outvars.index(made)]] if is_plain else None
        keeps_rows = before.size == after.size and row_axis(before.shape, self.rows) is not None
        if step is Step.TRANSPOSE:
            keeps_rows &= eqn.params["permutation"][0] == 0 and after.shape[0] == self.rows
        is_reordered = eqn.primitive is ops.reshape and eqn.params["dimensions"] is not None
        changes_kind = (before.dtype.kind == "c") != (after.dtype.kind == "c")
        return [eqn.invars[0]] if keeps_rows and not is_reordered and not changes_kind else None

    def _through_construct(self, level: Level, eqn: JaxprEqn, result: int) -> list[Atom] | None:
        op, inner = eqn.primitive, level.inside(eqn)
        made, body = eqn.outvars[result], inner[0]
        if type_of(made).shape != type_of(body.results[result]).shape:
            raise Dense(f"a {op.name} divides it", eqn.source_info)
        reached = [
            each.inputs.index(var)
            for each in inner
            for var in self.back(each, each.results[result])
        ]
        if op is ops.scan:
            is_total = reached == [first_carry(eqn) + result]
            return [eqn.invars[reached[0]]] if is_total else None
        if op is ops.shard_map and any(eqn.params["out_specs"][result].partitions):
            return None
        return (
            None
            if reached and op in (ops.cond, ops.shard_map)
            else [eqn.invars[n] for n in reached]
        )


def _writes_one_row_into_zeros(graph: Graph, eqn: JaxprEqn, rows: int) -> bool:
    row, zeros = eqn.invars[:2] if eqn.primitive is ops.pad else eqn.invars[1::-1]
    shape, padding = type_of(eqn.outvars[0]).shape, eqn.params.get("padding_config", ())
    is_whole = shape[0] == rows and type_of(row).shape == (1, *shape[1:])
    is_shifted = any(any(sides) for sides in padding[1:]) or any(min(p) < 0 for p in padding)
    return is_whole and not is_shifted and graph.is_zeros(zeros)
