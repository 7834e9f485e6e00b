"""Detects an optimizer that accumulates gradients, to apply them at a later step.

Its program is as elementwise as momentum's. But the later step touches other rows, so what was
accumulated would never be applied. The sign is a step that stores the gradient without applying it.
Adam does that too while a schedule holds its rate at zero, but Adam never clears its state, and
does not count its steps modulo a period.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxgather._compat import ops
from jaxgather._compiler.graph import live
from jaxgather._tracing.sites import Atom, type_of

_FOLDED: dict[Primitive, Callable[..., Any]] = {
    **dict.fromkeys(ops.named("convert_element_type broadcast_in_dim pvary copy"), float),
    **{op: getattr(operator, op.name) for op in ops.named("add sub mul eq ne")},
    **{ops.not_: operator.not_, ops.and_: min, ops.or_: max},
}
_ABSORBING = {ops.mul: 0.0, ops.and_: 0.0, ops.or_: 1.0}

Reads = Callable[[Atom], set[Var]]


def accumulates_gradients(
    eqns: Sequence[JaxprEqn], gradient: Var, parameter: Atom, state: Sequence[tuple[Var, Atom]]
) -> bool:
    """Whether the step accumulates `gradient` for later.

    `parameter` is the value after the step, and `state` has each array's old and new value.
    """
    eqns = live(eqns, [parameter, *(new for _, new in state)])
    sources = {gradient, *(old for old, _ in state)}

    def only_storing(by_state: Reads, by_parameter: Reads) -> set[Var]:
        is_applied = gradient in by_parameter(parameter)
        return {old for old, new in state if gradient in by_state(new) and not is_applied}

    reads = _sources_read(eqns, sources, {}, set.union)
    applied_later = {old for old, _ in state if old in reads(parameter)}
    if only_storing(reads, reads) & applied_later:
        return True
    is_periodic = any(map(_is_modulo, eqns))
    stores, clears = set(), set()
    for assumed in _cases(eqns) if applied_later else ():
        # What a value depends on in some branch (`may`) and in every branch (`must`) of the
        # conditions that are not assumed.
        may, must = (
            _sources_read(eqns, sources, assumed, f) for f in (set.union, set.intersection)
        )
        if is_periodic and only_storing(may, may) & applied_later:
            return True
        stores |= only_storing(may, must)
        clears |= {old for old, new in state if old not in must(new)}
    return bool(stores & clears & applied_later)


def _is_modulo(eqn: JaxprEqn) -> bool:
    return eqn.primitive is ops.rem or (
        eqn.primitive is ops.jit and eqn.params["name"] == "remainder"
    )


def _cases(eqns: Sequence[JaxprEqn]) -> list[dict[Var, float]]:
    """The assumptions to try, each one value of a scalar condition, remainder or branch index."""
    counts = {x: 2 for eqn in eqns for x in eqn.outvars if type_of(x).dtype == np.bool_}
    for eqn in eqns:
        if _is_modulo(eqn):
            counts[eqn.outvars[0]] = 2
        if eqn.primitive is ops.select_n and isinstance(eqn.invars[0], Var):
            counts[eqn.invars[0]] = len(eqn.invars) - 1
    return [{x: n} for x, count in counts.items() if not type_of(x).shape for n in range(count)]


def _sources_read(
    eqns: Sequence[JaxprEqn],
    sources: set[Var],
    assumed: dict[Var, float],
    of_branches: Callable[..., set[Var]],
) -> Reads:
    """Which of the `sources` each value depends on, given the values of some scalars."""
    known, read = dict(assumed), {var: {var} for var in sources}

    def value_of(atom: Atom) -> float | None:
        if isinstance(atom, Var):
            return known.get(atom)
        return float(atom.val) if np.ndim(atom.val) == 0 and np.isrealobj(atom.val) else None

    def reads(atom: Atom) -> set[Var]:
        return read.get(atom, set()) if isinstance(atom, Var) and atom not in known else set()

    for eqn in eqns:
        op, operands = eqn.primitive, list(eqn.invars)
        values = list(map(value_of, operands))
        if op is ops.select_n and values[0] is not None:
            op, operands = ops.copy, [operands[1 + int(values[0])]]
            values = list(map(value_of, operands))
        if op in _ABSORBING and _ABSORBING[op] in values:
            known.setdefault(eqn.outvars[0], _ABSORBING[op])
        elif op in _FOLDED and None not in values:
            known.setdefault(eqn.outvars[0], float(_FOLDED[op](*values)))
        found = list(map(reads, operands))
        if op is ops.select_n and not found[0]:
            found = [of_branches(*found[1:])]
        # A scalar, such as a test for NaN, carries no row of the gradient.
        read.update({x: set().union(*found) for x in eqn.outvars if type_of(x).shape})
    return reads
