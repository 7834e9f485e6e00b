"""`value_and_sparse_grad`: which leaves come out sparse, and that they equal `jax.grad`'s."""

import functools
import inspect
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from tests import engines

ROWS, BF16 = 97, jnp.bfloat16
RNG = np.random.default_rng(0)
TABLE = jnp.asarray(RNG.integers(-4, 5, (ROWS, 6)), np.float32)
PICKS = jnp.asarray(RNG.integers(0, 40, (5, 4)), np.int32)
WEIGHTS = jnp.asarray(RNG.integers(1, 4, (5, 4)), np.float32)
KEEP = PICKS % 3 != 0
IDS = jnp.asarray(RNG.integers(0, 3, 20), np.int32)


def squares(x):
    return (x.astype(np.float32) ** 2).sum()


def scanned(step, xs, **options):
    return lax.scan(lambda total, x: (total / 2 + step(x), None), 0.0, xs, **options)[0]


@jax.custom_vjp
def with_own_rule(t, i):
    return t[i]


with_own_rule.defvjp(
    lambda t, i: (t[i], i), lambda i, g: (jnp.zeros_like(TABLE).at[i].add(2 * g), None)
)

# Each touches the rows in PICKS.
LOOKUPS = {
    "x[i]": lambda t, i: t[i],
    "jnp.take": lambda t, i: jnp.take(t, i, 0),
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, i.reshape(-1, 1), 0),
    "mapped scalars": lambda t, i: jax.vmap(lambda k: t[k])(i.ravel()),
    "mapped slices": lambda t, i: jax.vmap(lambda k: lax.dynamic_index_in_dim(t, k))(i.ravel()),
    "negative": lambda t, i: t[i - ROWS],
    "twice": lambda t, i: t[i[:2]].sum(0) * t[i[2:]].sum(0),
    "mean": lambda t, i: t[i].mean(1),
    "weighted": lambda t, i: jnp.einsum("bkd,bk->bd", t[i], WEIGHTS),
    "where": lambda t, i: jnp.where(KEEP[..., None], t[i] * WEIGHTS[..., None], 0).sum(1),
    "messages": lambda t, i: jax.ops.segment_sum(t[i.ravel()], IDS, 3),
    "cast": lambda t, i: t.astype(BF16)[i],
    "heads": lambda t, i: t.reshape(ROWS, 2, 3).transpose(0, 2, 1)[i] * jnp.arange(2),
    "take": lambda t, i: jg.take(t, i + ROWS, 0, mode="wrap"),
    "index": lambda t, i: jg.index(t, i),
    "gather_sum": lambda t, i: jg.gather_sum(t, i, WEIGHTS),
    "gather_reduce": lambda t, i: jg.gather_reduce(t, i.ravel(), offsets=np.array([0, 3, 3, 20])),
    "weighted heads": lambda t, i: jg.gather_reduce(
        t.reshape(ROWS, 2, 3),
        i.ravel(),
        jnp.arange(60.0).reshape(20, 1, 3),
        segment_ids=IDS,
        num_segments=3,
    ),
    "gather_dot": lambda t, i: jg.gather_dot(t, i[:, :1], t, i[:, 1:]),
    "kinds": lambda t, i: (
        jg.gather_sum(t, i[:, :2], WEIGHTS[:, :2]) + t.astype(BF16)[i[:, 2:]].sum(1)
    ),
    "accelerated": jg.accelerate(lambda t, i: jax.ops.segment_sum(t[i.ravel()], IDS, 3)),
    "jit": lambda t, i: jax.jit(lambda t: jax.jit(lambda: t[i])())(t),
    "remat": lambda t, i: jax.checkpoint(lambda t: t[i] ** 2)(t),
    "custom_vjp": with_own_rule,
    "scan": lambda t, i: scanned(lambda k: squares(t[k].sum(0)), i, reverse=True),
    "scalars in a scan": lambda t, i: scanned(lambda k: squares(t[k]), i.ravel()),
    "scans and remat": lambda t, i: scanned(
        jax.checkpoint(
            lambda row: scanned(lambda k: squares(t.astype(BF16)[k]), row.reshape(2, 2))
        ),
        i,
    ),
    "fori_loop": lambda t, i: lax.fori_loop(
        0, 5, lambda k, c: c + jg.gather_dot(t, i[k], t, i[0]).sum(), 0.0
    ),
    "cond": lambda t, i: lax.cond(i[0, 0] >= 0, lambda: t[i].sum(0), lambda: t[i[0] + 50]),
}

DENSE = {
    "tied": (lambda t, i: t[i] @ t.T, "dot_general|transpose"),
    "scaled": (lambda t, i: (2 * t)[i], "mul"),
    "decayed": (lambda t, i: t[i].sum() + squares(t), "mul"),
    "columns": (lambda t, i: t[:, i % 6], "another axis"),
    "part of a row": (lambda t, i: t[i, :3], "parts of its rows"),
    "elements": (lambda t, i: t[i, i % 6], "parts of its rows"),
    "by column": (lambda t, i: jnp.take_along_axis(t, i[:1, :3].repeat(2, 1), 0), "parts of its"),
    "windows": (lambda t, i: lax.dynamic_slice_in_dim(t, i[0, 0], 2), "dynamic_update_slice"),
    "layer": (lambda t, i: t[3], "no gather"),
    "unused": (lambda t, i: i * 1.0, "no gather"),
    "scanned over": (lambda t, i: scanned(squares, t), "scan"),
    "carried": (lambda t, i: lax.scan(lambda t, k: (2 * t, t[k]), t, i)[1], "mul|scan"),
}


def assert_well_formed(gradient, table, most):
    assert isinstance(gradient, jg.SparseRows)
    indices, values = np.asarray(gradient.indices), np.asarray(gradient.values)
    used = indices[indices < len(table)]
    assert (gradient.shape, values.dtype) == (table.shape, table.dtype)
    assert values.shape == (len(indices), *table.shape[1:])
    assert len(indices) <= min(most, len(table))
    assert_array_equal(indices, [*np.unique(used), *[len(table)] * (len(indices) - len(used))])
    assert not values[len(used) :].any()
    return used


def both_gradients(lookup, *args):
    def loss(*args):
        return squares(lookup(*args))

    ours, plain = jg.value_and_sparse_grad(loss), jax.value_and_grad(loss)
    return jax.jit(lambda *args: (ours(*args), plain(*args)))(*args)


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_table_read_by_rows_gets_those_rows(name):
    (value, gradient), (expected_value, expected) = both_gradients(LOOKUPS[name], TABLE, PICKS)
    used = assert_well_formed(gradient, TABLE, 40 if name in ("fori_loop", "cond") else 20)
    assert_array_equal(used, np.unique(PICKS))
    tolerance = 1e-2 if name in ("kinds", "scans and remat") else 1e-5
    assert_allclose(gradient.todense(), expected, rtol=tolerance, atol=1e-5)
    assert_allclose(value, expected_value, rtol=1e-6)


@pytest.mark.parametrize("name", DENSE)
def test_any_other_leaf_is_dense_and_explain_says_why(name):
    lookup, reason = DENSE[name]
    ours, plain = both_gradients(lookup, TABLE, PICKS)
    assert_allclose(ours[1], plain[1], rtol=1e-6)
    gradient = jg.value_and_sparse_grad(lambda p, i: squares(lookup(p["w"], i)))
    listed = jg.explain(gradient, {"w": TABLE}, PICKS).split("of value_and_sparse_grad\n")[1]
    verdict, leaf = listed.splitlines()[:2]
    assert re.search(f"dense: .*({reason})", verdict)
    assert "['w']" in leaf


FLAT, OFFSETS = PICKS.ravel(), np.int32([0, 3, 3, 20])
ROW_NUMBERS = lax.GatherDimensionNumbers((1,), (0,), (0,))


def floats(*shape):
    return jnp.asarray(RNG.permutation(np.prod(shape)).reshape(shape) % 23 - 11, np.float32)


def reductions():
    segmented = {
        "bags": (PICKS, {}),
        "ids": (FLAT, {"segment_ids": IDS, "num_segments": 3}),
        "offsets": (FLAT, {"offsets": OFFSETS}),
    }
    for (name, (picks, options)), reduce in itertools.product(segmented.items(), REDUCTIONS):
        call = functools.partial(jg.gather_reduce, reduce=reduce, **options)
        for row in [(), (6,)]:
            yield (
                f"gather_reduce {reduce} by {name}, weights {row}",
                (lambda t, w, call=call, i=picks: call(t, i, w), TABLE, floats(*picks.shape, *row)),
            )


REDUCTIONS = ["sum", "mean", "max", "min", "prod", "logsumexp"]
# Each function with all its float arguments. Some tables have as many rows as there are slots.
EVERY_FUNCTION = {
    "gather": (lambda t: jg.gather(t, FLAT[:, None], ROW_NUMBERS, (1, 6)), TABLE),
    "take": (lambda t: jg.take(t, PICKS, 0), TABLE),
    "take_along_axis": (lambda t: jg.take_along_axis(t, PICKS[:, :1], 0), TABLE),
    "gather_elements": (lambda t: jg.gather_elements(t, PICKS, 0), TABLE),
    "gather_windows": (lambda t: jg.gather_windows(t, FLAT[:, None], (1, 6)), TABLE),
    "index": (lambda t: jg.index(t, PICKS), TABLE),
    "scatter_add": (
        lambda t, u: jg.scatter_add(t, FLAT[:, None], u, lax.ScatterDimensionNumbers(*ROW_NUMBERS)),
        TABLE,
        floats(20, 6),
    ),
    "segment_sum": (lambda x: jg.segment_sum(x, IDS, 3), floats(20, 6)),
    "segment_reduce": (lambda x: jg.segment_reduce(x, IDS, 3, reduce="mean"), floats(20, 6)),
    "segment_softmax": (lambda x: jg.segment_softmax(x, IDS, 3), floats(20, 6)),
    "gather_sum": (lambda t, w: jg.gather_sum(t, PICKS, w), TABLE, WEIGHTS),
    "gather_sum of one bag": (lambda t, w: jg.gather_sum(t, FLAT % 20, w), TABLE[:20], floats(20)),
    "gather_sum, shared weights": (lambda t, w: jg.gather_sum(t, PICKS, w), TABLE, floats(5, 1)),
    "gather_sum of scalars": (lambda t, w: jg.gather_sum(t, PICKS % 5, w), floats(5), WEIGHTS),
    "gather_dot": (lambda a, b: jg.gather_dot(a, FLAT, b, IDS), TABLE, floats(20, 6)),
    "accelerated bags": (
        jg.accelerate(lambda t, w: (t[PICKS] * w[..., None]).sum(1)),
        TABLE,
        WEIGHTS,
    ),
    "accelerated messages": (
        jg.accelerate(lambda t, w: jax.ops.segment_sum(t[FLAT] * w[:, None], IDS, 3)),
        TABLE,
        floats(20),
    ),
    **dict(reductions()),
}


@pytest.mark.parametrize("name", EVERY_FUNCTION)
def test_every_float_argument_of_every_function(name, at_any_cost):
    fn, *args = EVERY_FUNCTION[name]

    def both(*args):
        loss, every = lambda *a: squares(fn(*a)), tuple(range(len(args)))
        return jg.value_and_sparse_grad(loss, every)(*args)[1], jax.grad(loss, every)(*args)

    for got, expected in zip(*jax.jit(both)(*args), strict=True):
        dense = got.todense() if isinstance(got, jg.SparseRows) else got
        assert_allclose(dense, expected, rtol=1e-5, atol=1e-3)


def test_that_list_has_every_function():
    others = {"accelerate", "autotune", "explain", "sparse_update", "value_and_sparse_grad"}
    functions = {name for name in jg.__all__ if inspect.isfunction(getattr(jg, name))}
    assert functions - others <= {name.split()[0] for name in EVERY_FUNCTION}


@pytest.mark.parametrize("narrow", [BF16, np.float16, jnp.float8_e4m3fn])
def test_a_cast_of_the_gradient_is_applied(narrow):
    def loss(t):
        return (t.astype(narrow).astype(np.float32)[PICKS] * WEIGHTS[..., None] / 7).sum()

    gradient = jax.jit(jg.value_and_sparse_grad(loss))(TABLE)[1]
    assert_array_equal(assert_well_formed(gradient, TABLE, 20), np.unique(PICKS))
    assert_array_equal(gradient.todense(), jax.grad(loss)(TABLE))


@pytest.mark.parametrize("change", [lambda f: f, jg.accelerate], ids=["plain", "accelerated"])
def test_a_dropped_slot_with_an_infinite_weight_gives_nan_as_in_jax(change, at_any_cost):
    def loss(t, w):
        return jax.ops.segment_sum(t[FLAT] * w[:, None], IDS.at[3].set(9), 3).sum()

    weights = floats(20).at[3].set(np.inf)
    expected = jax.grad(loss)(TABLE, weights)
    assert np.isnan(expected).sum() == 6
    found = jax.jit(jg.value_and_sparse_grad(change(loss)))(TABLE, weights)[1]
    assert_array_equal(found.todense(), expected)


def test_explain_sees_into_a_step_that_was_compiled_before():
    step = jax.jit(jg.value_and_sparse_grad(lambda p: squares(p["table"][PICKS] @ p["w"])))
    params = {"table": TABLE, "w": TABLE[:6]}
    step(params)
    report = jg.explain(lambda p: step(p), params)
    assert "sum_distinct_rows" in report
    assert "sparse\n      ['table']:float32[97,6](up to 20 rows)" in report
    assert re.search(r"dense: .*\n +\['w'\]:float32\[6,6\]\(\S*test_sparse_grad.py:\d+\)", report)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_an_extreme_touches_the_rows_that_win(reduce):
    lookup = functools.partial(jg.gather_reduce, reduce=reduce, mask=KEEP)
    (_, gradient), (_, expected) = both_gradients(lookup, TABLE + 0.5, PICKS)
    used = assert_well_formed(gradient, TABLE, PICKS.size)
    assert set(np.flatnonzero(np.any(expected, 1))) <= set(used) <= set(np.asarray(PICKS[KEEP]))
    assert_array_equal(gradient.todense(), expected)


def test_a_constant_row_joins_a_lookup_and_a_frozen_table_has_none():
    def loss(table, frozen):
        return squares(table[PICKS] + table[90] + lax.stop_gradient(frozen)[PICKS])

    _, (gradient, frozen) = jax.jit(jg.value_and_sparse_grad(loss, (0, 1)))(TABLE, TABLE)
    assert_array_equal(assert_well_formed(gradient, TABLE, 21), [*np.unique(PICKS), 90])
    assert_array_equal(gradient.todense(), jax.grad(loss)(TABLE, TABLE))
    assert_well_formed(frozen, TABLE, 0)


@pytest.mark.kernels
def test_narrow_floats_are_added_in_float32(engine):
    def gradient(t, i):
        lookup = functools.partial(jg.take, axis=0, implementation=engine.implementation)
        return jg.value_and_sparse_grad(lambda t: lookup(t, i).astype(np.float32).sum())(t)[1]

    found = jax.jit(gradient)(TABLE.astype(BF16), jnp.full(2048, 7))
    assert (found.indices[0], found.values[0, 0]) == (7, 2048)


def test_the_bits_do_not_depend_on_the_threads(cpu):
    picks = jnp.asarray(50_000 * RNG.random((8192, 8)) ** 6, np.int32)
    table = jnp.asarray(RNG.normal(size=(50_000, 16)), np.float32)
    gradient = jax.jit(jg.value_and_sparse_grad(lambda t, i: jnp.sin(t[i].sum(1)).sum()))
    assert re.search(
        r"capacity = 50000 .*scatter_add|scatter_add.*capacity = 50000 ",
        gradient.lower(table, picks).as_text(),
    )
    found = []
    for count in (1, 2, 7):
        with engines.threads(count):
            found.append(np.asarray(gradient(table, picks)[1].values))
    assert_array_equal(found[0], found[1])
    assert_array_equal(found[0], found[2])


def test_arguments_and_auxiliary_results_eagerly():
    def loss(scale, params, bias, *, picks):
        rows = params["table"][picks] * params["gain"] + bias[picks][..., None]
        return scale * squares(rows), {"rows": rows, "label": "text", "count": 3}

    args = (2, {"table": TABLE, "gain": 1.5}, np.asarray(TABLE[:, 0]))
    (value, aux), gradients = jg.value_and_sparse_grad(loss, (1, -1), True)(*args, picks=PICKS)
    (expected, _), (params, bias) = jax.value_and_grad(
        lambda *a: (loss(*a, picks=PICKS)[0], 0), (1, 2), True
    )(*args)
    assert (value, aux["label"], aux["count"], aux["rows"].shape) == (
        expected,
        "text",
        3,
        (5, 4, 6),
    )
    assert_allclose(gradients[0]["table"].todense(), params["table"])
    assert_allclose(gradients[0]["gain"], params["gain"])
    assert_allclose(gradients[1].todense(), bias)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_constant_results_and_a_frozen_scalar(wrap):
    def loss(t, s):
        return squares(t[PICKS]) * jnp.take(lax.stop_gradient(s)[None], PICKS * 0).sum(), jnp.array(
            0.0
        )

    (_, aux), (rows, scalar) = wrap(jg.value_and_sparse_grad(loss, (0, 1), True))(
        TABLE, jnp.float32(2)
    )
    assert (aux, scalar) == (0, 0)
    assert_allclose(rows.todense(), jax.grad(loss, has_aux=True)(TABLE, jnp.float32(2))[0])


def test_under_vmap_and_a_second_derivative():
    def loss(t, i):
        return (t[i].sum(0) ** 3).sum()

    def ours(t, i):
        return jg.value_and_sparse_grad(loss)(t, i)[1].todense()

    def transformed(gradient):
        each = jax.vmap(gradient, (None, 0))
        return each(TABLE, PICKS), jax.grad(lambda t: squares(gradient(t, PICKS)))(TABLE)

    for got, expected in zip(
        *jax.jit(lambda: (transformed(ours), transformed(jax.grad(loss))))(), strict=True
    ):
        assert_allclose(got, expected, rtol=1e-5)


def test_no_lookups_at_all():
    _, gradient = jg.value_and_sparse_grad(lambda t: jg.take(t, PICKS[:0], 0).sum())(TABLE)
    assert_well_formed(gradient, TABLE, 0)
    assert_array_equal(gradient.todense(), 0 * TABLE)


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be a function"):
        jg.value_and_sparse_grad(TABLE)
    with pytest.raises(TypeError, match="argnums is 1, but the call has 1 positional argument;"):
        jg.value_and_sparse_grad(jnp.sum, 1)(TABLE)
    with pytest.raises(TypeError, match="real- or complex-valued inputs"):
        jg.value_and_sparse_grad(lambda i: TABLE[i].sum())(PICKS)
    with pytest.raises(TypeError, match="scalar-output"):
        jg.value_and_sparse_grad(lambda t: t[PICKS])(TABLE)
