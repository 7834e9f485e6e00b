"""Runs a direct call as a loop that is made for its shape."""

import jax

from jaxgather._compiler.loops import generate
from jaxgather._compiler.loops.judge import Limits
from jaxgather._core import primitives
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._tracing.binding import run_equations, value_of
from jaxgather._tracing.memo import planning
from jaxgather._tracing.sites import site_of


@planning()
def in_loop(job: Job, inputs: Inputs[jax.Array]) -> jax.Array | None:
    """The job's result, or None if no loop can do it."""

    def alone(*arrays: jax.Array) -> jax.Array:
        return primitives.bind(job, with_roles(inputs.roles, arrays))

    program = jax.make_jaxpr(alone)(*inputs.flat).jaxpr
    eqns = generate.with_loops(program.eqns, program.outvars, {}, (), Limits(must_gain=False))
    if any(map(site_of, eqns)):
        return None
    values = run_equations(eqns, dict(zip(program.invars, inputs.flat, strict=True)))
    return value_of(values, program.outvars[0])
