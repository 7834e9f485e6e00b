"""Every reducer of `segment_reduce` and `gather_reduce`, and `segment_softmax`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.experimental import checkify
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from tests import engines

RNG = np.random.default_rng(0)
COUNT, SLOTS = 6, 24
DATA = RNG.permutation(np.linspace(-2, 2, SLOTS * 6, dtype=np.float32)).reshape(SLOTS, 2, 3)
IDS = RNG.choice(np.int32([-1, 0, 0, 1, 3, 3, 5, COUNT]), SLOTS)
OFFSETS, MASK = np.int32([2, 7, 7, 8, 15, 15, 22]), RNG.random(SLOTS) < 0.8
IDS_OF_OFFSETS = np.searchsorted(OFFSETS, np.arange(SLOTS), "right") - 1
SEGMENTS = {
    "ids": ({"segment_ids": IDS, "num_segments": COUNT}, IDS),
    "false hint": ({"segment_ids": IDS, "num_segments": COUNT, "segments_are_sorted": True}, IDS),
    "offsets": ({"offsets": OFFSETS}, IDS_OF_OFFSETS),
}
# How JAX reduces the rows of one segment, and the value of an empty one.
DENSE = {
    "sum": (jnp.sum, 0),
    "mean": (jnp.mean, 0),
    "max": (jnp.max, 0),
    "min": (jnp.min, 0),
    "prod": (jnp.prod, 1),
    "logsumexp": (jax.nn.logsumexp, -np.inf),
    "argmax": (jnp.argmax, None),
    "argmin": (jnp.argmin, None),
}
SMOOTH = ["sum", "mean", "max", "min", "prod", "logsumexp", "softmax"]


def ours(name, data, **options):
    if name == "softmax":
        return jg.segment_softmax(data, **options)
    return jg.segment_reduce(data, reduce=name, **options)


def one_by_one(name, data, ids, count=COUNT):
    members = [np.flatnonzero(ids == s) for s in range(count)]
    if name == "softmax":
        shares = jnp.zeros(data.shape, jnp.result_type(data, float))
        for own in filter(len, members):
            shares = shares.at[own].set(jax.nn.softmax(data[own].astype(shares.dtype), 0))
        return shares
    fn, empty = DENSE[name]
    found = [fn(data[own], 0) if len(own) else None for own in members]
    if empty is None:
        found = [
            x if x is None else jnp.asarray(own)[x] for x, own in zip(found, members, strict=True)
        ]
    like = next(x for x in found if x is not None)
    filler = jnp.full_like(like, len(ids) if empty is None else empty)
    return jnp.stack([filler if x is None else x for x in found])


def with_gradient(fn, *args):
    result, backward = jax.vjp(fn, *args)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return [result]
    return [
        result,
        *backward(jnp.cos(jnp.arange(result.size, dtype=result.dtype)).reshape(result.shape)),
    ]


def assert_all_close(got, expected, tolerance=2e-5):
    for a, b in zip(got, expected, strict=True):
        assert a.shape == b.shape
        assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)


def run_on(engine, name, fn, *args):
    """Only the CPU has a kernel for products, so a GPU runs them as the default does."""
    if name == "prod" and engine.name not in ("cpu", "xla"):
        return jax.jit(functools.partial(fn, None))(*args)
    return engine.run(functools.partial(fn, engine.implementation), *args, indexes=True)


@pytest.mark.parametrize("given", SEGMENTS)
@pytest.mark.parametrize("name", [*DENSE, "softmax"])
def test_values_and_gradients_whatever_the_other_slots_hold(engine, name, given):
    segments, ids = SEGMENTS[given]
    ids = np.where(MASK, ids, -1)
    poisoned = np.where(((ids >= 0) & (ids < COUNT))[:, None, None], DATA, np.nan)

    def fn(implementation, data):
        call = functools.partial(ours, name, mask=MASK, implementation=implementation, **segments)
        return with_gradient(call, data)

    expected = jax.jit(lambda x: with_gradient(lambda x: one_by_one(name, x, ids), x))(DATA)
    assert_all_close(run_on(engine, name, fn, poisoned), expected)


@pytest.mark.parametrize("given", ["ids", "offsets", "bags"])
@pytest.mark.parametrize("name", ["prod", "logsumexp", "argmax", "argmin"])
def test_gathered_rows_with_a_weight_for_each_head(engine, name, given):
    picks, weights = RNG.permutation(SLOTS + 3)[:SLOTS], np.float32(RNG.normal(size=(SLOTS, 1, 3)))
    segments, ids = SEGMENTS.get(given, ({}, np.arange(SLOTS) // 4))
    ids, slots = np.where(MASK & (picks < SLOTS), ids, -1), (-1,) if segments else (COUNT, 4)

    def fn(implementation, *arrays):
        def call(table, weights):
            options = segments | {"mask": MASK.reshape(slots), "implementation": implementation}
            weights = weights.reshape(*slots, 1, 3)
            return jg.gather_reduce(table, picks.reshape(slots), weights, reduce=name, **options)

        return with_gradient(call, *arrays)

    def plain(table, weights):
        result = one_by_one(name, table[picks] * weights, ids)
        is_in_bag = "arg" in name and not segments
        return jnp.where(result == SLOTS, 4, result % 4) if is_in_bag else result

    expected = jax.jit(functools.partial(with_gradient, plain))(DATA, weights)
    assert_all_close(run_on(engine, name, fn, DATA, weights), expected)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "uint32", "int64", "uint64", "bfloat16", "float16"]
)
@pytest.mark.parametrize("name", [*DENSE, "softmax"])
def test_other_types(cpu, x64, name, dtype):
    dtype = jnp.dtype(dtype)
    is_extreme = dtype.kind in "iu" and name not in ("mean", "logsumexp", "softmax")
    low, high = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if is_extreme else (1, 9)
    data = RNG.integers(low, high, (SLOTS, 5), dtype if is_extreme else int).astype(dtype)
    got = cpu.run(lambda x: ours(name, x, implementation="ffi", **SEGMENTS["ids"][0]), data)
    floats = np.dtype(f"f{max(dtype.itemsize, 4)}") if dtype.kind in "iu" else dtype
    assert got.dtype == (np.int32 if "arg" in name else dtype if is_extreme else floats)
    expected = jax.jit(lambda x: one_by_one(name, x, IDS))(data if is_extreme else np.float64(data))
    exact = is_extreme or "arg" in name
    tolerance = (
        0 if exact else float(jnp.finfo(got.dtype).eps) * (0.5 if dtype.itemsize == 2 else 8)
    )
    check = (
        assert_array_equal
        if exact
        else functools.partial(assert_allclose, rtol=tolerance, atol=1e-7)
    )
    check(*(np.asarray(x) if exact else np.float64(x) for x in (got, expected.astype(got.dtype))))


@pytest.mark.kernels
@pytest.mark.parametrize("width", [1, 45])
@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_products_that_span_tasks(cpu, order, width):
    ids = order(np.where(RNG.random(90_001) < 0.4, 700, RNG.integers(0, 999, 90_001) * 2))
    data, expected = (
        RNG.integers(0, 50, (len(ids), width), np.int32) * 2 + 1,
        np.ones((2000, width), "i4"),
    )
    np.multiply.at(expected, ids, data)
    got = cpu.run(
        lambda x, i: jg.segment_reduce(x, i, 2000, reduce="prod", implementation="ffi"),
        data,
        np.int32(ids),
    )
    assert_array_equal(got, expected)


@pytest.mark.kernels
@pytest.mark.parametrize("implementation", [None, "ffi"])
@pytest.mark.parametrize("given", ["offsets", "sorted", "unsorted"])
@pytest.mark.parametrize("name", ["max", "min", "prod", "argmax"])
def test_many_scalars(cpu, name, given, implementation):
    ids = np.int32(np.where(RNG.random(90_001) < 0.3, 700, RNG.integers(-1, 3001, 90_001) * 2))
    ids = ids if given == "unsorted" else np.sort(ids)
    data = (
        RNG.choice(np.float32([-1, 1]), len(ids)) if name == "prod" else RNG.normal(size=len(ids))
    )
    data = np.float32(np.where(ids == 8, -np.inf, data))
    data[np.flatnonzero(ids == 10)[3:5]] = np.nan
    offsets = np.searchsorted(ids, np.arange(6001)).astype(np.int32)

    def fn(data, ids, offsets):
        segments = {"offsets": offsets} if given == "offsets" else {"segment_ids": ids}
        return ours(name, data, num_segments=6000, implementation=implementation, **segments)

    compiled = jax.jit(fn).lower(data, ids, offsets).compile()
    assert engines.has_own_code(compiled.as_text())
    expected = np.full(6000, {"prod": 1, "argmax": len(ids)}.get(name, 0), np.float32)
    for s in range(0, 6000, 2):
        if len(own := np.flatnonzero(ids == s)):
            found = getattr(np, name)(data[own])
            expected[s] = own[found] if name == "argmax" else found
    assert_array_equal(compiled(data, ids, offsets), expected)


def test_products_with_zeros_have_both_derivatives():
    data = np.float32([2, 3, 0, 5, 7, 0, 0, 4, 0, 0, 0, 6])
    ids = np.int32([0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 3])
    for derivative in (jax.jacrev, jax.hessian):
        got = jax.jit(derivative(lambda x: jg.segment_reduce(x, ids, 4, reduce="prod")))(data)
        assert_allclose(got, jax.jit(derivative(lambda x: one_by_one("prod", x, ids, 4)))(data))


@pytest.mark.parametrize(
    "factors",
    [[1e-20, 1e-20, 3], [1e30, -1e30, 2], [0, -np.inf, 2], [np.nan, 0, 2], [np.inf, -np.inf, 3]],
    ids=str,
)
def test_the_gradient_of_a_product_that_is_zero_or_not_finite(factors):
    data = np.float32(factors)
    with np.errstate(all="ignore"):
        expected = np.roll(data, 1) * np.roll(data, 2)
    found = jax.grad(lambda x: jg.segment_reduce(x, [0, 0, 0], 1, reduce="prod")[0])(data)
    assert_allclose(found, expected, 1e-6, 2e-38)  # XLA has no subnormal numbers


def test_the_gradient_of_long_products_beside_a_zero():
    """The mantissas of the first leave the range upwards, and those of the second downwards."""
    triples = [1.4, 1.4, 1 / 1.4**2], [0.72, 0.72, 1 / 0.72**2], [0.7] * 3, [-1.4, 1.4, 1 / 1.4**2]
    data = np.tile(np.float32(triples), 333)
    data[3, 5] = 0
    offsets = np.arange(5) * data.shape[1]
    total = jax.grad(lambda x: jg.segment_reduce(x, offsets=offsets, reduce="prod").sum())
    others = np.where(np.eye(data.shape[1]), 1, np.float64(data)[:, None]).prod(-1)
    assert_allclose(total(data.ravel()), others.ravel(), 1e-4, 2e-38)


@pytest.mark.parametrize("factors", [[1e-8, 2.1, 3.7], [3, 1e-20, 1e-6], [1e20, 0, 1e-20]], ids=str)
def test_the_hessian_of_a_product_with_small_factors(factors):
    a, b, c = data = np.float32(factors)
    fn = jax.hessian(lambda x: jg.segment_reduce(x, offsets=[0, 3], reduce="prod")[0])
    found, expected = jax.jit(fn)(data), np.float32([[0, c, b], [c, 0, a], [b, a, 0]])
    assert (abs(found - expected) <= 1e-6 * expected.max(1, keepdims=True)).all()


def test_a_third_derivative_is_right_or_nan():
    fn = jax.jacfwd(jax.hessian(lambda x: jg.segment_reduce(x, offsets=[0, 3], reduce="prod")[0]))
    fn, expected = jax.jit(fn), jax.jacfwd(jax.hessian(jnp.prod))(np.ones(3, np.float32))
    for factors in ([2, 4, 8], [2, 0, 8]):
        assert_allclose(fn(np.float32(factors)), expected, atol=1e-6)
    found = fn(np.float32([0, 0, 8]))
    assert_allclose(np.where(np.isnan(found), expected, found), expected, atol=1e-6)


def test_an_infinite_term_makes_its_whole_softmax_nan():
    found = jg.segment_softmax(np.float32([np.inf, 1, 100, 5]), offsets=[0, 3, 4])
    assert_array_equal(found, [np.nan, np.nan, np.nan, 1])


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_nan_wins_in_one_long_segment(implementation):
    data, options = np.ones(70_000, np.float32), {"implementation": implementation}
    data[0], data[35_000] = 2, np.nan
    options["segment_ids"] = np.zeros(len(data), np.int32)
    assert ours("argmax", data, **options).tolist() == [35_000]
    assert np.isnan(ours("min", data, **options)).all()


def test_complex_products():
    fn = functools.partial(ours, "prod", **SEGMENTS["ids"][0])
    data = DATA[:, 0] + 1j * DATA[:, 1]
    got, expected = (with_gradient(x, data) for x in (fn, lambda x: one_by_one("prod", x, IDS)))
    assert_allclose(np.concatenate(got), np.concatenate(expected), 1e-5, 1e-5)


@pytest.mark.parametrize("name", ["logsumexp", "softmax"])
def test_a_segment_that_is_all_minus_infinity(name):
    data, ids = np.float32([-np.inf, -np.inf, 1e30, -np.inf, 1e30]), [0, 0, 1, 1, 1]
    fn = functools.partial(ours, name, segment_ids=ids)
    result, gradient = with_gradient(fn, data)
    assert_allclose(result, [0, 0, 0.5, 0, 0.5] if name == "softmax" else [-np.inf, 1e30])
    assert np.isfinite(gradient).all()
    assert gradient[np.int32([0, 1, 3])].tolist() == [0, 0, 0]


@pytest.mark.parametrize("name", DENSE)
def test_the_value_of_an_empty_segment(name):
    usual = DENSE[name][1]
    assert ours(name, DATA[:0, 0, 0], offsets=[0, 0]).tolist() == [usual or 0]
    assert ours(name, DATA[:0, 0, 0], offsets=[0, 0], empty_value=7).tolist() == [7]
    for value in (0, -1):
        got = ours(name, DATA, offsets=OFFSETS, empty_value=value)
        is_empty = (np.diff(OFFSETS) == 0)[:, None, None]
        assert_array_equal(got, np.where(is_empty, value, ours(name, DATA, offsets=OFFSETS)))


@pytest.mark.slow
@pytest.mark.parametrize("given", ["ids", "offsets"])
@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives(x64, name, given):
    def fn(data):
        return jnp.maximum(ours(name, data, mask=MASK, **SEGMENTS[given][0]), -99)

    check_grads(jax.jit(fn), (jnp.float64(DATA[:, 0]),), order=2, eps=1e-6)


@pytest.mark.parametrize("mapped", [(1, None), (None, 0), (1, 0)])
@pytest.mark.parametrize("given", ["segment_ids", "offsets"])
@pytest.mark.parametrize("name", ["max", "prod", "argmin", "softmax"])
def test_vmap(name, given, mapped):
    both = np.stack([IDS, IDS[::-1]] if given == "segment_ids" else [OFFSETS, OFFSETS // 2])

    def fn(data, segments):
        return with_gradient(lambda x: ours(name, x, num_segments=COUNT, **{given: segments}), data)

    args = DATA if mapped[0] else DATA[:, 0], both if mapped[1] == 0 else both[0]
    each = [jax.jit(fn)(DATA[:, n * bool(mapped[0])], both[n * (mapped[1] == 0)]) for n in (0, 1)]
    expected = [np.stack(pair) for pair in zip(*each, strict=True)]
    assert_all_close(jax.jit(jax.vmap(fn, mapped))(*args), expected)


@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
@pytest.mark.parametrize("given", ["ids", "offsets"])
@pytest.mark.parametrize("name", [*DENSE, "softmax"])
def test_on_a_mesh(name, given, kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu"))

    def fn(data, ids, mask):
        segments = (
            {"segment_ids": ids, "num_segments": COUNT} if given == "ids" else SEGMENTS[given][0]
        )
        result = ours(name, data, mask=mask, **segments)
        loss = lambda x: jnp.tanh(ours(name, x, mask=mask, **segments)).sum()  # noqa: E731
        return [result] if "arg" in name else [result, jax.grad(loss)(data)]

    expected = jax.jit(fn)(DATA, IDS, MASK)
    with jax.set_mesh(mesh):
        args = jax.device_put((DATA, IDS, MASK), (jax.P("x", "y"), jax.P("x"), jax.P("x")))
        assert_all_close(jax.jit(fn)(*args), expected)


@pytest.mark.parametrize("chunk_bytes", [None, 1 << 16])
@pytest.mark.parametrize("name", [*DENSE, "softmax"])
def test_under_accelerate_with_computed_terms(name, chunk_bytes):
    table = np.float32(RNG.integers(-8, 9, (3000, 3))) / 8
    senders, receivers = RNG.integers(0, 3000, (2, 30_000), np.int32)

    def fn(table):
        def reduced(h):
            terms = -1 - jnp.abs(h[senders] * h[receivers]) / 16
            return ours(name, terms, segment_ids=receivers, num_segments=3001)

        return with_gradient(reduced, table)

    fast = jg.accelerate(fn, chunk_bytes=chunk_bytes)
    assert_all_close(jax.jit(fast)(table), jax.jit(fn)(table), 1e-4)


def test_an_extreme_of_weighted_rows_is_not_taken_chunk_by_chunk():
    senders, receivers = RNG.integers(0, 3000, (2, 60_000), np.int32)

    def fn(h):
        weights = jnp.exp(jnp.sin(h[senders] * h[receivers]).sum(1))
        segments = {"segment_ids": receivers, "num_segments": len(h)}
        return jg.gather_reduce(-h, senders, weights, reduce="max", **segments)

    table = np.float32(RNG.random((3000, 4)))
    assert_allclose(jax.jit(jg.accelerate(fn, chunk_bytes=1 << 16))(table), fn(table), 1e-5)


@pytest.mark.parametrize("name", [*DENSE, "softmax"])
def test_export_with_symbolic_shapes_and_checkify(name):
    def fn(data, ids):
        return ours(name, data, segment_ids=ids, num_segments=COUNT)

    (slots,), ids = jax.export.symbolic_shape("n"), np.arange(SLOTS, dtype=np.int32) % COUNT
    types = (
        jax.ShapeDtypeStruct((slots, 2, 3), np.float32),
        jax.ShapeDtypeStruct((slots,), np.int32),
    )
    assert_allclose(jax.export.export(jax.jit(fn))(*types).call(DATA, ids), fn(DATA, ids), 1e-5)
    assert checkify.checkify(fn, checkify.all_checks)(DATA, ids)[0].get() is None


@pytest.mark.parametrize("name", ["mean", "prod", "softmax"])
def test_checkify_reports_only_the_ids_that_count(name):
    def error(**options):
        fn = jax.value_and_grad(lambda x: ours(name, x, **options).sum())
        return checkify.checkify(fn, checkify.all_checks)(np.float32([1, 2, 3]))[0].get()

    padded = {"segment_ids": np.int32([0, 0, -1]), "num_segments": 2}
    assert error(offsets=np.int32([0, 2, 2, 3])) is None
    assert error(**padded, mask=np.array([True, True, False])) is None
    assert "index -1 is out of bounds" in error(**padded)


def test_a_sum_fuses_with_its_lookup(cpu):
    fn = jg.accelerate(lambda h, s, r: jg.segment_reduce(h[s], r, len(h), reduce="mean"))
    nodes, edges = (
        jax.ShapeDtypeStruct((2000, 256), np.float32),
        jax.ShapeDtypeStruct((200_000,), np.int32),
    )
    compiled = jax.jit(fn).lower(nodes, edges, edges).compile()
    assert engines.has_own_code(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 200_000 * 100


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jg.segment_reduce(DATA), ValueError, "pass segment_ids or offsets"),
        (lambda: jg.segment_reduce(DATA, IDS, reduce="amax"), ValueError, "one of 'sum'"),
        (lambda: jg.segment_reduce(DATA, IDS[1:]), ValueError, "one id for each of data"),
        (lambda: jg.segment_reduce(1.0, IDS), ValueError, "data needs an axis"),
        (lambda: jg.segment_reduce(DATA > 0, IDS), TypeError, "data must hold numbers"),
        (lambda: jg.segment_reduce(DATA, IDS, mask=DATA > 0), ValueError, "mask has shape"),
        (
            lambda: jg.segment_reduce(DATA, IDS, reduce="argmax", empty_value=0.5),
            ValueError,
            "int32",
        ),
        (lambda: jg.segment_softmax(DATA * 1j, IDS), TypeError, "a softmax needs real numbers"),
        (lambda: jax.jit(jg.segment_softmax)(DATA, IDS), TypeError, "num_segments is needed"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


# The numbers below are from the test suites of torch_scatter (by Matthias Fey, MIT licence) and of
# PyTorch (BSD licence). Where their slots lie on axis 1, ours is a `vmap`.
TORCH_SCATTER = [
    (
        [1, 3, 2, 4, 5, 6],
        [0, 1, 0, 1, 1, 3],
        {
            "sum": [3, 12, 0, 6],
            "prod": [2, 60, 1, 6],
            "mean": [1.5, 4, 0, 6],
            "min": [1, 3, 0, 6],
            "argmin": [0, 1, 6, 5],
            "max": [2, 5, 0, 6],
            "argmax": [2, 4, 6, 5],
        },
    ),
    (
        [[1, 2], [5, 6], [3, 4], [7, 8], [9, 10], [11, 12]],
        [0, 1, 0, 1, 1, 3],
        {
            "sum": [[4, 6], [21, 24], [0, 0], [11, 12]],
            "prod": [[3, 8], [315, 480], [1, 1], [11, 12]],
            "mean": [[2, 3], [7, 8], [0, 0], [11, 12]],
            "min": [[1, 2], [5, 6], [0, 0], [11, 12]],
            "argmin": [[0, 0], [1, 1], [6, 6], [5, 5]],
            "max": [[3, 4], [9, 10], [0, 0], [11, 12]],
            "argmax": [[2, 2], [4, 4], [6, 6], [5, 5]],
        },
    ),
    (
        [[1, 5, 3, 7, 9, 11], [2, 4, 8, 6, 10, 12]],
        [[0, 1, 0, 1, 1, 3], [0, 0, 1, 0, 1, 2]],
        {
            "sum": [[4, 21, 0, 11], [12, 18, 12, 0]],
            "prod": [[3, 315, 1, 11], [48, 80, 12, 1]],
            "mean": [[2, 7, 0, 11], [4, 9, 12, 0]],
            "min": [[1, 5, 0, 11], [2, 8, 12, 0]],
            "argmin": [[0, 1, 6, 5], [0, 2, 5, 6]],
            "max": [[3, 9, 0, 11], [6, 10, 12, 0]],
            "argmax": [[2, 4, 6, 5], [3, 4, 5, 6]],
        },
    ),
    (
        [[[1, 2], [5, 6], [3, 4]], [[10, 11], [7, 9], [12, 13]]],
        [[0, 1, 0], [2, 0, 2]],
        {
            "sum": [[[4, 6], [5, 6], [0, 0]], [[7, 9], [0, 0], [22, 24]]],
            "prod": [[[3, 8], [5, 6], [1, 1]], [[7, 9], [1, 1], [120, 143]]],
            "mean": [[[2, 3], [5, 6], [0, 0]], [[7, 9], [0, 0], [11, 12]]],
            "min": [[[1, 2], [5, 6], [0, 0]], [[7, 9], [0, 0], [10, 11]]],
            "argmin": [[[0, 0], [1, 1], [3, 3]], [[1, 1], [3, 3], [0, 0]]],
            "max": [[[3, 4], [5, 6], [0, 0]], [[7, 9], [0, 0], [12, 13]]],
            "argmax": [[[2, 2], [1, 1], [3, 3]], [[1, 1], [3, 3], [2, 2]]],
        },
    ),
    (
        [[1, 3, 5, 7, 9, 11], [2, 4, 6, 8, 10, 12]],
        [[0, 0, 1, 1, 1, 3], [0, 0, 0, 1, 1, 2]],
        {
            "sum": [[4, 21, 0, 11], [12, 18, 12, 0]],
            "prod": [[3, 315, 1, 11], [48, 80, 12, 1]],
            "mean": [[2, 7, 0, 11], [4, 9, 12, 0]],
            "min": [[1, 5, 0, 11], [2, 8, 12, 0]],
            "argmin": [[0, 2, 6, 5], [0, 3, 5, 6]],
            "max": [[3, 9, 0, 11], [6, 10, 12, 0]],
            "argmax": [[1, 4, 6, 5], [2, 4, 5, 6]],
        },
    ),
]


@pytest.mark.parametrize("name", TORCH_SCATTER[0][2])
@pytest.mark.parametrize(("data", "ids", "results"), TORCH_SCATTER)
def test_the_cases_of_torch_scatter(x64, data, ids, results, name):
    ids, expected = np.int32(ids), np.array(results[name])
    count = expected.shape[ids.ndim - 1]
    forms = {"segment_ids": ids}
    if (np.diff(ids) >= 0).all():
        forms["offsets"] = (ids[..., None] < np.arange(count + 1)).sum(-2)
    for given, segments in forms.items():

        def fn(x, s, given=given):
            return jg.segment_reduce(x, num_segments=count, reduce=name, **{given: s})

        call = jax.jit(lambda x, s=segments: (jax.vmap(fn) if ids.ndim > 1 else fn)(x, s))
        assert_array_equal(call(np.float64(data)), expected)
        assert_array_equal(call(np.int32(data)), expected)
        if "arg" not in name:
            check_grads(call, (jnp.float64(data),), order=1, modes=["rev"])


NAN = np.nan
# For segments of 1, 2, 3 and 0 slots: the result and the gradient of its sum.
PYTORCH = {
    "max": ([[1, 1], [NAN, NAN], [4, 3]], [[1, 1], [1, 0], [0, 1], [1, 0], [0, 0], [0, 1]]),
    "min": ([[1, 1], [NAN, NAN], [2, 1]], [[1, 1], [1, 0], [0, 1], [0, 1], [0, 0], [1, 0]]),
    "sum": ([[1, 1], [NAN, NAN], [9, 6]], [[1, 1]] * 6),
    "mean": ([[1, 1], [NAN, NAN], [3, 2]], [[1, 1], *[[1 / 2] * 2] * 2, *[[1 / 3] * 2] * 3]),
    "prod": ([[1, 1], [NAN, NAN], [24, 6]], [[1, 1], [3, NAN], [NAN, 1], [6, 6], [8, 3], [12, 2]]),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", PYTORCH)
def test_the_cases_of_pytorch(name, dtype):
    data = jnp.array([[1, 1], [NAN, 1], [3, NAN], [4, 1], [3, 2], [2, 3]], dtype)
    result, backward = jax.vjp(functools.partial(ours, name, offsets=[0, 1, 3, 6, 6]), data)
    assert_all_close(
        [result[:3], *backward(jnp.ones_like(result))], map(np.array, PYTORCH[name]), 1e-2
    )


def test_the_softmax_and_the_edge_values_of_torch_scatter():
    data, ids = (
        np.float32([0.2, 0, 0.2, -2.1, 3.2, 7, -1, -np.inf]),
        np.int32([0, 1, 0, 1, 1, 2, 4, 4]),
    )
    assert_allclose(jg.segment_softmax(data, ids), one_by_one("softmax", data, ids, 5), 1e-6)
    pairs = np.float32([*itertools.product([0, 1, -1e33, 1e33, NAN, -np.inf, np.inf], repeat=2)])
    got = jg.segment_reduce(pairs.ravel(), np.arange(pairs.size) // 2, reduce="logsumexp")
    assert_allclose(got, scipy.special.logsumexp(pairs, 1), 1e-6)
