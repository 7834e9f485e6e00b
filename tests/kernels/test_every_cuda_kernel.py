"""Every CUDA kernel, and each way to sort for it, gives NumPy's result."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxgather as jg
from tests import engines, toolchain
from tests.draws import small_numbers
from tests.kernels.test_cuda_candidates import gradient_of, run_each

pytestmark = pytest.mark.kernels

RNG = np.random.default_rng(0)
TABLE, ROWS = (small_numbers(RNG, (n, 136), np.dtype("float32")) for n in (300, 1200))
PICKS, IDS = RNG.integers(0, 300, (2, 1200), np.int32)
BAGS, ALONG = PICKS.reshape(-1, 8), RNG.integers(0, 136, (300, 136), np.int32)


def by_id(combine, start, ids, terms):
    total = np.full((300, terms.shape[1]), start, np.float32)
    combine.at(total, ids, terms)
    return np.where(np.isinf(total), 0, total)


def by_line(ids, terms):
    return np.stack([np.bincount(i, x, 136) for i, x in zip(ids, terms, strict=True)])


def ragged(reduce):
    return lambda t, i, j: jg.gather_reduce(t, i, reduce=reduce, segment_ids=j, num_segments=300)


def rows(table, picks):
    return jg.take(table, picks, 0)


# The call, its arguments, NumPy's result, and the kernels that must be among those that run it.
CASES = {
    "rows": (
        rows,
        (TABLE, PICKS),
        TABLE[PICKS],
        {"aligned runs", "direct loads", "direct loads, eight in flight"},
    ),
    "odd rows": (rows, (TABLE[:, :77], PICKS), TABLE[PICKS, :77], {"shifted runs"}),
    "short rows": (
        rows,
        (TABLE[:, :8], PICKS),
        TABLE[PICKS, :8],
        {"direct loads, each index once"},
    ),
    "an axis": (
        jg.take_along_axis,
        (TABLE, ALONG),
        np.take_along_axis(TABLE, ALONG, 1),
        {"axis staged in shared memory"},
    ),
    "bags": (
        jg.gather_sum,
        (TABLE, BAGS),
        TABLE[BAGS].sum(1),
        {"bag sums", "bag sums, each index once"},
    ),
    "sums of rows": (
        gradient_of(rows, TABLE.shape, np.float32),
        (ROWS, PICKS),
        by_id(np.add, 0, PICKS, ROWS),
        {"sums over sorted rows", "atomic sums, merged in each warp"},
    ),
    "sums along an axis": (
        gradient_of(jg.take_along_axis, TABLE.shape, np.float32),
        (TABLE, ALONG),
        by_line(ALONG, TABLE),
        {"sums by line in shared memory"},
    ),
    "ragged sums": (
        ragged("sum"),
        (TABLE, PICKS, IDS),
        by_id(np.add, 0, IDS, TABLE[PICKS]),
        {"sums by segment"},
    ),
    "ragged maxima": (
        ragged("max"),
        (TABLE, PICKS, IDS),
        by_id(np.maximum, -np.inf, IDS, TABLE[PICKS]),
        {"sums by segment"},
    ),
    "dot products": (
        lambda t, i, j: jg.gather_dot(t, i, t, j),
        (TABLE, PICKS, IDS),
        (TABLE[PICKS] * TABLE[IDS]).sum(1),
        {"row dot products"},
    ),
}


@pytest.mark.parametrize("spec", engines.CUDA)
@pytest.mark.parametrize("name", CASES)
def test_each_kernel_agrees_with_numpy(name, spec):
    call, args, expected, kernels = CASES[name]
    with engines.using(spec):
        results = run_each(call, *args)
    assert kernels <= set(results)
    for kernel, result in jax.device_get(results).items():
        assert_array_equal(result, expected, kernel)


def test_those_are_all_the_cuda_kernels():
    source = (toolchain.ROOT / "kernels/cuda/tuning.h").read_text()
    declared = re.findall(r'^    "(.*)",$', source, re.MULTILINE)
    assert set(declared) == {kernel for *_, kernels in CASES.values() for kernel in kernels}
