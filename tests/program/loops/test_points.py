"""Work on points gets generated loops, with the same results and nothing stored for each corner."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from jaxgather._tools.tuning.subject import LOOPS, Subject
from tests import engines, point_work
from tests.point_work import ALL, SIDE, deposit, read
from tests.spellings import USES, assert_close, with_gradients

ARGS = point_work.arguments(12_301)
GENERATED = "generated loops"

pytestmark = pytest.mark.usefixtures("cpu")


def unchanged(fn):
    return fn


def has_loops(fn, *args, **options):
    return GENERATED in jg.explain(fn, *(args or ARGS), **options)


def scratch(fn, points):
    p, cells = ARGS
    longer = {x: jax.ShapeDtypeStruct((points, *p[x].shape[1:]), np.float32) for x in ("x", "mass")}
    return jax.jit(fn).lower(p | longer, cells).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ALL)
def test_the_result_is_the_same(name, use):
    ours, theirs = (jax.jit(USES[use](x, ALL[name])) for x in (jg.accelerate, unchanged))
    assert has_loops(ours)
    assert_close(ours(*ARGS), theirs(*ARGS))


@pytest.mark.slow
def test_random_programs():
    with engines.generating_at_any_cost():
        reports = [point_work.check(seed) for seed in range(8)]
    assert sum(GENERATED in report for report in reports) >= 4


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("fn", [read, deposit])
def test_neither_indices_nor_updates_are_stored(fn, use):
    points = 4_000_000
    assert scratch(USES[use](jg.accelerate, fn), points) < points * 4 + 2**20


@pytest.mark.parametrize("name", ["cloud-in-cell deposit", "windows, edge", "windows, pad"])
def test_wild_places_and_values_that_are_not_finite(name):
    p, cells = ARGS
    wild = jnp.array([np.inf, -np.inf, 2.0**31, -(2.0**31), 1e9, -1e9, -SIDE - 1, np.nan])
    p = p | {"x": p["x"].at[: len(wild), 0].set(wild), "image": p["image"].at[0, 0, 1].set(np.inf)}
    got, expected = (jax.jit(x(ALL[name]))(p, cells) for x in (jg.accelerate, unchanged))
    assert_allclose(got, expected, 1e-4, 1e-4)


def test_rows_that_are_also_returned_keep_their_bits():
    def fn(p, cells):
        rows = p["table"][cells]
        return rows, jnp.sin(rows * p["mass"][:, None, None]).sum(1)

    p, cells = ARGS
    p = p | {"table": np.arange(p["table"].size, dtype=np.int32).view(np.float32).reshape(-1, 2)}
    with engines.generating_at_any_cost():
        assert has_loops(jg.accelerate(fn))
        rows, _ = jax.jit(jg.accelerate(fn))(p, cells)
    assert_array_equal(np.asarray(rows).view(np.int32), p["table"][cells].view(np.int32))


def test_a_reshape_between_short_rows_of_two_widths():
    def fn(t4, t2, a, b, u, v):
        return ((t4[a] * u[..., None]).reshape(-1, 2, 2, 2) * t2[b] * v[..., None]).sum((1, 2))

    rng = np.random.default_rng(0)
    t4, t2, u, v = (rng.random(x, np.float32) for x in ((50, 4), (50, 2), (8192, 2), (8192, 2, 2)))
    args = t4, t2, *(rng.integers(0, 50, x.shape, np.int32) for x in (u, v)), u, v
    with engines.generating_at_any_cost():
        assert has_loops(jg.accelerate(fn), *args)
        assert_close(jax.jit(jg.accelerate(fn))(*args), fn(*args))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float16"])
@pytest.mark.parametrize("end", ["a cast", "a product"])
def test_floats_that_cannot_count_the_points(dtype, end):
    def fn(p, cells):
        if end == "a cast":
            return jnp.round(read(p, cells)).astype(dtype) * 2
        factors = jnp.where(
            p["table"][cells][:, :2, 0] > 0, np.float32([jnp.finfo(dtype).max, 1]), 1
        )
        return lax.reduce_prod(factors.astype(dtype), [1])

    args = point_work.arguments(70_000)
    with engines.generating_at_any_cost():
        assert has_loops(jg.accelerate(fn), *args)
        got, expected = (np.float32(jax.jit(x(fn))(*args)) for x in (jg.accelerate, unchanged))
    assert np.isfinite(got).all()
    assert (got != expected).mean() < 1e-4  # a sum in another order may round to the next integer


@engines.generating_at_any_cost()
def test_a_product_of_booleans():
    def fn(p, cells):
        return jnp.dot(p["table"][cells] > 0, np.array([[True, False], [True, True]])).sum((1, 2))

    assert has_loops(jg.accelerate(fn))
    assert_array_equal(jax.jit(jg.accelerate(fn))(*ARGS), fn(*ARGS))


@pytest.mark.skipif(not hasattr(jnp, "complex32"), reason="needs a newer JAX")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@engines.generating_at_any_cost()
def test_complex_numbers_of_32_bits_end_the_region(dtype):
    def fn(p, cells):
        rows = p["table"][cells].astype(dtype)
        return lax.complex(rows, -rows).imag.astype(np.float32).sum(1)

    p, cells = ARGS
    p = p | {"table": p["table"].astype(dtype).astype(np.float32)}  # XLA may skip the rounding
    assert "a loop cannot hold" in jg.explain(jg.accelerate(fn), p, cells)
    assert_close(*(jax.jit(x(fn))(p, cells) for x in (jg.accelerate, unchanged)))


@engines.generating_at_any_cost()
def test_a_slice_in_numpys_integers():
    """As in the transpose of a padding."""

    def fn(p, cells):
        padded = lax.pad(p["table"][cells], 2.0, [(0, 0, 0), (0, 0, 0), (1, 1, 1)])
        return lax.slice(padded, np.int64([0, 0, 0]), padded.shape, np.int64([1, 1, 3])).prod(1)

    assert has_loops(jg.accelerate(fn))
    assert_close(jax.jit(jg.accelerate(fn))(*ARGS), fn(*ARGS))


def test_64_bits(x64):
    args = jax.tree.map(lambda x: x.astype(float if x.dtype.kind == "f" else int), ARGS)
    fn = with_gradients(read)
    assert has_loops(jg.accelerate(fn), *args)
    assert_close(jax.jit(jg.accelerate(fn))(*args), jax.jit(fn)(*args), 1e-10)


def test_narrow_floats_are_rounded_once():
    p, cells = ARGS
    p = p | {"x": jnp.full_like(p["x"], 0.5), "mass": jnp.full_like(p["mass"], 8)}
    fn = jg.accelerate(functools.partial(deposit, dtype=jnp.bfloat16))
    assert has_loops(fn)
    assert_array_equal(
        jax.jit(fn)(p, cells)[:2, :2, :2], jnp.full((2, 2, 2), len(p["x"]), jnp.bfloat16)
    )


def test_checkify_still_sees_the_indices():
    fn = jax.jit(checkify.checkify(jg.accelerate(deposit), checkify.index_checks))
    assert "out-of-bounds" in fn(*ARGS)[0].get()


@pytest.mark.parametrize("use", USES)
def test_each_shard_gets_loops(use):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    p, cells = point_work.arguments(4 * 8209)
    specs = {name: jax.P("x") if name in ("x", "mass") else jax.P() for name in p}

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(specs, jax.P("x")), out_specs=jax.P())
    def fn(p, cells):
        return lax.psum(deposit(p | {"mass": read(p, cells)}, cells), "x")

    ours, theirs = (jax.jit(USES[use](x, fn)) for x in (jg.accelerate, unchanged))
    assert has_loops(ours, p, cells)
    assert_close(ours(p, cells), theirs(p, cells))


def test_an_export_needs_no_kernel():
    fn = jax.jit(jg.accelerate(deposit))
    exported = jax.export.export(fn, platforms=["cpu", "cuda"])(*ARGS)
    assert "jaxgather" not in "".join(re.findall(r"custom_call @\w+", exported.mlir_module()))
    assert_close(exported.call(*ARGS), jax.jit(deposit)(*ARGS))


def test_only_a_cpu_gets_loops_and_autotune_tries_both_ways():
    assert has_loops(jg.accelerate(read), platform="cpu")
    assert not has_loops(jg.accelerate(read), platform="cuda")
    subject = Subject(read, ARGS, "cpu")
    built = [subject.build({LOOPS: way}) for way in subject.options()[LOOPS]]
    assert len({program.fingerprint for program in built}) == 2


LEFT_WHOLE = {
    "wide rows that are returned": lambda p, cells: p["mesh"][cells[:, 0]],
    "few points": lambda p, cells: read(p | {"x": p["x"][:1000]}, cells),
}


@pytest.mark.parametrize("name", LEFT_WHOLE)
def test_what_would_not_gain_is_left_whole(name):
    assert not has_loops(jg.accelerate(LEFT_WHOLE[name]))


@pytest.mark.parametrize("use", USES)
def test_a_read_that_is_deposited_and_averaged(use):
    def fn(p, cells):
        values = read(p, cells)
        return deposit(p | {"mass": values}, cells) + values.mean()

    ours, theirs = (jax.jit(USES[use](x, fn)) for x in (jg.accelerate, unchanged))
    assert has_loops(ours)
    assert_close(ours(*ARGS), theirs(*ARGS))


def test_a_long_sum_stores_no_corner():
    warp = ALL["windows, edge"]
    assert scratch(jg.accelerate(lambda *args: (warp(*args) ** 2).sum()), 500_000) < 2**16
