"""With `chunk_bytes`, work of any type runs in chunks, and nothing takes more memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ops import segment_sum

import jaxgather as jg
from benchmarks import deep
from benchmarks.deep import floats, integers
from tests import engines

pytestmark = pytest.mark.usefixtures("cpu")

EDGES, POINTS = 200_000, 4_000_000


def scratch(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile({"xla_backend_optimization_level": 0})
    return compiled.memory_analysis().temp_size_in_bytes


ENDS = {
    "sum": lambda x, h: x.sum(1),
    "sum of all": lambda x, h: x.sum(0),
    "maximum": lambda x, h: x.max(1),
    "vector": lambda x, h: x @ h[0],
    "matrix": lambda x, h: x @ h[:64, :4],
}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("dtype", ["complex64", "int32", "float32"])
def test_work_of_any_type_runs_in_chunks(dtype, end):
    def fn(h, p, q):
        apart = h[p] - h[q]
        return ENDS[end](apart * apart if dtype == "int32" else jnp.exp(apart), h)

    args = jax.ShapeDtypeStruct((1000, 64), dtype), integers(EDGES), integers(EDGES)
    assert (
        scratch(jg.accelerate(fn, chunk_bytes=2**20), *args) < 2.5 * 2**20 < scratch(fn, *args) / 9
    )


def binned(method):
    return lambda edges, x: jnp.zeros(18).at[jnp.searchsorted(edges, x, method=method)].add(x)


def cross_entropy(logits, labels):
    picked = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - picked).mean()


def differences(h, s, r):
    return (segment_sum(jnp.tanh(h[s] - h[r]), r, len(h)) ** 2).sum()


def bags(table, picks, w):
    return jnp.tanh(jnp.tanh(table[picks].sum(1) @ w) @ w).sum()


def narrow(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


PROGRAMS = {
    "an unrolled search": (binned("scan_unrolled"), floats(17), floats(POINTS)),
    "a search in a loop": (binned("scan"), floats(17), floats(POINTS)),
    "hoisting into a product": (
        lambda t, z, x: jnp.sin(t[z]) * x, floats(4, 16), integers(EDGES), floats(EDGES, 16)
    ),
    "hoisting of scalars": (
        lambda t, s, r: segment_sum(jnp.tanh(t[s]), r, 1000), floats(1000), *[integers(POINTS)] * 2
    ),
    "a kernel's workspace": (
        lambda x, r: segment_sum(x, r, 100_000), floats(POINTS), integers(POINTS)
    ),
    "a kernel's indices": (lambda t, i: t[i * 2 + 1], floats(POINTS, 16), integers(EDGES)),
    "messages of one number": (
        lambda h, s, r: segment_sum(h[s], r, len(h)), floats(100_000), *[integers(POINTS)] * 2
    ),
    "work in the result": (jax.grad(cross_entropy), floats(EDGES, 100), integers(EDGES)),
    "more nodes than edges": (jax.grad(differences), floats(1_000_000, 32), *[integers(EDGES)] * 2),
    "a large bfloat16 table": (bags, narrow(500_000, 64), integers(40_000, 2), narrow(64, 64)),
}  # fmt: skip


@pytest.mark.parametrize("chunk_bytes", [2**20, 2**24, 2**28])
@pytest.mark.parametrize("name", PROGRAMS)
def test_chunk_bytes_never_adds_memory(name, chunk_bytes):
    fn, *args = PROGRAMS[name]
    allowed = scratch(fn, *args) + 256  # for a loop's counters
    assert scratch(jg.accelerate(fn, chunk_bytes=chunk_bytes), *args) <= allowed


@engines.without_generated_loops()
def test_a_kernel_that_saves_memory_still_runs_and_explain_names_one_that_would_not():
    bounded = functools.partial(jg.accelerate, chunk_bytes=2**28)
    args = floats(100_000, 32), *[integers(EDGES)] * 2
    assert engines.lowered_calls(bounded(lambda h, s, r: segment_sum(h[s], r, len(h))), *args)
    fn, *args = PROGRAMS["a kernel's workspace"]
    assert engines.lowered_calls(jg.accelerate(fn, chunk_bytes=np.inf), *args)
    assert "the kernel would take more memory" in jg.explain(bounded(fn), *args)


def test_the_sums_of_many_layers_are_not_all_held_at_once():
    def needed(layers):
        loss, args = deep.graph_network(layers)
        return scratch(jg.accelerate(loss, chunk_bytes=2**20), *args)

    assert needed(8) < 1.25 * needed(2)
