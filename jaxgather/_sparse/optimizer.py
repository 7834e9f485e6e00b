"""Finds the part of an optimizer's step that goes row by row, or the reason that there is none.

The step was traced at the tables' true shapes, so labels by size and means over a leaf are right.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather._compiler.graph import Graph
from jaxgather._compiler.regions.find import LinkIndex, Region
from jaxgather._sparse import accumulation
from jaxgather._sparse.untouched import Untouched, result_of, untouched_rows
from jaxgather._tracing import wording
from jaxgather._tracing.sites import Atom, type_of


class Leaf(NamedTuple):
    """A parameter whose gradient is sparse, and the positions of both among the step's inputs."""

    name: str
    gradient: int
    parameter: int


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A parameter with a sparse gradient, and the state and the equations that share its rows."""

    leaf: Leaf
    length: int
    region: Region
    gradient: Var
    held: list[tuple[Var, Atom]]  # the parameter and its state, each before and after the step
    row_values: set[Var]  # the values that depend on `held` or the gradient, and still have rows
    eqns: list[JaxprEqn]  # the equations that read such a value
    untouched: dict[Var, Untouched]
    contributions: dict[Var, Untouched]  # what an untouched row adds to each reduction over rows

    def refuse(self, reason: str, eqn: JaxprEqn | None = None) -> NoReturn:
        where = "" if eqn is None else f" ({wording.source(eqn.source_info)})"
        raise ValueError(
            f"the optimizer's state and step for params{self.leaf.name} cannot be cut by rows, to "
            f"update only the touched ones, since {reason}{where}. Give this leaf another "
            "optimizer with optax.multi_transform, or call .todense() on its gradient"
        )


def tables_of(
    jaxpr: Jaxpr, graph: Graph, leaves: Sequence[Leaf], successors: Sequence[int | None]
) -> list[Table]:
    """A `Table` for each leaf. Raises `ValueError` if its step cannot run row by row.

    For each of the step's inputs, `successors` has the position of the result that replaces it.
    """
    constants = len(jaxpr.invars) - len(successors)
    inputs, results = jaxpr.invars[constants:], jaxpr.outvars
    after = {old: results[n] for old, n in zip(inputs, successors, strict=True) if n is not None}
    same = [
        (old, new)
        for old, new in after.items()
        if isinstance(new, Var) and type_of(old).shape == type_of(new).shape
    ]
    # Regions stop at values that depend only on constants and scalars, such as a mask of rows,
    # since several tables may share one.
    ends = {*jaxpr.invars[:constants], *(var for var in inputs if not type_of(var).shape)}
    for eqn in graph.eqns:
        if all(not isinstance(atom, Var) or atom in ends for atom in eqn.invars):
            ends.update(eqn.outvars)
    axes, tables = LinkIndex(graph.eqns, same), []
    for leaf in leaves:
        gradient, parameter = inputs[leaf.gradient], inputs[leaf.parameter]
        region = axes.region([(gradient, 0), (parameter, 0)], ends)
        own = [
            parameter,
            *(x for x in inputs if x in region.axes and x not in (gradient, parameter)),
        ]
        held = [(old, after[old]) for old in own if old in after]
        length = type_of(gradient).shape[0]
        table = Table(leaf, length, region, gradient, held, {gradient, *own}, [], {}, {})
        if len(held) < len(own):
            table.refuse(
                "it needs rows of another leaf's gradient, or of state that it does not return"
            )
        _follow_rows(table, graph)
        _check_results(table, results)
        if accumulation.accumulates_gradients(graph.eqns, gradient, held[0][1], held[1:]):
            table.refuse(
                "it saves gradients up for a later step, which touches other rows. Add the "
                "gradients of several batches with + before one update"
            )
        tables.append(table)
    return tables


def _follow_rows(table: Table, graph: Graph) -> None:
    region = table.region
    table.untouched.update(untouched_rows(graph, graph.eqns, region, table.gradient))
    for eqn in graph.eqns:
        if not any(isinstance(atom, Var) and atom in table.row_values for atom in eqn.invars):
            continue
        link, name = region.link(eqn), eqn.primitive.name
        if link is None or not _keeps_rows_apart(table, eqn):
            table.refuse(f"its {name} may mix the rows", eqn)
        table.eqns.append(eqn)
        if not link.reducer:
            table.row_values.update(eqn.outvars)
            continue
        kind = table.contributions[eqn.outvars[0]] = result_of(graph, eqn, link, table.untouched)
        if kind is Untouched.UNKNOWN:
            table.refuse(f"its {name} needs the parameter or the state of every row", eqn)


def _keeps_rows_apart(table: Table, eqn: JaxprEqn) -> bool:
    """False if an operand's rows are left out of the link, or a reshape joins several into one."""
    link = table.region.links[id(eqn)]
    for atom, axis in zip(
        (*eqn.invars, *eqn.outvars), (*link.operands, *link.results), strict=True
    ):
        has_rows = isinstance(atom, Var) and atom in table.row_values
        if has_rows if axis is None else type_of(atom).shape[axis] % table.length:
            return False
    return True


def _check_results(table: Table, results: Sequence[Atom]) -> None:
    axes = table.region.axes
    for old, new in table.held:
        shape = type_of(old).shape
        is_alike = type_of(new).shape == shape and (
            not isinstance(new, Var) or axes[new] == axes[old]
        )
        if not is_alike or shape[axes[old]] != table.length:
            table.refuse(f"an array of shape {shape} does not keep one place for each row")
    written = [new for _, new in table.held]
    for new in results:
        if isinstance(new, Var) and new in table.row_values and not any(new is x for x in written):
            table.refuse(f"the step adds an array of shape {type_of(new).shape} to it")
