"""Reads one element of an array as an expression, through the equations that make it."""

import math
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgather._compat import ops
from jaxgather._compiler.loops.elements import Element, Index, Rule, element_of
from jaxgather._compiler.loops.expressions import (
    Buffer,
    Expr,
    UnsupportedError,
    affine,
    constant,
    flat_index,
    load,
    pair,
    real_dtype,
)
from jaxgather._core.access import Shape
from jaxgather._tracing.sites import Atom, type_of

MOST_ELEMENTS = 12_000  # that one call may lift; they take about a second to compile

Result = TypeVar("Result")


def buffer_for(shape: Shape, dtype: np.dtype) -> Buffer:
    return Buffer(real_dtype(dtype), math.prod(shape) * (1 + (dtype.kind == "c")))


class Lifter:
    def __init__(
        self,
        maker: Callable[[Var], JaxprEqn | None],
        constants: Mapping[Var, np.ndarray],
    ) -> None:
        """A value with no `maker` is loaded from memory."""
        self._maker, self._constants = maker, constants
        self._known: dict[tuple[int, Index], Expr] = {}
        self._buffers: dict[int, Buffer] = {}  # by the `id` of the atom
        self.inputs: dict[Buffer, Atom] = {}

    def buffer(self, atom: Atom) -> Buffer:
        if id(atom) not in self._buffers:
            buffer = self._buffers[id(atom)] = buffer_for(type_of(atom).shape, type_of(atom).dtype)
            self.inputs[buffer] = atom
        return self._buffers[id(atom)]

    def reads(self, atom: Atom) -> bool:
        return id(atom) in self._buffers

    def maker(self, atom: Atom) -> JaxprEqn | None:
        return self._maker(atom) if isinstance(atom, Var) else None

    def element(self, atom: Atom, index: Index) -> Expr:
        return self.run(_first([(atom, index)]))

    def run(self, rule: Generator[list[Element], list[Expr], Result]) -> Result:
        try:
            wanted = next(rule)
            while True:
                wanted = rule.send(self._elements(wanted))
        except StopIteration as end:
            return end.value

    def _elements(self, wanted: list[Element]) -> list[Expr]:
        stack: list[tuple[Rule | None, tuple[int, Index], list[Element], list[Expr]]]
        stack = [(None, (0, ()), wanted, [])]
        while True:
            rule, key, wanted, found = stack[-1]
            if len(found) < len(wanted):
                atom, index = wanted[len(found)]
                if (known := self._known.get((id(atom), index))) is not None:
                    found.append(known)
                else:
                    stack.append((self._rule(atom, index), (id(atom), index), [], []))
                continue
            if rule is None:
                return found
            try:
                stack[-1] = rule, key, rule.send(found or None), []  # type: ignore[arg-type]
            except StopIteration as end:
                self._known[key] = end.value
                stack.pop()
                if len(self._known) > MOST_ELEMENTS:
                    raise UnsupportedError("its loops would take too long to compile") from None

    def _rule(self, atom: Atom, index: Index) -> Rule:
        eqn = self.maker(atom)
        if eqn is None:
            return self._loaded(atom, flat_index(index, type_of(atom).shape))
        # A reshape of what lies in memory needs no division.
        source = atom
        while (view := self.maker(source)) and _keeps_order(view):
            source = view.invars[0]
        if view is None:
            return self._loaded(source, flat_index(index, type_of(atom).shape))
        return (yield from element_of(eqn, eqn.outvars.index(atom), index))  # type: ignore[arg-type]

    def _loaded(self, atom: Atom, offset: Expr) -> Expr:
        dtype = type_of(atom).dtype
        known = atom.val if isinstance(atom, Literal) else self._constants.get(atom)
        if known is not None and offset.op == "constant":
            return constant(np.asarray(known, dtype).reshape(-1)[offset.low], dtype)
        if dtype.kind == "c":
            return pair(*(load(self.buffer(atom), affine([(offset, 2)], n)) for n in (0, 1)))
        return load(self.buffer(atom), offset)


def _keeps_order(eqn: JaxprEqn) -> bool:
    op = eqn.primitive
    return op is ops.squeeze or (op is ops.reshape and eqn.params["dimensions"] is None)


def _first(wanted: list[Element]) -> Rule:
    return (yield wanted)[0]
