"""Random sparse gradients, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

import jaxgather as jg


def check_sparse_bags(draw, engine, draws=1):
    """The values are small integers, so every order of addition gives the same bits."""
    rng = np.random.default_rng(draw.getrandbits(32))
    rows, width = draw.choice([1, 5, 300, 70_000]), draw.choice([1, 3, 8, 36])
    shape = draw.choice([1, 7, 60]), draw.choice([1, 4, 9])
    dtype = np.dtype(draw.choice([np.float32, np.float32, jnp.bfloat16, np.float16, np.complex64]))
    is_weighted, skew = draw.random() < 0.5, draw.choice([1, 6])

    def inputs():
        picks = np.int32((rows + 2) * rng.random(shape) ** skew) - 1
        mask = rng.random(shape) < rng.choice([0, 0.7, 0.7, 1])
        weights = rng.integers(-1, 2, shape).astype(np.float32) if is_weighted else None
        return picks, mask, weights, rng.integers(-2, 3, (shape[0], width)).astype(np.float32)

    def gradient(table, picks, mask, weights, cotangent):
        def loss(table):
            options = {"wrap_negative_indices": False, "implementation": engine.implementation}
            sums = jg.gather_sum(table, picks, weights, mask=mask, **options)
            return (sums.real * cotangent).sum()

        return jg.value_and_sparse_grad(loss)(table)[1]

    table = jnp.zeros((rows, width), dtype)
    compiled = jax.jit(gradient).lower(table, *inputs()).compile()
    assert ("jaxgather_scatter_add_v2" in compiled.as_text()) == (engine.name != "xla")
    for _ in range(draws):
        picks, mask, weights, cotangent = args = inputs()
        found = compiled(table, *args)
        counts = mask & (picks >= 0) & (picks < rows)
        distinct, places = np.unique(picks[counts], return_inverse=True)
        terms = cotangent[:, None] * (np.ones(shape) if weights is None else weights)[..., None]
        sums = np.zeros((min(picks.size, rows), width))
        np.add.at(sums, places, terms[counts])
        assert_array_equal(found.indices, [*distinct, *[rows] * (len(sums) - len(distinct))])
        assert_array_equal(np.asarray(found.values), sums.astype(dtype))
