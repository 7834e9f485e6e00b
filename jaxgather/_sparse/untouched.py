"""What a value of the optimizer holds in the rows that the gradient does not touch.

A statistic over all rows can be computed from the touched ones if the rest are known. State and
parameters are assumed finite, and divisors non-zero, as the dense step also needs.
"""

import enum
from collections.abc import Iterable

from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Labelled
from jaxgather._compiler.primitives import Trait, has
from jaxgather._compiler.regions.axes import Link
from jaxgather._compiler.regions.find import Region
from jaxgather._tracing.sites import Atom


class Untouched(enum.IntEnum):
    ZERO = 0
    ALIKE = 1  # every such row holds the same
    UNKNOWN = 2


def untouched_rows(
    graph: Graph, eqns: Iterable[JaxprEqn], region: Region, gradient: Var
) -> dict[Var, Untouched]:
    """What the untouched rows hold, for each value that `eqns` make. Any other value is unknown."""
    found = {gradient: Untouched.ZERO}
    for eqn in eqns:
        link = region.link(eqn)
        if link is not None and not link.reducer:
            kind = result_of(graph, eqn, link, found)
            found.update(dict.fromkeys(eqn.outvars, kind))
    return found


def result_of(graph: Graph, eqn: JaxprEqn, link: Link, found: dict[Var, Untouched]) -> Untouched:
    """What the untouched rows of `eqn`'s result hold.

    For an equation that reduces over the rows, it is what each untouched row contributes.
    """

    def of(atom: Atom, axis: int | None) -> Untouched:
        if graph.constant(atom) == 0:
            return Untouched.ZERO
        if isinstance(atom, Var) and atom in found:
            return found[atom]
        is_alike = axis is None or axis not in graph.origin(Labelled.of(atom)).labels
        return Untouched.ALIKE if is_alike else Untouched.UNKNOWN

    kinds = list(map(of, eqn.invars, link.operands))
    is_zero = _keeps_zero(graph, eqn, [kind is Untouched.ZERO for kind in kinds])
    return Untouched.ZERO if is_zero else max(Untouched.ALIKE, *kinds)


def _keeps_zero(graph: Graph, eqn: JaxprEqn, zeros: list[bool]) -> bool:
    op = eqn.primitive

    def has_sign(n: int, sign: int) -> bool:
        value = graph.constant(eqn.invars[n])
        return zeros[n] or (value is not None and float(value) * sign > 0)

    if op in (ops.mul, ops.dot_general):
        return any(zeros)
    if op is ops.div or (op is ops.integer_pow and eqn.params["y"] > 0):
        return zeros[0]
    if op is ops.pow:
        return zeros[0] and not zeros[1] and has_sign(1, 1)
    if op is ops.select_n:
        return all(zeros[1:])
    if op in (ops.max, ops.min):
        return any(zeros) and all(has_sign(n, -1 if op is ops.max else 1) for n in (0, 1))
    if op is ops.clamp:
        return zeros[1] and has_sign(0, -1) and has_sign(2, 1)
    return has(eqn, Trait.KEEPS_ZERO) and all(zeros)
