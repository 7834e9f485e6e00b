"""Gathers that are hidden in the primitives of sparse matrices and of linear solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, sparse
from jax.scipy.sparse import linalg
from numpy.testing import assert_allclose

import jaxgather as jg
from tests import engines, spellings
from tests.spellings import USES, summed, with_gradients

NODES, EDGES, WIDTH = 200, 8000, 64
P, S, R = spellings.arguments(NODES, EDGES, WIDTH)
ARGS = {"h": P["h"], "e": P["e"][:, 0]}, S, np.sort(R)
SHAPE = {"shape": (NODES, NODES)}

pytestmark = pytest.mark.usefixtures("cpu")


def offsets(r):
    return jnp.searchsorted(r, jnp.arange(NODES + 1)).astype(np.int32)


def bcoo(p, s, r):
    return sparse.BCOO((p["e"], jnp.stack([r, s], 1)), indices_sorted=True, **SHAPE)


def bcsr(p, s, r):
    return sparse.BCSR((p["e"], s, offsets(r)), **SHAPE)


PRODUCTS = {
    "BCOO": lambda p, s, r: bcoo(p, s, r) @ p["h"],
    "on the right": lambda p, s, r: p["h"].T @ bcoo(p, s, r),
    "mapped": lambda p, s, r: jax.vmap(bcoo(p, s, r).__matmul__)(p["h"].T),
    "padded": lambda p, s, r: bcoo(p, s + 20, r) @ p["h"],
    "BCSR": lambda p, s, r: bcsr(p, s, r) @ p["h"],
    "sampled": lambda p, s, r: sparse.bcoo_dot_general_sampled(
        p["h"], p["h"], jnp.stack([r, s], 1), dimension_numbers=(([1], [1]), ([], []))
    ),
    "COO": lambda p, s, r: sparse.COO((p["e"], r, s), rows_sorted=True, **SHAPE) @ p["h"],
    "CSR": lambda p, s, r: sparse.CSR((p["e"], s, offsets(r)), **SHAPE) @ p["h"],
}


def assert_native_and_right(fn, use):
    ours = jax.jit(USES[use](jg.accelerate, fn)).lower(*ARGS).compile()
    assert engines.native_calls(ours.as_text())
    expected = jax.jit(USES[use](lambda f: f, fn))(*ARGS)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-4), ours(*ARGS), expected)
    return ours


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_of_sparse_matrices_store_no_rows(name, use):
    ours = assert_native_and_right(PRODUCTS[name], use)
    if (name, use) != ("mapped", "grad inside"):  # JAX makes that gradient from dense matrices
        assert ours.memory_analysis().temp_size_in_bytes < EDGES * WIDTH * 4 / 2


def test_checkify_does_not_report_their_padding():
    checked = checkify.checkify(jg.accelerate(PRODUCTS["padded"]), checkify.index_checks)
    assert engines.lowered_calls(checked, *ARGS)
    assert jax.jit(checked)(*ARGS)[0].get() is None


def test_explain_reports_only_the_branch_of_its_platform():
    assert "not entered" not in jg.explain(jg.accelerate(PRODUCTS["COO"]), *ARGS)


def lowered(fn, platform):
    return jax.jit(fn).trace(*ARGS).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.filterwarnings("ignore::jax.experimental.sparse.CuSparseEfficiencyWarning")
@pytest.mark.parametrize("name", ["BCOO", "BCSR", "COO", "CSR"])
def test_cusparse_is_kept_where_jax_would_use_it(name):
    pytest.importorskip("jax_cuda13_plugin")
    jax.config.update("jax_bcoo_cusparse_lowering", True)
    jax.clear_caches()
    try:
        for platform, kept in (("cuda", True), ("cpu", False)):
            text = lowered(jg.accelerate(PRODUCTS[name]), platform)
            assert ("cusparse" in text, bool(engines.native_calls(text))) == (kept, not kept)
    finally:
        jax.config.update("jax_bcoo_cusparse_lowering", False)
        jax.clear_caches()


@pytest.mark.parametrize(("edges", "is_native"), [(EDGES, True), (50, False)])
def test_a_bcsr_matrix_times_a_vector_follows_its_offsets_unless_it_is_tiny(edges, is_native):
    def fn(p, s, r):
        return bcsr({"e": p["e"][:edges]}, s[:edges], r[-edges:]) @ p["h"][:, 0]

    text = lowered(jg.accelerate(fn), "cpu")
    assert bool(engines.native_calls(text)) == is_native
    assert ("cpu_csr_sparse_dense" in text) != is_native
    assert_allclose(jax.jit(jg.accelerate(fn))(*ARGS), fn(*ARGS), 1e-4, 1e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_columns_of_bcoos_indices_are_not_gathered(transposed):
    def fn(p, s, r):
        return jnp.transpose(p["h"]) @ bcoo(p, s, r) if transposed else bcoo(p, s, r) @ p["h"]

    args = jax.device_put(ARGS)
    with jax.transfer_guard("disallow"):  # so the planner runs nothing
        result = jax.jit(jg.accelerate(fn))(*args)
    assert "gather int32" not in jg.explain(jg.accelerate(fn), *ARGS)
    assert_allclose(result, fn(*ARGS), 1e-4, 1e-4)


def operator(p, s, r):
    """Symmetric and positive definite."""
    weights = jnp.tanh(p["e"])[:, None]
    return lambda x: 100 * x + summed(p, x[s] * weights, r) + summed(p, x[r] * weights, s)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("solver", [linalg.cg, linalg.bicgstab, linalg.gmres])
def test_jaxs_solvers(solver, use):
    def fn(p, s, r):
        return solver(operator(p, s, r), p["h"], maxiter=3 if solver is linalg.gmres else 12)[0]

    assert_native_and_right(fn, use)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_lineax(is_mapped, use):
    lineax = pytest.importorskip("lineax", exc_type=ImportError)

    def fn(p, s, r):
        def solve(b):
            matrix = lineax.FunctionLinearOperator(operator(p, s, r), jax.eval_shape(lambda: b))
            return lineax.linear_solve(matrix, b, lineax.BiCGStab(1e-5, 1e-5), throw=False).value

        return jax.vmap(solve)(jnp.stack([p["h"], -p["h"]])) if is_mapped else solve(p["h"])

    assert_native_and_right(fn, use)
    assert "left alone" not in jg.explain(jg.accelerate(with_gradients(fn)), *ARGS)
