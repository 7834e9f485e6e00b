"""Our custom derivatives survive in a `scan` that has been differentiated already."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxgather as jg
from tests import programs

RNG = np.random.default_rng(0)
TABLE, TANGENT = np.float32(RNG.uniform(0.5, 1.5, (2, 40, 8)))
TABLE[3, ::2] = 0
PICKS = RNG.permutation(40).reshape(10, 4).astype(np.int32)


def highest(table):
    return table[PICKS].max(1)


PAIRS = {
    "max": (lambda t: jg.gather_reduce(t, PICKS, reduce="max"), highest),
    "prod": (lambda t: jg.gather_reduce(t, PICKS, reduce="prod"), lambda t: t[PICKS].prod(1)),
    "fused max": (jg.accelerate(highest), highest),
}


@pytest.mark.parametrize("name", PAIRS)
def test_second_derivatives_through_a_scan(cpu, at_any_cost, name):
    def derivatives(fn):
        def loss(table, scale):
            return lax.map(lambda k: (fn(table * k) * scale) ** 2, jnp.float32([1, 2])).sum()

        def both(table):
            curvature = jax.jvp(lambda t: jax.grad(loss)(t, 1.5), [table], [TANGENT])[1]
            return jnp.stack([curvature, jax.grad(jax.grad(loss, 1))(table, 1.5)])

        return jax.jit(both)(TABLE)

    ours, plain = PAIRS[name]
    assert any(site.job.access.summed for site in programs.sites_in(ours, TABLE))
    assert_allclose(derivatives(ours), derivatives(plain), 1e-4, 1e-3)
