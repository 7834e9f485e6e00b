"""Gradients of short rows are split among many threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgather as jg
from tests import engines, sanitized

pytestmark = [pytest.mark.toolchain, pytest.mark.kernels]

THREADS = np.array([1, 2, 4, 8, 16, 32, 64])
COUNT = 1_500_000


def spreads(size):
    rng = np.random.default_rng(0)
    ranks = (rng.zipf(1.2, COUNT) - 1) % size
    return {
        "uniform": rng.integers(0, size, COUNT),
        "Zipf, popular rows anywhere": rng.permutation(size)[ranks],
        "Zipf, sorted": np.sort(ranks),
        "one row": np.full(COUNT, size // 3),
    }


def busiest_threads_work(size, width, dtype, drawn, tmp_path):
    """For each array of indices, and each of `THREADS`."""

    def gradient(picks, dense):
        table = jax.ShapeDtypeStruct((size, width), dense.dtype)
        return jax.linear_transpose(lambda x: jg.take(x, picks, 0, implementation="ffi"), table)(
            dense
        )

    dense = np.random.default_rng(1).random((COUNT, width), np.float32).astype(jnp.dtype(dtype))
    with engines.using("cpu"), sanitized.recording(tmp_path / "calls"):
        compiled = jax.jit(gradient)
        for picks in drawn.values():
            jax.block_until_ready(compiled(np.int32(picks), dense))
    works = sanitized.work_of_busiest_thread(tmp_path / "calls", THREADS)
    (tmp_path / "calls").unlink()
    return dict(zip(drawn, np.array(works), strict=True))


def test_buckets_split_the_work_however_the_indices_crowd(tmp_path):
    works = busiest_threads_work(12_000_000, 1, "float32", spreads(12_000_000), tmp_path)
    for name, work in works.items():
        assert (work[1:] < 1.05 * work[:-1]).all(), f"{name}: more threads do worse, {work}"
        assert (work < 12 * work[0] / THREADS).all(), f"{name}: too little gain, {work}"
        assert (work < 2.25 * works["uniform"]).all(), f"{name}: crowding costs, {work}"


@pytest.mark.parametrize(
    ("size", "width", "dtype"), [(1_000_000, 1, "float32"), (100_000, 8, "bfloat16")]
)
def test_a_section_is_split_among_up_to_sixteen_threads(size, width, dtype, tmp_path):
    """Each of them still looks at every index, about a quarter of the work on one thread.

    So the gain ends near four, where buckets go on gaining. Crowded indices may all fall to one
    thread, and must then cost little more than with no threads.
    """
    works = busiest_threads_work(size, width, dtype, spreads(size), tmp_path)
    uniform = works["uniform"]
    assert (uniform[1:] < 1.05 * uniform[:-1]).all()
    assert (uniform[THREADS >= 16] < uniform[0] / 3).all()
    assert {name: work for name, work in works.items() if work.max() > 1.5 * work[0]} == {}
