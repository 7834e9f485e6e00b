"""Finds an optimizer that saves gradients up, to apply them at a later step.

Its program is as elementwise as momentum's. But the later step touches other rows, so what was
saved would never be applied. Two things give it away, each under some scalar condition: a step
stores the gradient and does not apply it, and a step clears what was stored.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgather._program.graph import live
from jaxgather._program.sites import Atom, type_of

_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("convert_element_type", "broadcast_in_dim", "pvary", "copy"), float),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne")},
    "not": operator.not_,
}


def defers(
    eqns: Sequence[JaxprEqn], gradient: Var, parameter: Atom, state: Sequence[tuple[Var, Atom]]
) -> bool:
    """`parameter` is the new one, and `state` has each array's old and new value."""
    eqns = live(eqns, [parameter, *(new for _, new in state)])
    scalars = (var for eqn in eqns for var in eqn.outvars if type_of(var).shape == ())
    conditions = [var for var in scalars if type_of(var).dtype == np.bool_] if state else []
    sources = {gradient, *(old for old, _ in state)}
    stores_only, clears = set(), set()
    for assumed in ({condition: value} for condition in conditions for value in (0.0, 1.0)):
        reads = _sources_read(eqns, sources, assumed)
        for old, new in state:
            if gradient in reads(new) and gradient not in reads(parameter):
                stores_only.add(old)
            if old not in reads(new):
                clears.add(old)
    reads = _sources_read(eqns, sources, {})
    is_applied = {old for old, new in state if old in reads(parameter) and old in reads(new)}
    return bool(stores_only & clears & is_applied)


def _sources_read(
    eqns: Sequence[JaxprEqn], sources: set[Var], assumed: dict[Var, float]
) -> Callable[[Atom], set[Var]]:
    """Which of the `sources` each value depends on, given the values of some conditions."""
    known, read = dict(assumed), {var: {var} for var in sources}

    def value_of(atom: Atom) -> float | None:
        if isinstance(atom, Var):
            return known.get(atom)
        return float(atom.val) if np.ndim(atom.val) == 0 and np.isrealobj(atom.val) else None

    def reads(atom: Atom) -> set[Var]:
        return read.get(atom, set()) if isinstance(atom, Var) and atom not in known else set()

    for eqn in eqns:
        name, operands = eqn.primitive.name, list(eqn.invars)
        values = list(map(value_of, operands))
        if name == "select_n" and values[0] is not None:
            name, operands = "copy", [operands[1 + int(values[0])]]
            values = list(map(value_of, operands))
        if name == "mul" and 0 in values:
            known.setdefault(eqn.outvars[0], 0.0)
        elif name in _FOLDED and None not in values:
            known.setdefault(eqn.outvars[0], float(_FOLDED[name](*values)))
        read.update(dict.fromkeys(eqn.outvars, set().union(*map(reads, operands))))
    return reads
