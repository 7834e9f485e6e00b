"""`gather_reduce`, `gather_dot` and `segment_sum`, beyond what the random programs check."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from tests import engines, reference

RNG = np.random.default_rng(0)
TABLE = RNG.permutation(42).reshape(7, 2, 3).astype(np.float32)
PICKS = np.int32([3, 0, -1, 9, 2, 2, 5, 1])
IDS, OFFSETS = np.int32([0, 0, 0, 2, 2, 2, 3, 4]), np.int32([0, 3, 3, 6, 7])
WEIGHTS = np.float32([1, 2, -1, 3, 0.5, -2, 4, 1])


def by_ids(reduce):
    return lambda t, w, i, s, **k: jg.gather_reduce(
        t, i, w, reduce=reduce, segment_ids=s, num_segments=4, **k
    )


def by_offsets(reduce):
    return lambda t, w, i, s, **k: jg.gather_reduce(t, i, w, reduce=reduce, offsets=s, **k)


CALLS = {
    "sum by ids": (by_ids("sum"), IDS[::-1]),
    "mean by offsets": (by_offsets("mean"), OFFSETS),
    "max by ids": (by_ids("max"), IDS),
    "min by offsets": (by_offsets("min"), OFFSETS),
    "dots": (lambda t, w, i, s, **k: jg.gather_dot(t, i, w[:, None, None] * t[0], s, **k), IDS),
    "segment_sum": (lambda t, w, i, s, **k: jg.segment_sum(w[:, None] * t[0, 0], s, 4, **k), IDS),
}


@pytest.mark.parametrize("name", ["sum by ids", "mean by offsets", "max by ids", "dots"])
@pytest.mark.slow
def test_derivatives_of_any_order(cpu, x64, name):
    call, segments = CALLS[name]
    fn = functools.partial(call, i=PICKS, s=segments, implementation="ffi")
    args = jnp.float64(TABLE), jnp.float64(WEIGHTS)
    cpu.compile(jax.hessian(lambda t, w: (fn(t, w) ** 3).sum(), 1), *args)
    check_grads(jax.jit(fn), args, order=2, eps=1e-5)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize(
    ("segments", "is_empty"),
    [
        ({"segment_ids": IDS, "num_segments": 4}, [0, 1, 0, 1]),
        ({"offsets": OFFSETS}, [0, 1, 0, 1]),
        ({"indices": PICKS.reshape(8, 1)}, [0, 0, 0, 1, 0, 0, 1, 0]),
    ],
)
def test_the_value_of_a_segment_in_which_no_slot_counts(engine, reduce, segments, is_empty):
    def fn(table, **options):
        options |= {"indices": PICKS, **segments, "implementation": engine.implementation}
        mask = options["indices"] != 5
        return jg.gather_reduce(table, reduce=reduce, mask=mask, **options)

    expected = np.where(np.bool_(is_empty)[:, None, None], -np.inf, jax.jit(fn)(TABLE))
    filled = functools.partial(fn, empty_value=-np.inf)
    assert bool(engines.lowered_calls(filled, TABLE)) == (engine.name != "xla")
    assert_array_equal(jax.jit(filled)(TABLE), expected)
    assert_array_equal(*(jax.grad(lambda t, f=f: f(t).sum())(TABLE) for f in (filled, fn)))


def test_that_value_for_integers_and_with_no_slots():
    picks, none = np.int32([1]), np.zeros(0, np.int32)
    assert jg.gather_reduce(IDS + 5, picks, offsets=[0, 0, 1], empty_value=-1).tolist() == [-1, 5]
    assert jg.gather_reduce(WEIGHTS, none, offsets=[0, 0], empty_value=7).tolist() == [7]


@pytest.mark.parametrize(
    ("name", "mapped"),
    [
        ("sum by ids", (2, None, None, None)),
        ("mean by offsets", (None, None, 0, 0)),
        ("max by ids", (None, 0, 1, None)),
        ("min by offsets", (2, None, None, None)),
        ("dots", (None, None, 0, 0)),
        ("segment_sum", (None, 0, 1, None)),
    ],
)
@pytest.mark.slow
def test_vmap_with_gradients_inside_and_outside(engine, name, mapped):
    call, segments = CALLS[name]
    ours, plain = (
        functools.partial(call, implementation=k) for k in (engine.implementation, "xla")
    )
    first = TABLE, WEIGHTS, PICKS, segments
    second = [x if axis is None else x // 2 for x, axis in zip(first, mapped, strict=True)]
    triples = zip(first, second, mapped, strict=True)
    args = [a if axis is None else np.stack([a, b], axis) for a, b, axis in triples]

    def gradient(fn):
        return jax.grad(lambda *a: (fn(*a) ** 2).sum())

    def everything(*args):
        batched = jax.vmap(ours, mapped)
        return batched(*args), jax.vmap(gradient(ours), mapped)(*args), gradient(batched)(*args)

    values, inside, outside = engine.run(everything, *args, indexes=True)
    each = np.stack([jax.jit(gradient(plain))(*member) for member in (first, second)])
    assert_allclose(values, [plain(*first), plain(*second)], rtol=1e-6)
    assert_allclose(inside, each, rtol=1e-5)
    total = each.sum(0) if mapped[0] is None else np.moveaxis(each, 0, mapped[0])
    assert_allclose(outside, total, rtol=1e-5)


def test_a_nan_wins_and_the_first_of_equals_gets_the_gradient(engine):
    table = np.float32([[1, np.nan], [5, 2], [5, np.inf], [-np.inf, -np.inf]])

    def pooled(table, reduce):
        options = {"reduce": reduce, "implementation": engine.implementation}
        return jg.gather_reduce(table, [2, 1, 0, 3], offsets=[0, 3, 3, 4], **options)

    for reduce, first, rows in (("max", 5, [2, 0]), ("min", 1, [0, 0])):
        fn = functools.partial(pooled, reduce=reduce)
        expected = [[first, np.nan], [0, 0], [-np.inf, -np.inf]]
        assert_array_equal(engine.run(fn, table, indexes=True), expected)
        gradient = jax.jit(jax.grad(lambda t, fn=fn: fn(t)[0].sum()))(table)
        assert_array_equal(gradient, np.eye(4)[rows].T)


def test_a_slot_that_does_not_count_may_have_any_weight(engine):
    weights, mask = np.float32([np.nan, 2, np.nan, np.inf]), np.array([False, True, True, True])

    def mean(table):
        options = {"mask": mask, "implementation": engine.implementation}
        return by_ids("mean")(table, weights, [0, 1, 9, 0], [0, 0, 0, -1], **options)

    assert_array_equal(engine.run(mean, np.float32([3, 5])), [10, 0, 0, 0])


def test_segment_sum_is_that_of_jax():
    data, ids = np.arange(12).reshape(6, 2), np.int32([4, 0, -1, 4, 2, 7])
    for args in [
        (data, ids),
        (data, ids, 5),
        (data / 2, ids, 5),
        (data[:1], ids, 3),
        (data, ids, 1),
    ]:
        for options in ({}, {"mode": "clip"}, {"bucket_size": 2}):
            got, expected = jg.segment_sum(*args, **options), jax.ops.segment_sum(*args, **options)
            assert jax.typeof(got) == jax.typeof(expected)
            assert_array_equal(got, expected)


LONG = 1_000_000  # added in turn, so many equal terms are 0.9% off


def long_sums(options):
    rows = lax.ScatterDimensionNumbers((), (0,), (0,))
    return {
        "segment_sum": lambda x, s: jg.segment_sum(x, s, 100, **options)[1],
        "ids": lambda x, s: jg.gather_reduce(x, s, segment_ids=s, num_segments=100, **options)[1],
        "offsets": lambda x, s: jg.gather_reduce(x, s, offsets=[0, 0, LONG], **options)[1],
        "a bag": lambda x, s: jg.gather_sum(x, s, **options),
        "a hint": lambda x, s: jg.scatter_add(
            jnp.zeros(100), s[:, None], x, rows, indices_are_sorted=True, **options
        )[1],
        "a gradient": lambda x, s: jax.vjp(lambda t: jg.take(t, s, **options), x[:2])[1](x)[0][1],
    }


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("name", long_sums({}))
@pytest.mark.slow
def test_a_long_segment_is_summed_in_blocks(name, implementation):
    fn = long_sums({"implementation": implementation})[name]
    total = jax.jit(fn)(np.full(LONG, 1 / LONG, np.float32), np.ones(LONG, np.int32))
    assert abs(total - 1) < 1e-4


@pytest.mark.parametrize(("count", "hint"), [(2, False), (5000, True)])
def test_also_through_accelerate(cpu, count, hint):
    fn = jg.accelerate(lambda x, s: jax.ops.segment_sum(x, s, count, hint)[1])
    args = np.full(LONG, 1 / LONG, np.float32), np.ones(LONG, np.int32)
    compiled = jax.jit(fn).lower(*args).compile()
    assert engines.has_own_code(compiled.as_text())
    assert abs(compiled(*args) - 1) < 1e-4


@pytest.mark.parametrize("count", [3, 100_000])
@engines.without_generated_loops()
def test_also_a_hub_among_unsorted_ids(cpu, count):
    ids = np.where(RNG.random(LONG) < 0.5, 1, RNG.integers(2, count, LONG)).astype(np.int32)
    terms = np.full(LONG, 1 / np.sum(ids == 1), np.float32)
    assert abs(cpu.run(lambda x, s: jg.segment_sum(x, s, count)[1], terms, ids) - 1) < 1e-3


def graph(nodes, edges, kind):
    receivers = RNG.integers(0, nodes, edges)
    if "hub" in kind:
        receivers[RNG.random(edges) < 0.5] = nodes // 3
    if "empty" in kind:
        receivers = receivers // 100 * 100
    receivers = receivers if "unsorted" in kind else np.sort(receivers)
    return RNG.integers(0, nodes, edges, np.int32), np.int32(receivers)


def propagated(h, w, senders, receivers, reduce="sum", **options):
    """With its gradients."""

    def forward(h, w):
        segments = {"segment_ids": receivers, "num_segments": len(h)}
        return jg.gather_reduce(h, senders, w, reduce=reduce, **segments, **options)

    result, backward = jax.vjp(forward, h, w)
    return result, *backward(h)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["hub", "empty", "unsorted hub"])
@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", 1), ("float32", 52), ("bfloat16", 24), ("float32", 144)]
)
def test_graphs_that_span_tasks_tiles_and_chunks(native, kind, dtype, width):
    nodes, edges = (301, 3001) if native.name == "emulator" else (3001, 70001)
    senders, receivers = graph(nodes, edges, kind)
    h, w = (RNG.integers(-2, 3, shape).astype(float) for shape in ((nodes, width), edges))
    forward, by_h = np.zeros((2, nodes, width))
    np.add.at(forward, receivers, h[senders] * w[:, None])
    np.add.at(by_h, senders, h[receivers] * w[:, None])
    best = np.full((nodes, width), -np.inf)
    np.maximum.at(best, receivers, h[senders] * w[:, None])
    expected = forward, by_h, (h[senders] * h[receivers]).sum(1), np.where(np.isinf(best), 0, best)

    def everything(*args):
        options = {"segments_are_sorted": True, "implementation": "ffi"}
        return *propagated(*args, **options), propagated(*args, "max", **options)[0]

    results = native.run(everything, h.astype(dtype), w.astype(dtype), senders, receivers)
    for got, exact in zip(results, expected, strict=True):
        assert_array_equal(got, exact.astype(dtype))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("nodes", "edges", "width"),
    [(200_000, 90_000, 1), (50_000, 900_000, 3), (300_000, 2 * LONG, 1)],
)
def test_unsorted_tiny_rows_into_a_result_beyond_the_l2_cache(cpu, nodes, edges, width):
    """The first has no shares, the second several, and the third a workspace of over 32 MiB."""
    senders, receivers = graph(nodes, edges, "unsorted")
    h = np.float32(RNG.integers(-9, 9, (nodes, width)))
    expected = np.stack([np.bincount(receivers, column, nodes) for column in h[senders].T], 1)

    def both(h, senders, receivers):
        options = {"num_segments": nodes, "implementation": "ffi"}
        ragged = jg.gather_reduce(h, senders, segment_ids=receivers, **options)
        return ragged, jg.segment_sum(
            jg.take(h, senders, 0, implementation="ffi"), receivers, **options
        )

    for got in cpu.run(both, h, senders, receivers):
        assert_array_equal(got, expected)


@pytest.mark.kernels
def test_a_tile_with_more_shares_than_a_task_has_bytes():
    ids = RNG.integers(0, 4, 5000, np.int32)
    with engines.using("cpu/segments") as engine:
        call = functools.partial(jg.gather_reduce, num_segments=4, implementation="ffi")
        got = engine.run(lambda x, i: call(x, i, segment_ids=i), np.ones(4, np.float32), ids)
    assert_array_equal(got, np.bincount(ids))


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["hub", "unsorted", "unsorted hub"])
@pytest.mark.parametrize("width", [8, 160])
def test_the_bits_do_not_depend_on_the_threads(cpu, kind, width):
    senders, receivers = graph(5000, 150_000, kind)
    h, w = RNG.standard_normal((5000, width), np.float32), RNG.random(150_000, np.float32)

    def everything(h, w, senders, receivers):
        sums = jg.segment_sum(w, receivers, 5000)
        return sums, *propagated(h, w, senders, receivers, implementation="ffi")

    compiled, results = cpu.compile(everything, h, w, senders, receivers), []
    for count in (1, 2, 7):
        with engines.threads(count):
            results.append(jax.device_get(compiled(h, w, senders, receivers)))
    for got, first in zip([*results[1], *results[2]], results[0] * 2, strict=True):
        reference.assert_same_bits(got, first)


NODES, EDGES = (
    jax.ShapeDtypeStruct((2000, 256), np.float32),
    jax.ShapeDtypeStruct((200_000,), np.int32),
)


@pytest.mark.parametrize(
    "fn",
    [
        lambda h, i: propagated(h, i * 0.5, i, i // 2),
        lambda h, i: propagated(h, i * 0.5, i, i // 2, "mean"),
        lambda h, i: propagated(h, i * 0.5, i, i // 2, "max"),
        jax.grad(lambda h, i: (jg.gather_dot(h, i, h, i // 2) ** 2).sum()),
        lambda h, i: jax.vmap(jg.gather_dot, (None, 0, None, 0))(h, k := i.reshape(100, -1), h, k),
    ],
)
def test_no_row_is_stored_for_each_slot(cpu, fn):
    compiled = jax.jit(fn).lower(NODES, EDGES).compile()
    assert engines.native_calls(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 200_000 * 100


def test_on_cuda_the_default_is_repeatable_and_sorts_only_if_it_must():
    def lowered(fn):
        traced = jax.jit(fn).trace(np.ones((9, 4), np.float32), PICKS)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    if engines.platforms.NATIVE["cuda"].extension is None:
        pytest.skip("needs the CUDA extension")
    for fn, operations in (
        (lambda t, i: jg.gather_reduce(t, i, offsets=i), ["scatter"]),  # of each segment's start
        (lambda t, i: by_ids("sum")(t, None, i, i), ["sort"]),
        (lambda t, i: by_ids("sum")(t, None, i, i, segments_are_sorted=True), ["case", "sort"]),
        (lambda t, i: jg.segment_sum(t[:8], i, 4, True), ["case", "sort"]),
    ):
        assert engines.native_calls(text := lowered(fn))
        assert re.findall(r'"stablehlo\.(case|sort|scatter)"', text) == operations


@pytest.mark.parametrize("offsets", [[0, 5, 3, 8], [-1, 2, 8], [0, 2, 9]])
def test_mode_raise_reports_bad_offsets(offsets):
    call = functools.partial(jg.gather_reduce, TABLE, PICKS % 7, mode="raise")
    with pytest.raises(IndexError, match=r"offsets has -?\d at position .*between 0 and 8"):
        call(offsets=offsets)
    with pytest.raises(jax.errors.JaxRuntimeError, match="offsets has"):
        jax.block_until_ready(jax.jit(lambda o: call(offsets=o))(np.int32(offsets)))


def test_mode_raise_reports_only_the_indices_that_are_read():
    with pytest.raises(IndexError, match=r"index 9 at position \(3,\)"):
        by_offsets("sum")(TABLE, None, PICKS, OFFSETS, mode="raise")
    with pytest.raises(IndexError, match=r"index 9 at position \(3,\)"):
        jg.gather_dot(TABLE[:, 0], IDS, TABLE[:, 0], PICKS, mode="raise")
    assert by_offsets("sum")(TABLE, None, PICKS, [0, 3], mode="raise").shape == (1, 2, 3)
    assert by_ids("sum")(TABLE, None, PICKS, PICKS, mode="raise").shape == (4, 2, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"segment_ids": IDS, "offsets": OFFSETS}, ValueError, "segment_ids and offsets"),
        ({"segment_ids": IDS}, ValueError, "needs num_segments"),
        ({"num_segments": 3}, ValueError, "num_segments needs segment_ids"),
        ({"segment_ids": IDS, "num_segments": -1}, ValueError, "num_segments must not be neg"),
        ({"segment_ids": IDS, "num_segments": 2.5}, TypeError, "num_segments must be a static"),
        ({"segment_ids": IDS, "num_segments": 2**31}, ValueError, "num_segments.*limit"),
        ({"segment_ids": IDS[1:], "num_segments": 3}, ValueError, r"segment_ids has shape \(7,"),
        ({"segment_ids": WEIGHTS, "num_segments": 3}, TypeError, "segment_ids must have an int"),
        ({"offsets": []}, ValueError, "offsets must be a vector"),
        ({"offsets": OFFSETS, "num_segments": 5}, ValueError, "num_segments is 5.*holds 4"),
        ({"offsets": OFFSETS, "indices": PICKS[None]}, ValueError, "indices must have one axis"),
        ({"offsets": OFFSETS, "weights": WEIGHTS[1:]}, ValueError, "weights has shape"),
        ({"weights": WEIGHTS[:, None]}, ValueError, "weights has shape.*rank of table"),
        ({"weights": np.ones((8, 3, 1))}, ValueError, r"weights has shape.*\(8, 2, 3\)"),
        ({"empty_value": np.zeros(3)}, TypeError, "empty_value must be a static scalar"),
        ({"empty_value": "0"}, TypeError, "empty_value must be a static scalar"),
        ({"empty_value": 1j}, ValueError, "empty_value is 1j.*float32 cannot hold"),
        ({"table": PICKS, "empty_value": -np.inf}, ValueError, "empty_value is -inf.*int32"),
        ({"reduce": "median"}, ValueError, "reduce must be one of 'sum'"),
        ({"reduce": "max", "weights": 1j}, TypeError, "reduce='max' needs real numbers"),
    ],
)
def test_bad_arguments_of_gather_reduce(options, error, message):
    with pytest.raises(error, match=message):
        jg.gather_reduce(**{"table": TABLE, "indices": PICKS, **options})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jg.gather_dot(TABLE, PICKS, TABLE[:, 0], IDS), ValueError, "a and b must have"),
        (lambda: jg.gather_dot(TABLE, PICKS, TABLE, OFFSETS), ValueError, "a_indices and b_ind"),
        (lambda: jg.gather_dot(TABLE > 0, 0, TABLE > 0, 0), TypeError, "must hold numbers"),
        (lambda: jg.segment_sum(TABLE, IDS, 4), ValueError, "data has shape.*segment_ids"),
        (lambda: jax.jit(jg.segment_sum)(WEIGHTS, IDS), TypeError, "num_segments is needed"),
    ],
)
def test_bad_arguments_of_the_others(call, error, message):
    with pytest.raises(error, match=message):
        call()
