"""Compiles a stage to one call of generated code. The equal stages of a model share that work."""

import functools
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgather._backends import llvm
from jaxgather._compat import ShapedArray
from jaxgather._compiler.cost import steps_of
from jaxgather._compiler.flow import GENERATED
from jaxgather._compiler.graph import program_of, renamed
from jaxgather._compiler.loops import emit
from jaxgather._compiler.loops.expressions import UnsupportedError
from jaxgather._compiler.loops.iterations import iteration_of
from jaxgather._compiler.loops.lift import Lifter
from jaxgather._compiler.loops.lookups import MOST_UNROLLED
from jaxgather._compiler.loops.nests import Nests
from jaxgather._compiler.loops.roots import Roots
from jaxgather._compiler.loops.schedule import Room
from jaxgather._compiler.loops.stages import Stage
from jaxgather._compiler.signatures import structure_of
from jaxgather._tracing.memo import once
from jaxgather._tracing.sites import Atom


class Compiled:
    """What is the same for equal stages."""

    def __init__(self, nests: Nests, operands: list[Atom]) -> None:
        self._nests, self.time = nests, nests.time
        self.scratch = [buffer.bytes for buffer in nests.scratch]
        self.main = max((nest.schedule for nest in nests.all), key=lambda x: x.time)
        positions = {id(atom): n for n, atom in enumerate(operands)}
        self.inputs = [positions[id(atom)] for atom in nests.inputs.values()]

    @functools.cached_property
    def code(self) -> llvm.Code:
        nests, inputs, results = self._nests, [*self._nests.inputs], [*self._nests.results]
        buffers = [*inputs, *results, *nests.scratch]
        return llvm.Code(
            emit.module(nests.all, buffers, llvm.processor()),
            tuple(nest.schedule.tasks for nest in nests.all),
            tuple(buffer.bytes for buffer in buffers),
            tuple((inputs.index(base), results.index(x)) for x, base in nests.in_place.items()),
        )


class Call(NamedTuple):
    compiled: Compiled
    inputs: list[Atom]
    results: list[Var]

    def equation(self, like: JaxprEqn, names: Mapping[Var, Var]) -> JaxprEqn:
        results = [names.get(var, var) for var in self.results]
        results += [Var(ShapedArray((size,), np.uint8)) for size in self.compiled.scratch]
        params = {"code": self.compiled.code, "types": tuple(var.aval for var in results)}
        return like.replace(renamed(names, self.inputs), results, GENERATED, params)


def call_for(
    stage: Stage, constants: Mapping[Var, np.ndarray], long_sums: Container[int], room: Room
) -> Call:
    """`long_sums` has the `id`s of the scatters whose sums must not drift."""
    operands = [atom for eqn in stage.eqns for atom in eqn.invars]
    makers = {var: eqn for eqn in stage.eqns for var in eqn.outvars if var not in stage.stored}
    for eqn in filter(steps_of, stage.eqns):
        makers |= {var: x for x in iteration_of(eqn).eqns for var in x.outvars}

    def roots(most_unrolled: int) -> Roots:
        return Roots(stage, Lifter(makers.get, constants), long_sums, most_unrolled)

    def faster_way() -> Compiled:
        """The short axes of the stores are unrolled, or they are loops too."""
        try:
            options = [roots(MOST_UNROLLED)]
        except UnsupportedError:  # too much code
            options = []
        options += [roots(1)] if all(x.has_unrolled for x in options) else []
        return Compiled(min((Nests(x, room) for x in options), key=lambda x: x.time), operands)

    program = program_of(stage.eqns, stage.roots)
    key = (
        structure_of(program),
        tuple(constants[var].tobytes() if var in constants else None for var in program.invars),
        tuple(
            (id(x) in long_sums, *((v in makers, v in stage.looped) for v in x.outvars))
            for x in stage.eqns
        ),
    )
    compiled = once((Compiled, key, room), faster_way)
    return Call(compiled, [operands[n] for n in compiled.inputs], stage.roots)
