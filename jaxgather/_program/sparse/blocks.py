"""Runs the elementwise part of a function on one block of rows at a time."""

from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxgather._program.constructs import open_jaxpr
from jaxgather._program.graph import Graph, bind_equation, live
from jaxgather._program.inlining import inlined
from jaxgather._program.sites import Atom, type_of

_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("sqrt", "rsqrt", "square", "pow", "integer_pow", "exp", "log", "log1p", "tanh"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"),
    *("real", "imag", "conj", "convert_element_type", "copy"),
)


class ByBlocks:
    """`fn(arrays)` gives a result of the same shape for each of `arrays`.

    Its whole program is bound once, and XLA drops whatever blocks then make unnecessary.
    """

    def __init__(
        self, fn: Callable[[Sequence[jax.Array]], list[jax.Array]], arrays: Sequence[jax.Array]
    ) -> None:
        program = jax.make_jaxpr(fn)(arrays)
        jaxpr = open_jaxpr(program)
        eqns, self._results = inlined(jaxpr)
        self._graph, self._inputs = Graph(eqns, self._results), jaxpr.invars
        self._values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arrays], strict=True)
        )
        for eqn in self._graph.eqns:
            made = bind_equation(eqn, list(map(self._whole, eqn.invars)))
            self._values.update(zip(eqn.outvars, made, strict=True))
        self.whole_results = list(map(self._whole, self._results))

    def can_split(self, numbers: Sequence[int]) -> bool:
        """Whether each row of these arrays affects only the same row of their own results."""
        inside = self._eqns_by_block(numbers)
        made = {var for eqn in inside for var in eqn.outvars}
        own = {self._inputs[n] for n in numbers}
        needed = [a for eqn in inside for a in eqn.invars if isinstance(a, Var)]
        needed += [a for n in numbers if isinstance(a := self._results[n], Var)]
        whole: list[Atom] = [var for var in needed if var not in made and var not in own]
        whole += [atom for n, atom in enumerate(self._results) if n not in numbers]
        read = [*whole, *(atom for eqn in live(self._graph.eqns, whole) for atom in eqn.invars)]
        return own.isdisjoint(atom for atom in read if isinstance(atom, Var))

    def block_results(
        self, numbers: Sequence[int], blocks: Sequence[jax.Array], start: jax.Array
    ) -> list[jax.Array]:
        """Given the rows of these arrays from `start` on, the same rows of their results."""
        count, length = self._rows_of(numbers), len(blocks[0])
        values = {self._inputs[n]: block for n, block in zip(numbers, blocks, strict=True)}

        def part(atom: Atom) -> jax.Array:
            if isinstance(atom, Var) and atom in values:
                return values[atom]
            if type_of(atom).shape[:1] != (count,):
                return self._whole(atom)
            return lax.dynamic_slice_in_dim(self._whole(atom), start, length)

        for eqn in self._eqns_by_block(numbers):
            (var,), operands = eqn.outvars, list(map(part, eqn.invars))
            if eqn.primitive.name == "broadcast_in_dim":
                shape = (length, *type_of(var).shape[1:])
                values[var] = lax.full(shape, operands[0], type_of(var).dtype)
            else:
                (values[var],) = bind_equation(eqn, operands)
        return [part(self._results[n]) for n in numbers]

    def _whole(self, atom: Atom) -> jax.Array:
        return self._values[atom] if isinstance(atom, Var) else atom.val

    def _rows_of(self, numbers: Sequence[int]) -> int:
        return type_of(self._inputs[numbers[0]]).shape[0]

    def _eqns_by_block(self, numbers: Sequence[int]) -> list[JaxprEqn]:
        def is_by_row(eqn: JaxprEqn) -> bool:
            name = eqn.primitive.name
            is_fill = name == "broadcast_in_dim" and not type_of(eqn.invars[0]).shape
            is_elementwise = is_fill or name in _ELEMENTWISE
            return is_elementwise and type_of(eqn.outvars[0]).shape[:1] == (count,)

        count = self._rows_of(numbers)
        return live(list(filter(is_by_row, self._graph.eqns)), [self._results[n] for n in numbers])
