"""Each of the planner's rules alone: what it makes, what it leaves, and that the values stay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun
from numpy.testing import assert_allclose, assert_array_equal

from jaxgather._compiler import planner
from jaxgather._compiler.graph import Graph, applied
from jaxgather._compiler.rewrite.form import indices, matches, simplify
from jaxgather._compiler.rewrite.form.select import select
from jaxgather._compiler.rewrite.hoisting import moves
from jaxgather._compiler.rewrite.hoisting.tables import Tables, hoist
from jaxgather._compiler.rewrite.rules import casts, gradients, loops, padding
from jaxgather._tracing import inlining
from jaxgather._tracing.sites import as_site
from tests import engines
from tests.programs import sites_in

RANDOM = np.random.default_rng(0)
T = RANDOM.integers(-3, 4, (7, 4)).astype(np.float32)
W = RANDOM.integers(-2, 3, (3, 5)).astype(np.float32)
# Some count from the end, and the last bag has one out of range.
I = np.int32([[0, 6, -1, 2, 2], [-7, 3, 3, 1, 5], [4, 9, 0, -2, 1]])  # noqa: E741
BF16 = jnp.bfloat16


@pytest.fixture(autouse=True)
def natively_on_cpu(cpu, at_any_cost):
    pass


def after(rules, fn, args=(T, I, W)):
    """`fn` with only these rules applied."""
    closed = jax.make_jaxpr(lambda *a: [fn(*a)])(*args)
    eqns, results = inlining.inlined(closed.jaxpr)
    passes = [rule for rule in rules if rule not in planner.RULES or rule is gradients.drop_zeros]
    eqns = applied(passes, list(map(as_site, eqns)), results)
    draft = Tables(Graph(eqns, results), results, [r for r in rules if r in planner.RULES])
    body = closed.jaxpr.replace(eqns=draft.program(), outvars=results)
    return lambda *a: jaxpr_as_fun(closed.replace(jaxpr=body))(*a)[0]


def checked_sites(rules, fn, args=(T, I, W)):
    """After running them natively, and comparing the result with JAX's."""
    ours = jax.jit(after(rules, fn, args))
    assert engines.lowered_calls(ours, *args)
    got, expected = ours(*args), jax.jit(fn)(*args)
    assert jax.typeof(got) == jax.typeof(expected)
    assert_allclose(np.float32(got), np.float32(expected), rtol=1e-6, atol=1e-6)
    return sites_in(ours, *args)


def take(t, i, **options):
    return jnp.take(t, i, axis=0, **options)


def zeros_plus(i, rows, dtype=np.float32):
    return jnp.zeros(T.shape, dtype).at[i].add(rows.astype(dtype))


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda t, i, w: t[i], [(3, 5, 1)]),
        (lambda t, i, w: t[i[:, :1], i[0] % 4], [(3, 1, 1), (1, 5, 1)]),
        (lambda t, i, w: t.at[i[:, 0], i[:, 1]].get(mode="fill"), [(3, 1), (3, 1)]),
        (lambda t, i, w: (lambda p: t[p[:, 1], p[:, 0]])(i[:, :2] + 0), [(3, 2)]),
        (lambda t, i, w: t[jnp.arange(3)[:, None], i], [(3, 5, 1)]),
        (lambda t, i, w: jnp.asarray(t).at[i[:, :1], i[0]].add(w), [(3, 1, 1), (1, 5, 1)]),
    ],
)
def test_index_arrays_reach_a_site_as_they_were_made(fn, shapes):
    (site,) = checked_sites([indices.unstack_indices], fn)
    assert [aval.shape for aval in site.types.indices] == shapes
    assert site.job.access.wrap_negative_indices


@pytest.mark.parametrize(("count", "batching"), [(7, (0,)), (5, (0,)), (9, ())])
def test_an_iota_becomes_a_batching_axis_if_it_stays_inside(count, batching):
    def fn(t, i, w):
        return t.at[jnp.arange(count), i.ravel()[:count]].get(mode="fill")

    (site,) = checked_sites([indices.unstack_indices], fn)
    assert site.job.access.dimension_numbers.operand_batching_dims == batching


def test_a_shift_by_another_size_is_not_taken_for_wrapping():
    def fn(t, i, w):
        return take(t, jnp.where(i < 0, i + 6, i), mode="clip")

    (site,) = checked_sites([indices.unstack_indices], fn)
    assert not site.job.access.wrap_negative_indices


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda t, i, w: t[i].sum(1), "gather_sum"),
        (lambda t, i, w: t[i].mean(0), "gather_sum"),
        (lambda t, i, w: take(t, i).sum((0, 1)), "gather_sum"),
        (lambda t, i, w: (take(t, i) * w[..., None]).sum(1), "gather_sum"),
        (lambda t, i, w: (take(t, i, fill_value=0) * w[..., None]).sum(1), "gather_sum"),
        (lambda t, i, w: jnp.where(i[..., None] < 7, take(t, i), 0).sum(1), "gather_sum"),
        (lambda t, i, w: jnp.einsum("bk,bkd->db", w, t[i]), "gather_sum"),
        (jax.vmap(lambda t, i, w: w @ take(t, i), (None, 0, 0)), "gather_sum"),
        (lambda t, i, w: t.astype(BF16)[i].sum(1), "gather_sum"),
        (lambda t, i, w: (take(t, i) * w[:, None, :4]).sum(-1), "gather_dot"),
        (lambda t, i, w: jnp.einsum("bkd,bd->bk", t[i], w[:, :4]), "gather_dot"),
        (lambda t, i, w: t[i].max(1), "gather_reduce"),
        (lambda t, i, w: jnp.sin(t[i]).sum(1), "gather"),
        (lambda t, i, w: (w[..., None] / (t + 5)[i]).sum(1), "gather"),
        (lambda t, i, w: take(t, i, fill_value=np.inf).sum(1), "gather"),
        (lambda t, i, w: t.astype(int)[i].sum(1), "gather"),
    ],
)
def test_sums_of_gathered_rows(fn, name):
    assert [site.job.name for site in checked_sites([select], fn)] == [name]


@pytest.mark.parametrize(
    ("spread", "dense"),
    [
        (lambda t, w: jnp.broadcast_to(t[:3, None], (3, 5, 4)), (3, 4)),
        (lambda t, w: t[:3, None] * w[..., None], (3, 4)),
        (lambda t, w: jnp.einsum("bd,bk->bkd", t[:3], w), (3, 4)),
        (lambda t, w: t[:3, None] + w[..., None], (3, 5, 4)),
    ],
)
def test_a_row_that_is_spread_over_a_bag_is_stored_once(spread, dense):
    (site,) = checked_sites([select], lambda t, i, w: zeros_plus(i, spread(t, w)))
    assert site.types.dense.shape == dense


@pytest.fixture
def hoisting():
    with engines.hoisting_at_any_size():
        yield


def with_a_row_for_each_slot(sites):
    """The names of the plain gathers and scatters that have one of 4 elements."""
    return [
        s.job.name for s in sites if not s.job.access.summed and s.job.access.gathered_size == 60
    ]


def test_a_function_of_a_row_moves_to_the_table(hoisting):
    sites = checked_sites([hoist], lambda t, i, w: jnp.sin(take(t, i) @ t[:4]).sum(-1))
    assert [site.job.shape for site in sites if site.job.only_copies] == [(9, 1, 4), (3, 5)]


@pytest.mark.parametrize(
    ("rule", "fn", "left"),
    [
        (moves.scatter_by_bin, lambda t, i, w: zeros_plus(i, jnp.ones((3, 5, 4))), []),
        (moves.scatter_by_bin, lambda t, i, w: zeros_plus(i, w[..., None] * t[i]), []),
        (moves.scatter_by_bin, lambda t, i, w: zeros_plus(i, w[..., None] @ t[:1]), []),
        (
            moves.scatter_by_bin,
            lambda t, i, w: zeros_plus(i, w[..., None] + t[i]),
            ["gather", "scatter_add"],
        ),
        (moves.contract_by_bin, lambda t, i, w: jnp.einsum("bk,bkd->d", w, t[i]), []),
        (moves.contract_by_bin, lambda t, i, w: jnp.einsum("bk,bkd->bd", w, t[i]), ["gather"]),
    ],
)
def test_slots_are_summed_before_a_linear_map(hoisting, rule, fn, left):
    assert with_a_row_for_each_slot(checked_sites([indices.unstack_indices, rule], fn)) == left


SIMPLIFIED = {
    simplify.subtract_by_adding: lambda t, i, w: jnp.asarray(t).at[i].subtract(t[i[::-1]]),
    simplify.split_blocks: lambda t, i, w: (
        jnp.concatenate([t[i], t[i[::-1]]], -1) @ jnp.tile(t[0], 2)
    ),
    simplify.split_scores: lambda t, i, w: (t[i] * t[0] + t[i[::-1]] * t[1]).sum(-1),
    simplify.regroup: lambda t, i, w: (t[i] * t[i[::-1]] * t[0]).sum(-1),
    matches.share_as_factor: lambda t, i, w: jax.grad(
        lambda t: (jax.ops.segment_max(t[i.ravel()], i.ravel()[::-1], 7) * t).sum()
    )(t),
}


@pytest.mark.parametrize("rule", SIMPLIFIED, ids=lambda rule: rule.__name__)
def test_each_simplification_keeps_the_values_and_lets_a_job_take_the_rows(hoisting, rule):
    def left(*rules):
        ours = jax.jit(
            after([gradients.drop_zeros, indices.unstack_indices, hoist, *rules], SIMPLIFIED[rule])
        )
        assert_allclose(ours(T, I, W), jax.jit(SIMPLIFIED[rule])(T, I, W), rtol=1e-6)
        return with_a_row_for_each_slot(sites_in(ours, T, I, W))

    left(rule)
    others = [each for each in SIMPLIFIED if each is not rule]
    assert left(rule, *others, select) == []
    assert left(*others, select) != []


def test_the_unread_columns_of_a_product_are_not_computed():
    def fn(t, i, w):
        return jnp.split(t @ t.T[:, :6], 2, 1)[1] + 0

    ours = after([gradients.drop_unread_columns], fn)
    assert_array_equal(ours(T, I, W), fn(T, I, W))
    assert "f32[7,6]" not in str(jax.make_jaxpr(ours)(T, I, W))


def test_rows_picked_under_vmap_are_summed_like_any_others():
    def fn(t, i, w):
        return jax.vmap(jax.vmap(lambda k: jnp.asarray(t)[k]))(i).sum(1)

    (site,) = checked_sites([indices.unstack_indices, select], fn)
    assert site.job.name == "gather_sum"


@pytest.mark.parametrize(
    ("messages", "is_fused"),
    [
        (lambda t, j, w: t[j], True),
        (lambda t, j, w: take(t, j), True),
        (lambda t, j, w: take(t, j, fill_value=0) * w[..., None], True),
        (lambda t, j, w: jnp.where(w[..., None] > 0, take(t, j) / 2, 0), True),
        (lambda t, j, w: jnp.einsum("bk,bkd->bkd", w, take(t, j, mode="clip")), True),
        (lambda t, j, w: t[j] * jnp.cos(t[j]), True),
        (lambda t, j, w: take(t, j, fill_value=2), False),
        (lambda t, j, w: jnp.sin(t[j]), False),
        (lambda t, j, w: t[j] + w[..., None], False),
        (lambda t, j, w: jnp.tile(t, 2)[j, :4], False),
    ],
)
def test_a_scatter_of_gathered_rows(messages, is_fused):
    def fn(t, i, w):
        return zeros_plus(i, messages(t, i[::-1], w))

    assert bool(checked_sites([select], fn)[-1].job.access.segments) == is_fused


@pytest.mark.parametrize(
    ("fn", "head_rank"),
    [
        (lambda t, i, w: (t[i] * t[i[::-1]]).sum(-1), 0),
        (lambda t, i, w: jnp.einsum("bkd,bkd->kb", take(t, i), take(t, i[::-1], fill_value=0)), 0),
        (lambda t, i, w: (t[i] * (w[..., None] > 0) * take(t, i[::-1])).mean((0, 2)), 0),
        (lambda t, i, w: (t[i] * w[..., None] * take(t, i[::-1])).mean((0, 2)), 0),
        (lambda t, i, w: (t.reshape(7, 2, 2)[i] * t.reshape(7, 2, 2)[i[::-1]]).sum(-1), 1),
        (lambda t, i, w: (t[i] * t[i[::-1]] * t[0]).sum(-1), None),
        (lambda t, i, w: (t[i] * t[i[::-1]]).sum(0), None),
    ],
)
def test_dot_products_of_two_lookups(fn, head_rank):
    ragged = checked_sites([select], fn)[-1].job.access.segments
    assert (ragged and ragged.head_rank) == head_rank


def test_a_cast_moves_from_the_table_to_its_rows():
    def fn(t, i, w):
        return take((t / 3).astype(BF16), i[2])

    (site,) = checked_sites([casts.gather_before_cast], fn)
    assert site.types.table.dtype == np.float32
    (site,) = checked_sites([casts.gather_before_cast], lambda t, i, w: t.astype(BF16)[i])
    assert site.types.table.dtype == BF16, "there are more rows than the table has"


def test_the_gradient_of_that_cast_is_made_in_the_wide_type():
    (site,) = checked_sites(
        [gradients.drop_zeros, casts.scatter_after_cast],
        lambda t, i, w: zeros_plus(i, w[..., None], BF16).astype(np.float32),
    )
    assert site.job.dtype == np.float32


@pytest.mark.parametrize(("fill", "has_base"), [(0.0, False), (-0.0, True), (1.0, True)])
def test_only_zeros_are_dropped(fill, has_base):
    def fn(t, i, w):
        return jnp.full(7, np.float32(fill)).at[i].add(w)

    (site,) = checked_sites([gradients.drop_zeros], fn)
    assert (site.inputs.base is not None) == has_base


def test_scatters_into_zeros_add_into_the_sum():
    def fn(t, i, w):
        return zeros_plus(i, w[..., None]) + t + zeros_plus(i[0], t[:5])

    rules = [gradients.drop_zeros, gradients.scatter_into_sum]
    assert [site.inputs.base is not None for site in checked_sites(rules, fn)] == [True, True]
    assert " add " not in str(jax.make_jaxpr(after(rules, fn))(T, I % 7, W)).split("scatter")[-1]


def test_a_scatter_that_is_also_read_elsewhere_stays_apart():
    def fn(t, i, w):
        return ((alone := zeros_plus(i, w[..., None])) + t) * alone

    (site,) = checked_sites([gradients.drop_zeros, gradients.scatter_into_sum], fn)
    assert site.inputs.base is None


@pytest.mark.parametrize("rows", [2, 4000], ids=["widened", "joined"])
def test_a_chain_of_narrow_scatters_is_rounded_once(rows):
    def fn(table, i):
        for _ in range(8):
            table = table.at[i].add(jnp.full((2, 4), 0.25, BF16))
        return table

    args = jnp.full((rows, 4), 256, BF16), np.int32([1, 1])
    ours = after([gradients.join_scatters], fn, args)
    assert (fn(*args)[1, 0], jax.jit(ours)(*args)[1, 0]) == (256, 260)


@pytest.mark.parametrize("rows", [2, 4000], ids=["widened", "stacked"])
def test_the_gradient_of_a_lookup_in_a_scan_is_rounded_once(rows):
    def loss(table, tokens):
        return lax.map(lambda i: table[i].astype(np.float32).sum(), tokens).sum()

    args = jnp.ones((rows, 4), BF16), np.ones((500, 2), np.int32)
    ours = after([loops.round_after_scan], jax.grad(loss), args)
    assert engines.lowered_calls(ours, *args) == ["scatter_add"]
    assert jax.grad(loss)(*args)[1, 0] <= 512
    assert_array_equal(jax.jit(ours)(*args)[:2, 0], [0, 1000])


def test_a_table_that_a_scan_also_reads_is_rounded_at_each_step():
    def fn(table, tokens):
        return lax.scan(lambda t, i: (t.at[i].add(t[i] / 256), None), table, tokens)[0]

    args = jnp.ones((4, 4), BF16), np.ones((50, 1), np.int32)
    assert_array_equal(after([loops.round_after_scan], fn, args)(*args), fn(*args))


def crops(widths, window=(3, 2, 2), **options):
    def crop(image, start):
        return lax.dynamic_slice(jnp.pad(image, widths, **options), (*start, 0), window)

    return jax.vmap(crop)


IMAGES = RANDOM.integers(-9, 9, (12, 9, 8, 2)).astype(np.float32)
STARTS = np.int32([*RANDOM.integers(-14, 16, (10, 2)), [2**31 - 1, 0], [0, -(2**31)]])


@pytest.mark.parametrize("widths", [((2, 3), (4, 0), (0, 0)), ((0, 0), (1, 5), (0, 0))])
def test_few_windows_of_a_padded_table_need_no_copy(widths):
    fn, args = crops(widths, constant_values=7), (IMAGES, STARTS)
    (site,) = checked_sites([padding.gather_before_pad], fn, args)
    assert site.job.access.table_shape == IMAGES.shape
    both = after([padding.gather_before_pad], fn, args), fn
    assert_array_equal(*(jax.grad(lambda x, f=f: (f(x, STARTS) ** 2).sum())(IMAGES) for f in both))


@pytest.mark.parametrize(
    "fn",
    [crops(((1, 1), (1, 1), (1, 1)), (3, 2, 4)), crops(((1, 1), (1, 1), (0, 0)), (8, 8, 2))],
    ids=["a window spans the padding", "much is read"],
)
def test_other_padded_tables_stay(fn):
    (site,) = sites_in(after([padding.gather_before_pad], fn, (IMAGES, STARTS)), IMAGES, STARTS)
    assert site.job.access.mode == "clip"
