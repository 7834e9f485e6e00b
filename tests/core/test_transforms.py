"""`jit`, `vmap`, `scan`, `remat` and derivatives of any order, on every function."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from tests import engines

NUMBERS = lax.GatherDimensionNumbers((0, 2), (), (1, 0))

# Each takes a [5, 4] operand, [3, 2] indices and a [3, 2] mask.
CALLS = {
    "gather": lambda x, i, m, **k: jg.gather(x, i, NUMBERS, (2, 3), mode="clip", mask=m[:, 0], **k),
    "take": lambda x, i, m, **k: jg.take(x, i, 1, fill_value=0, mask=m, **k),
    "take_along_axis": lambda x, i, m, **k: jg.take_along_axis(x[:3], i, 1, "clip", mask=m, **k),
    "gather_elements": lambda x, i, m, **k: jg.gather_elements(x, i, 1, fill_value=0, mask=m, **k),
    "gather_windows": lambda x, i, m, **k: jg.gather_windows(
        x, i, (2, 5), mode="edge", mask=m[:, 0], **k
    ),
    "index": lambda x, i, m, **k: jg.index(x, (i, i[0]), mode="clip", mask=m, **k),
    "gather_sum": lambda x, i, m, **k: jg.gather_sum(x, i, x[:3, :2], mask=m, **k),
    "scatter_add": lambda x, i, m, **k: jg.scatter_add(
        x,
        i,
        x[:2, :3, None] * x[0, :3],
        lax.ScatterDimensionNumbers(*NUMBERS),
        mode="clip",
        mask=m[:, 0],
        **k,
    ),
}

every_call = pytest.mark.parametrize("name", CALLS)


def inputs(*batch):
    rng = np.random.default_rng(0)
    return (
        rng.integers(-4, 5, (*batch, 5, 4)).astype(np.float32),
        rng.integers(-2, 6, (*batch, 3, 2), np.int32),
        rng.random((*batch, 3, 2)) < 0.8,
    )


@every_call
@pytest.mark.parametrize(
    "in_axes", [(0, 0, 0), (1, None, None), (None, 2, None), (None, None, 1), (2, 1, None)]
)
def test_vmap_is_one_call_and_equals_a_loop(engine, name, in_axes):
    call = functools.partial(CALLS[name], implementation=engine.implementation)
    stacked = inputs(3)
    args = [
        a[0] if axis is None else np.moveaxis(a, 0, axis)
        for a, axis in zip(stacked, in_axes, strict=True)
    ]
    looped = [
        CALLS[name](
            *(a[0 if axis is None else b] for a, axis in zip(stacked, in_axes, strict=True)),
            implementation="xla",
        )
        for b in range(3)
    ]
    mapped = jax.vmap(call, in_axes)
    assert_array_equal(engine.run(mapped, *args), looped)
    assert str(jax.make_jaxpr(mapped)(*args)).count("= jaxgather_") == 1


@pytest.mark.parametrize("name", ["take", "gather_windows", "gather_sum"])
def test_nested_vmap_copies_no_unmapped_input(cpu, at_any_cost, name):
    x = inputs()[0]
    call = jax.vmap(jax.vmap(CALLS[name], (None, 0, None)), (None, None, 0))
    args = x, inputs(6)[1], inputs(7)[2]
    (equation,) = (e for e in jax.make_jaxpr(call)(*args).eqns if "jaxgather" in e.primitive.name)
    assert max(var.aval.size for var in equation.invars) <= args[2].size
    assert_array_equal(cpu.run(call, *args)[4, 5], CALLS[name](x, args[1][5], args[2][4]))


def test_the_jaxpr_shows_the_dimension_numbers():
    (equation,) = jax.make_jaxpr(lambda x, i: jg.gather(x, i, NUMBERS, [2, 3]))(*inputs()[:2]).eqns
    assert (equation.params["dimension_numbers"], equation.params["slice_sizes"]) == (
        NUMBERS,
        (2, 3),
    )


@every_call
def test_eager_scan_and_disable_jit_agree(cpu, name):
    stacked = inputs(2)
    eager = [CALLS[name](*(a[b] for a in stacked)) for b in range(2)]
    scanned = functools.partial(lax.map, lambda a: CALLS[name](*a, implementation="ffi"))
    assert_array_equal(cpu.run(scanned, stacked), eager)
    with jax.disable_jit():
        assert_array_equal(scanned(stacked), eager)


@every_call
def test_derivatives_to_second_order(engine, name, x64):
    x, i, m = inputs()
    call = jax.jit(
        lambda x: jnp.sin(CALLS[name](x, i, m, implementation=engine.implementation) / 9)
    )
    check_grads(call, (x.astype(np.float64),), order=2)


@every_call
def test_a_hessian_through_vmap_scan_and_remat_stays_native(native, name):
    xs, i, m = inputs(2)

    def loss(x, implementation):
        @jax.checkpoint
        def step(total, selectors):
            return total + (
                CALLS[name](x, *selectors, implementation=implementation) ** 2
            ).sum(), None

        return lax.scan(step, 0.0, (i, m))[0]

    ours, theirs = (
        jax.vmap(jax.hessian(functools.partial(loss, implementation=k))) for k in ("ffi", "xla")
    )
    assert_array_equal(native.run(ours, xs), jax.jit(theirs)(xs))


@pytest.mark.parametrize(
    "name", [name for name in CALLS if name not in ("gather_sum", "scatter_add")]
)
def test_the_transpose_is_the_adjoint(engine, name):
    x, i, m = inputs()
    call = functools.partial(CALLS[name], i=i, m=m, implementation=engine.implementation)
    y = np.random.default_rng(1).integers(-4, 5, call(x).shape).astype(np.float32)
    transposed = jax.linear_transpose(call, x)
    assert np.vdot(call(x), y) == np.vdot(x, engine.run(transposed, y)[0])
    assert_array_equal(engine.run(jax.linear_transpose(transposed, y), (x,))[0], call(x))


@pytest.mark.parametrize(("before", "after"), list(itertools.product(range(5), range(3))))
def test_gathers_between_other_operations(cpu, before, after):
    x, i, _ = inputs()
    operand = [
        lambda x: jnp.tanh(x)[:3] * 2,
        lambda x: x.sum(0, keepdims=True),
        lambda x: jax.nn.softmax(x)[1:2],
        lambda x: x.T[:3],
        lambda x: lax.pad(x, 0.0, [(-2, -2, 0), (0, 0, 0)]),
    ][before]
    picks = [lambda i: i % 4, lambda i: i[:1] % 4, lambda i: i.argmax(0).reshape(1, 2)][after]

    def loss(x, take, **options):
        return (
            jax.nn.standardize(take(operand(x), picks(i), 1, **options).T).var()
            + take(operand(x), picks(i), 1, **options).sum()
        )

    ours = cpu.run(
        jax.value_and_grad(lambda x: loss(x, jg.take_along_axis, implementation="ffi")), x
    )
    for got, expected in zip(ours, jax.value_and_grad(loss)(x, jnp.take_along_axis), strict=True):
        assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_cross_entropy_with_an_ignored_label(engine):
    logits, labels = inputs()[0], np.int32([[3], [-100], [0], [-100], [2]])

    def loss(logits):
        picked = jg.take_along_axis(
            jax.nn.log_softmax(logits),
            labels,
            mask=labels >= 0,
            implementation=engine.implementation,
        )
        return -picked.sum()

    expected = (jax.nn.softmax(logits) - jax.nn.one_hot(labels[:, 0], 4)) * (labels >= 0)
    assert_allclose(engine.run(jax.grad(loss), logits), expected, atol=1e-6)


def test_a_broadcast_axis_is_not_expanded(cpu):
    for shapes in (((1, 500), (400, 300)), ((400, 500), (1, 300))):
        args = map(jax.ShapeDtypeStruct, shapes, (np.float32, np.int32))
        take = functools.partial(jg.take_along_axis, implementation="ffi")
        assert cpu.compile(take, *args).memory_analysis().temp_size_in_bytes == 0


def test_the_choice_carries_over_to_derivatives(cpu, at_any_cost):
    x, i, m = inputs()
    for implementation, expected in (("xla", set()), (None, {"reduce", "scatter_add", "dot"})):
        gradient = jax.value_and_grad(
            lambda x, k=implementation: CALLS["gather_sum"](x, i, m, implementation=k).sum()
        )
        assert set(engines.lowered_calls(jax.vmap(gradient), x[None])) == expected


def test_jet_needs_accelerate_outside_it(cpu, at_any_cost):
    from jax.experimental import jet

    def series(take, x):
        return jet.jet(
            lambda x: jnp.exp(take(x, np.int32([3, 0]), 0, mode="clip")), (x,), ((x, x),)
        )[1][1]

    x = inputs()[0]
    with pytest.raises(KeyError, match="jaxgather_gather"):
        series(jg.take, x)
    fast = jg.accelerate(functools.partial(series, jnp.take))
    assert "gather" in engines.lowered_calls(fast, x)
    assert_allclose(fast(x), series(jnp.take, x), rtol=1e-6)


@pytest.mark.slow
def test_sparsify_passes_only_dense_arrays(cpu):
    sparse = pytest.importorskip("jax.experimental.sparse")
    x, picks = inputs()[0], np.int32([3, 0])
    matrix = sparse.BCOO.fromdense(x)
    product = sparse.sparsify(lambda m, dense: m @ jg.take(dense, picks, 1))
    assert_array_equal(product(matrix, x.T), x @ x.T[:, picks])
    with pytest.raises(NotImplementedError, match="jaxgather_gather"):
        sparse.sparsify(lambda m: jg.take(m, picks, 0))(matrix)
    assert_array_equal(matrix[picks].todense(), x[picks])
