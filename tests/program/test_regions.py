"""The table of axes: an equation on some entries of a link gives those entries of its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxgather._compiler.regions.axes import links_of
from jaxgather._compiler.regions.evaluate import bind_resized
from jaxgather._compiler.regions.find import LinkIndex
from jaxgather._tracing.binding import bind_equation
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.inlining import inlined

X = np.random.default_rng(0).normal(size=(6, 4, 5)).astype(np.float32)

# Each with the number of links of its last equation.
LAST = {
    "elementwise": (lambda x: x * x[:, :1], 3),
    "select": (lambda x: lax.select(True, x, -x), 3),
    "bits": (lambda x: lax.bitcast_convert_type(x, np.uint8), 3),
    "broadcast": (lambda x: lax.broadcast_in_dim(x[:, :1], (6, 3, 2, 5), (0, 1, 3)), 4),
    "transpose": (lambda x: x.transpose(2, 0, 1), 3),
    "merge": (lambda x: x.reshape(24, 5), 2),
    "split an axis": (lambda x: x.reshape(6, 2, 2, 5), 3),
    "squeeze": (lambda x: x[:, 0], 2),
    "sum": (lambda x: x.sum(1), 3),
    "argmax": (lambda x: x.argmax(1), 2),
    "dot": (lambda x: lax.dot_general(x, x[:, :3], (((2,), (2,)), ((0,), (0,)))), 4),
    "cumsum": (lambda x: lax.cumsum(x, 1), 2),
    "sort": (lambda x: lax.sort((x, -x), 0), 2),
    "top_k": (lambda x: lax.top_k(x, 5), 2),
    "rev": (lambda x: lax.rev(x, [2]), 2),
    "pad": (lambda x: lax.pad(x, 1.0, [(1, -1, 0), (0, 0, 0), (2, 0, 0)]), 1),
    "slice": (lambda x: x[1:, :, ::2], 1),
    "dynamic slice": (lambda x: lax.dynamic_slice(x, (1, 2, 0), (6, 2, 5)), 2),
    "update": (lambda x: lax.dynamic_update_slice(x, -x[:, :2], (0, 1, 0)), 2),
    "concatenate": (lambda x: lax.concatenate([x, -x], 1), 2),
    "split": (lambda x: lax.split(x, (1, 3), 1), 2),
    "gather": (lambda x: x[:, np.int32([[1, 0]])], 2),
    "along an axis": (lambda x: jnp.take_along_axis(x, x.argsort(1), 1, "clip"), 2),
    "scatter": (lambda x: x.at[:, :, np.int32([4, 4])].add(x[..., :2]), 2),
    "unknown": (jnp.fft.fft, 0),
}


def flat(fn):
    jaxpr = open_jaxpr(jax.make_jaxpr(fn)(X))
    return jaxpr.invars[0], *inlined(jaxpr)


@pytest.mark.parametrize("name", LAST)
def test_the_entries_along_a_link_are_independent(cpu, name):
    fn, count = LAST[name]
    program = jax.make_jaxpr(fn)(X)
    x, (eqns, _) = program.jaxpr.invars[0], inlined(open_jaxpr(program))
    values = {id(x): X, **dict(zip(map(id, program.jaxpr.constvars), program.consts, strict=True))}
    for eqn in eqns:
        operands = [a.val if hasattr(a, "val") else values[id(a)] for a in eqn.invars]
        results = bind_equation(eqn, operands)
        values.update(zip(map(id, eqn.outvars), results, strict=True))
    assert len(links_of(eqn)) == count
    for link in links_of(eqn):
        pairs = list(zip([*operands, *results], [*link.operands, *link.results], strict=True))
        length = min(array.shape[axis] for array, axis in pairs if axis is not None)
        order = np.array([1, 0, 1]) if not link.reducer else np.arange(length)[::-1]

        def picked(array, axis, length=length, order=order):
            return (
                array
                if axis is None
                else jnp.concatenate([jnp.split(array, length, axis)[n] for n in order], axis)
            )

        parts = [picked(*pair) for pair in pairs]
        found = bind_resized(
            eqn, parts[: len(operands)], {link: lambda n, a=length, b=order: n // a * len(b)}
        )
        for got, expected in zip(found, parts[len(operands) :], strict=True):
            assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


def test_a_region_reaches_back_to_what_joins_it_and_ends_at_a_reduction():
    x, eqns, (scaled, total) = flat(lambda x: ((x.T * jnp.arange(6.0)), x.sum(0)))
    region = LinkIndex(eqns).region([(x, 0)])
    (steps,) = (eqn.outvars[0] for eqn in eqns if eqn.primitive.name == "iota")
    assert (region.axes[scaled], region.axes[steps], total in region.axes) == (2, 0, False)
    assert region.link(eqns[-1]).reducer.name == "sum"


def test_an_equation_that_holds_the_axis_twice_mixes_it():
    x, eqns, _ = flat(lambda x: x[:, :1, 0] * x[:, :1, 0].T)
    assert LinkIndex(eqns).region([(x, 0)]).link(eqns[-1]) is None
