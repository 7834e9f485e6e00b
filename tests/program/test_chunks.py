"""Work on each edge runs in chunks, with the same results and no row stored for each edge."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.ops import segment_max, segment_sum
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from jaxgather._compiler.chunks import chunking
from jaxgather._dispatch import log
from tests import edge_work, programs
from tests.edge_work import ALL, BOUNDED, messages
from tests.program.chunked import (
    ARGS,
    EDGES,
    NODES,
    ROWS_BYTES,
    WIDTH,
    abstract,
    chunked,
    compiled,
    loops,
    plain,
    scratch,
    unchanged,
)
from tests.spellings import USES, assert_close, summed, with_gradients

pytestmark = pytest.mark.usefixtures("cpu", "without_generated_loops")


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ALL)
def test_the_result_is_the_same_and_few_rows_are_stored(name, use):
    ours = compiled(USES[use](chunked, ALL[name]))
    theirs = plain(name, use.replace("outside", "inside"))
    assert_close(ours(*ARGS), theirs(*ARGS))
    assert scratch(ours) < (0.75 * ROWS_BYTES if name in BOUNDED else scratch(theirs))


@pytest.mark.parametrize("first", range(0, 24, 6))
def test_random_programs_with_barriers(first):
    checked = [edge_work.check(seed) for seed in range(first, first + 6)]
    assert any(len(loops(fn, *args)) > 1 for fn, args in checked)


def test_a_dropped_nan_stays_out_of_the_second_derivative_of_a_minimum(at_any_cost):
    def fn(floats, indices):
        (table, weights), (senders, receivers) = floats, indices
        return [jax.ops.segment_min(table[senders] * weights, receivers, 6)]

    weights = jnp.arange(9.0).at[8].set(jnp.nan)[:, None]
    args = (jnp.arange(24.0).reshape(6, 4), weights), (jnp.arange(9) % 6, jnp.arange(9))
    ours = jg.accelerate(fn, chunk_bytes=programs.TINY_CHUNKS)
    got, expected = (jax.jit(programs.second_derivative(each))(*args) for each in (ours, fn))
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@pytest.mark.parametrize("use", programs.USES)
def test_the_planners_random_programs(at_any_cost, use):
    first, tiny = 300 + 8 * list(programs.USES).index(use), programs.TINY_CHUNKS
    accelerate = functools.partial(jg.accelerate, chunk_bytes=tiny)
    traced = [programs.check(seed, use, accelerate) for seed in range(first, first + 8)]
    assert any("jaxgather_chunkable" in str(each.jaxpr) for each in traced)


@pytest.mark.parametrize("edges", [2, 3, 64, 97, 1024, 1031])
@pytest.mark.parametrize("chunk_bytes", [1, 5000])
def test_any_number_of_slots_and_any_size_of_chunk(edges, chunk_bytes):
    args, fn = edge_work.arguments(12, edges, 16), with_gradients(ALL["radial filters"])
    ours = jax.jit(jg.accelerate(fn, chunk_bytes=chunk_bytes))(*args)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(ours))
    assert_close(ours, jax.jit(fn)(*args))


@pytest.mark.parametrize("use", ["grad inside", "grad outside"])
@pytest.mark.parametrize("name", ["gates", "radial filters", "loss on each edge"])
def test_wild_indices_and_values_that_are_not_finite(name, use):
    ours, theirs = compiled(USES[use](chunked, ALL[name])), plain(name, "grad inside")
    p, s, r = ARGS
    for start in (0, EDGES - 400):  # the last two chunks overlap near the end
        wild = np.resize(np.int32([NODES, -1, -NODES - 5, 7, NODES + 9]), 400)
        s, r = (
            np.concatenate([x[:start], x[start : start + 400] * 0 + y, x[start + 400 :]])
            for x, y in ((ARGS[1], wild), (ARGS[2], np.roll(wild, 2)))
        )
        assert_close(ours(p, s, r), theirs(p, s, r))


def test_a_slot_that_two_chunks_hold_counts_once_even_if_infinite():
    def fn(p, s, r):
        rows = jnp.exp(p["h"][s] * p["g"][r]) * p["e"]
        return (
            rows.T @ jnp.cosh(rows / p["e"] / 99),
            rows.sum(0),
            summed(p, rows, r),
            (rows > 1).sum(0),
        )

    p, s, r = ARGS
    ours, (steps,) = compiled(chunked(fn)), loops(chunked(fn))
    shared = (steps - 1) * math.ceil(EDGES / steps) - 1
    assert shared >= EDGES - math.ceil(EDGES / steps)
    for e in (np.abs(p["e"]), np.where(np.arange(EDGES)[:, None] == shared, np.inf, 1)):
        args = p | {"e": np.float32(e), "h": p["h"] / 4}, s, r
        assert_close(ours(*args), jax.jit(fn)(*args))
        assert_array_equal(ours(*args)[3], jax.jit(fn)(*args)[3])


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_random_bits_and_positions_are_unchanged(x64, dtype, impl):
    def fn(p, s, r, keys):
        rows = jnp.where(messages(p, s, r) < 2, 0, 1).astype(dtype)
        bits = jax.vmap(lambda key: jax.random.bits(key, rows.shape, dtype))(keys)
        counts = lax.broadcasted_iota(dtype, rows.shape, 0) * lax.iota(dtype, WIDTH)
        return summed(p, (rows + bits[0] + bits.sum(0, dtype) + counts), r)

    args = *ARGS, jax.random.split(jax.random.key(5, impl=impl), 3)
    assert loops(chunked(fn), *args) or impl == "rbg"  # whose bits must be drawn all at once
    assert_array_equal(jax.jit(chunked(fn))(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_narrow_floats_are_rounded_once(dtype, use):
    def fn(p, s, r):
        rows = jnp.tanh(p["h"][s] * p["g"][r]) @ p["w"]
        return summed(p, rows, r % 2) / 4 + rows.sum(0) / 4

    p = {"h": np.full((NODES, WIDTH), 8), "g": np.ones((NODES, WIDTH)), "w": np.eye(WIDTH)}
    args = jax.tree.map(lambda x: x.astype(dtype), p), *ARGS[1:]
    ours, whole = (USES[use](x, fn) for x in (chunked, jg.accelerate))
    assert min(loops(ours, *args)) > 10
    assert not loops(whole, *args)
    jax.tree.map(assert_array_equal, jax.jit(ours)(*args), jax.jit(whole)(*args))


def test_a_long_segment_is_still_added_in_blocks():
    def fn(h, s, r):
        return jg.segment_sum(jnp.cos(h[s] * h[s[::-1]]) / 10, r, 50)

    args = np.zeros((8, 16), np.float32), *np.zeros((2, 400_009), np.int32)
    ours = jg.accelerate(fn, chunk_bytes=2**19)
    assert loops(ours, *args)
    assert_allclose(jax.jit(ours)(*args)[0], 40_000.9, rtol=1e-4)


def test_kernels_run_inside_and_add_in_place():
    """The nodes are so many that a table for each chunk would show in the memory."""
    args = edge_work.arguments(20_000, 30_011, WIDTH)
    for use in ("grad inside", "grad outside"):
        fn = USES[use](functools.partial(jg.accelerate, chunk_bytes=2**21), ALL["radial filters"])
        text = compiled(fn, *args).as_text()
        bodies = [x for x in text.split("\n\n") if x.lstrip("%").startswith(("wide", "region"))]
        calls = [line for x in bodies for line in x.splitlines() if "jaxgather_" in line]
        tables = [line for line in calls if "f32[20000,64" in line.partition("custom-call")[0]]
        assert len(tables) >= 3
        assert all("output_to_operand_aliasing" in line for line in tables)


def test_scratch_grows_by_a_few_numbers_for_each_edge():
    def needed(name, edges):
        return scratch(compiled(chunked(with_gradients(ALL[name])), *abstract(edges, NODES)))

    for name in ("mlp", "radial filters", "softmax"):
        assert needed(name, 1_000_003) - needed(name, 100_003) < 900_000 * 10 * 4


def test_layers_with_a_state_on_each_edge_take_linear_work():
    def work(layers):
        fn = chunked(with_gradients(functools.partial(edge_work.with_edge_state, layers=layers)))
        return jax.jit(fn).lower(*ARGS).as_text().count("dot_general")

    assert work(16) < 4.5 * work(4)


@pytest.mark.parametrize("use", ["grad inside", "grad outside"])
@pytest.mark.parametrize("name", ["segment_max", "maximum of all"])
def test_the_terms_of_a_maximum_are_compared_as_they_were_made(name, use):
    report = jg.explain(USES[use](chunked, ALL[name]), *ARGS)
    assert f"stores: float32[{EDGES},{WIDTH}]" in report.rpartition(" over chunks")[2]


@pytest.mark.parametrize("use", USES)
def test_no_term_exceeds_its_maximum(use):
    """With LLVM's optimisation, XLA fuses a product that it makes again into the subtraction."""

    def fn(p, s, r):
        z = messages(p, s, r) * p["h"][s]
        gaps = jnp.sqrt(lax.stop_gradient(segment_max(z, r, NODES)[r] - z))
        return summed(p, gaps * z + lax.stop_gradient(jax.nn.softmax(z * 1e10, 0)), r)

    ours, theirs = (jax.jit(USES[use](x, fn))(*ARGS) for x in (chunked, unchanged))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(ours))
    assert_close(ours, theirs)


@pytest.mark.parametrize("use", ["grad inside", "grad outside"])
def test_a_term_is_stored_with_the_bits_that_went_into_its_maximum(use):
    """XLA may contract either product with the sum."""

    def fn(p, s, r):
        x = p["h"][s] @ p["w"]
        largest = jnp.asarray(p["h"]).at[r].max(x * jnp.tanh(x) + p["g"][r] * p["b"])
        return largest + summed(p, x * jnp.tanh(x), s)

    args, tiny = (
        edge_work.arguments(12, 1001, 16),
        functools.partial(jg.accelerate, chunk_bytes=300),
    )
    assert_close(*(jax.jit(USES[use](x, fn))(*args) for x in (tiny, unchanged)))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, np.complex64, np.int8, np.bool_])
def test_extremes_of_other_types(dtype):
    def fn(p, s, r):
        rows = (9 * messages(p, s, r)).round().astype(dtype)
        return rows.max(0), rows.min(0)

    assert loops(chunked(fn))
    jax.tree.map(assert_array_equal, jax.jit(chunked(fn))(*ARGS), jax.jit(fn)(*ARGS))


def test_a_stack_that_a_second_scan_also_reads_whole_is_kept():
    def fn(p, s, r):
        def first(h, w):
            rows = messages(p | {"w": w}, s, r, h)
            return summed(p, rows, r) / 99, (rows, rows**2)

        _, (rows, squares) = lax.scan(first, p["h"], jnp.stack([p["w"], p["v"]]))
        return lax.map(lambda x: summed(p, x[0] * x[1] * rows[0], r), (rows, squares))

    assert_close(jax.jit(chunked(fn))(*ARGS), jax.jit(fn)(*ARGS))


def test_to_draw_bits_again_is_no_reuse_of_a_key():
    def fn(p, s, r, key):
        return edge_work.dropped_out(p, s, r, key).sum()

    with jax.debug_key_reuse(True):
        ours, theirs = (
            jax.jit(jax.grad(x(fn)))(*ARGS, jax.random.key(1)) for x in (chunked, unchanged)
        )
    assert_close(ours, theirs)


TRANSFORMS = {
    "jvp": lambda f: lambda p, s, r: jax.jvp(lambda p: f(p, s, r), [p], [p]),
    "hessian": lambda f: lambda p, s, r: jax.jvp(jax.grad(lambda p: f(p, s, r).sum()), [p], [p]),
    "grad of grad": lambda f: jax.grad(
        lambda p, s, r: (jax.grad(lambda p: (f(p, s, r) ** 2).sum())(p)["h"] ** 2).sum()
    ),
    "vmap of weights": lambda f: (
        lambda p, s, r: jax.vmap(lambda w: f(p | {"w": w}, s, r))(jnp.stack([p["w"], p["v"]]))
    ),
    "vmap of grad": lambda f: (
        lambda p, s, r: jax.vmap(with_gradients(f), (None, 0, 0))(
            p, jnp.stack([s, r]), jnp.stack([r, s])
        )
    ),
    "jacrev": lambda f: lambda p, s, r: jax.jacrev(lambda a: f(p | {"a": a}, s, r)[3, :2])(p["a"]),
    "grad of remat": lambda f: with_gradients(jax.checkpoint(f)),
    "grad of jit": lambda f: with_gradients(jax.jit(f)),
    "grad of scan": lambda f: with_gradients(
        lambda p, s, r: lax.scan(
            lambda h, _: (f(p | {"h": h}, s, r) / 99 + p["h"][s[:NODES]], None), p["g"], length=2
        )[0]
    ),
    "accelerate of grad": lambda f: jg.accelerate(with_gradients(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_other_transformations(name):
    ours, theirs = (compiled(TRANSFORMS[name](x(ALL["mlp"]))) for x in (chunked, unchanged))
    assert_close(ours(*ARGS), theirs(*ARGS))
    assert scratch(ours) < scratch(theirs) / 4


PER_EXAMPLE = {
    "jacfwd": lambda f: jax.jacfwd(lambda x, p, *ends: f(p | {"w": p["w"] * x}, *ends)),
    "hessian": lambda f: jax.hessian(
        lambda x, p, *ends: (f(p | {"w": p["w"] * x}, *ends) ** 2).sum()
    ),
    "vmap of grad": lambda f: jax.vmap(
        jax.grad(lambda x, p, *ends: (f(p | {"w": p["w"] * x}, *ends) ** 2).sum()),
        (0, None, None, None),
    ),
}


@pytest.mark.parametrize("name", PER_EXAMPLE)
def test_derivatives_that_map_only_some_of_the_work(name):
    def fn(p, s, r):
        return summed(p, jnp.tanh(p["h"][s] @ p["w"] + p["h"][r]), r) / 99

    args = np.float32([0.5, 2] if name == "vmap of grad" else [0.5]), *ARGS
    ours, theirs = (PER_EXAMPLE[name](x(fn)) for x in (chunked, unchanged))
    assert loops(ours, *args)
    assert_close(jax.jit(ours)(*args), jax.jit(theirs)(*args))


def test_an_unmapped_result_of_a_custom_derivative():
    def fn(w, p, s, r):
        rows = jax.nn.relu(p["h"][s] * p["h"][r])
        return summed(p, jnp.tanh(rows @ w), r), rows

    args = np.stack([ARGS[0]["w"], ARGS[0]["v"]]), *ARGS
    ours, theirs = (jax.vmap(x(fn), (0, None, None, None)) for x in (chunked, unchanged))
    assert loops(ours, *args)
    assert_close(jax.jit(ours)(*args), jax.jit(theirs)(*args))


def test_an_unmapped_result_stays_unmapped_and_small_members_add_up():
    def fn(w, p, s, r):
        return summed(p, jnp.tanh(edge_work.hidden(p, s, r) @ w), r), ALL["gates"](p, s, r)

    def mapped(fn):
        return jax.vmap(fn, (0, None, None, None), (0, None))

    args = np.stack([ARGS[0]["w"]] * 16), *ARGS
    ours = jg.accelerate(fn, chunk_bytes=8 * ROWS_BYTES)
    assert not loops(ours, args[0][0], *ARGS)
    assert loops(mapped(ours), *args)
    assert_close(jax.jit(mapped(ours))(*args), jax.jit(mapped(fn))(*args))


@pytest.mark.parametrize("around", [unchanged, jax.checkpoint])
def test_in_the_rule_of_a_custom_derivative(around):
    p, s, r = ARGS

    def fn(h):
        return ALL["gates"](p | {"g": h, "h": h}, s, r)

    custom = jax.custom_jvp(fn)
    custom.defjvp(chunked(lambda primals, tangents: jax.jvp(fn, primals, tangents)))
    ours, theirs = (
        jax.value_and_grad(lambda h, f=f: (around(f)(h) ** 2).sum()) for f in (custom, fn)
    )
    assert loops(ours, p["h"])
    assert_close(jax.jit(ours)(p["h"]), jax.jit(theirs)(p["h"]))


def test_an_eager_call_runs_in_chunks_and_compiles_once():
    fn = with_gradients(ALL["gates"])
    with log.recorded() as seen:
        results = [jg.accelerate(fn, chunk_bytes=123_456)(*ARGS) for _ in range(3)]
    assert sum(isinstance(entry, chunking.Chunked) for entry in seen) == 1
    assert_close(results[-1], plain("gates", "grad inside")(*ARGS))
    assert_close(with_gradients(chunked(ALL["gates"]))(*ARGS), results[0])


def test_effects_happen_once_in_order_and_see_whole_arrays():
    seen = []

    def fn(p, s, r, steps):
        steps[...] += 1
        rows = messages(p, s, r)
        jax.debug.callback(lambda x: seen.append(x.shape), rows[:, 0], ordered=True)
        sums = summed(p, rows * steps[...], r)
        jax.debug.callback(lambda x: seen.append(x.shape), sums, ordered=True)
        return summed(p, rows * sums[s], r)

    ours = compiled(chunked(fn), *ARGS, jax.new_ref(0.0))
    result = ours(*ARGS, steps := jax.new_ref(2.0))
    jax.effects_barrier()
    assert (seen, steps[...]) == ([(EDGES,), (NODES, WIDTH)], 3)
    assert scratch(ours) < ROWS_BYTES / 2
    assert_close(result, jax.jit(fn)(*ARGS, jax.new_ref(2.0)))


@pytest.mark.parametrize("rule", ["forward", "tangent", "backward"])
def test_so_do_the_effects_of_a_custom_derivative(rule):
    seen = []

    def log(x):
        jax.debug.callback(lambda x: seen.append(x.shape), x, ordered=True)
        return x

    if rule == "tangent":
        logged = jax.custom_jvp(lambda x: x)
        logged.defjvp(lambda x, t: (x[0], log(t[0])))
    else:
        logged = jax.custom_vjp(lambda x: x)
        first, second = (log, unchanged) if rule == "forward" else (unchanged, log)
        logged.defvjp(lambda x: (first(x), None), lambda _, g: (second(g),))

    def fn(p, s, r):
        return summed(p, jnp.tanh(logged(summed(p, messages(p, s, r), r))[s] + p["h"][r]), r)

    def derivative(f):
        if rule == "tangent":
            return lambda p, s, r: jax.jvp(lambda p: f(p, s, r), [p], [p])[1]
        return with_gradients(f)

    ours = compiled(derivative(chunked(fn)))
    result = ours(*ARGS)
    jax.effects_barrier()
    assert seen == [(NODES, WIDTH)]
    assert scratch(ours) < ROWS_BYTES
    assert_close(result, jax.jit(derivative(fn))(*ARGS))


@pytest.mark.parametrize("use", USES)
def test_checkify_sees_inside(use):
    p, s, r = ARGS
    checks = checkify.index_checks | checkify.nan_checks
    checked = jax.jit(checkify.checkify(USES[use](chunked, ALL["radial filters"]), checks))
    assert checked(p, s, r)[0].get() is None
    assert "out-of-bounds" in checked(p, np.where(s == s[-1], 999, s), r)[0].get()


def test_a_gradient_stays_sparse():
    def loss(h, p, s, r):
        return ALL["gates"](p | {"h": h}, s, r).sum()

    args = ARGS[0]["h"], *ARGS
    _, rows = jax.jit(jg.value_and_sparse_grad(chunked(loss)))(*args)
    assert_close(rows.todense(), jax.grad(loss)(*args))


def test_a_gradient_is_added_straight_into_a_large_table():
    def fn(p, s, r):
        return segment_sum(jnp.tanh(p["h"][s] * p["g"][r]), r, NODES).sum()

    def total(change, p, s, r):
        return lax.scan(lambda x, n: (x + change(fn)(p, s + n, r), None), 0.0, jnp.arange(3))[0]

    p, s, r = ARGS
    args = {"h": np.resize(p["h"], (50_000, WIDTH)), "g": p["g"]}, s, r
    ours, theirs = (
        compiled(jax.grad(functools.partial(total, x)), *args) for x in (chunked, unchanged)
    )
    assert_close(ours(*args), theirs(*args))
    assert scratch(ours) < min(scratch(theirs), args[0]["h"].nbytes / 4)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_unstacked_argument_is_cut_chunk_by_chunk(axis):
    def fn(table, pairs):
        i, j = jnp.unstack(pairs, axis=axis)
        return jax.ops.segment_sum(jnp.tanh(table[i] * table[j]), j, len(table))

    rng = np.random.default_rng(0)
    pairs = np.moveaxis(rng.integers(0, 50, (2, 1001), np.int32), 0, axis)
    table, in_chunks = rng.normal(size=(50, 8)).astype("f"), jg.accelerate(fn, chunk_bytes=4096)
    assert "over chunks" in jg.explain(in_chunks, table, pairs)
    np.testing.assert_allclose(jax.jit(in_chunks)(table, pairs), fn(table, pairs), atol=1e-4)
