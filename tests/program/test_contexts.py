"""An equation keeps its identity and its context: the generator's setting, x64 and metadata."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.ops import segment_sum
from numpy.testing import assert_array_equal

import jaxgather as jg
from jaxgather._compat import ops
from tests import edge_work, engines, point_work
from tests.program.chunked import ARGS, NODES, chunked, loops, unchanged
from tests.spellings import USES, assert_close, summed, with_gradients

pytestmark = pytest.mark.usefixtures("cpu")


def namesake(name):
    """A primitive that has one of JAX's names, and mixes the slots."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x[::-1] + 1, False))
    return primitive.bind


def test_another_librarys_primitive_may_have_any_of_jaxs_names():
    others = [namesake(op.name) for op in ops.named(*ops._OWN)]
    others += map(namesake, ["jaxgather_chunkable", "jaxgather_loop", "bcoo_dot_general", "vprim"])
    assert len(others) > 200

    def fn(table, s, r):
        # Each would be hoisted, or put in a generated loop or in chunks.
        return sum(segment_sum(jnp.tanh(other(table[s])), r, 5) for other in others)

    rng = np.random.default_rng(0)
    args = rng.random((5, 2), np.float32), *rng.integers(0, 5, (2, 40), np.int32)
    expected = len(others) * segment_sum(jnp.tanh(args[0][args[1]][::-1] + 1), args[2], 5)
    with engines.hoisting_at_any_size(), engines.generating_at_any_cost():
        assert_close(jax.jit(jg.accelerate(fn, chunk_bytes=200))(*args), expected)
        assert "not entered" not in jg.explain(jg.accelerate(fn), *args)


@pytest.mark.parametrize("define", ["defjvp", "defjvps"])
def test_a_users_rule_for_one_of_jaxs_functions_stays_with_the_slots(define):
    def scaled(tangent, x):
        return tangent / jnp.linalg.norm(x)

    mixing = jax.custom_jvp(jnp.tanh)
    if define == "defjvp":
        mixing.defjvp(lambda x, t: (jnp.tanh(*x), scaled(*t, *x)))
    else:
        mixing.defjvps(lambda t, _, x: scaled(t, x))

    def fn(p, s, r):
        return summed(p, mixing(p["h"][s]), r)

    assert_close(*(jax.jit(USES["grad outside"](x, fn))(*ARGS) for x in (jg.accelerate, unchanged)))
    with engines.without_generated_loops():
        assert "the rows go to tanh" in jg.explain(jg.accelerate(fn), *ARGS)


def test_a_users_rule_is_not_run_for_the_values():
    def refuse(*_):
        raise NotImplementedError

    tanh = jax.custom_jvp(jnp.tanh)
    tanh.defjvps(refuse)

    def fn(p, s, r):
        return summed(p, tanh(p["h"][s]), r)

    assert_close(jax.jit(jg.accelerate(fn))(*ARGS), jax.jit(fn)(*ARGS))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("inside", [False, True])
def test_random_bits_follow_the_setting_that_they_were_drawn_under(inside, use):
    def fn(p, s, r):
        rows = edge_work.hidden(p, s, r)
        with jax.threefry_partitionable(inside):
            kept = jax.random.bernoulli(jax.random.key(3), 0.7, rows.shape)
        return summed(p, jnp.tanh(rows * kept @ p["w"]), r)

    with jax.threefry_partitionable(not inside):
        ours, theirs = (jax.jit(USES[use](x, fn)) for x in (chunked, unchanged))
        assert loops(ours)
        assert_close(ours(*ARGS), theirs(*ARGS))


def marked_operations(fn, args):
    """The kinds of operation that carry the test's metadata."""
    text = jax.jit(fn).lower(*args).as_text()
    text = re.sub(r"\(\{\n.*\n.*\n.*stablehlo.return.*\n\s*\}\)", "", text)  # a scatter's combiner
    return set(re.findall(r'= "?(?:stablehlo|func)\.(\w+).*_scheduling_group_id', text))


def with_one_mark(step):
    def fn(p, s, r):
        def mark(name):
            marked = set_xla_metadata(_scheduling_group_id=7)
            return marked if name == step else contextlib.nullcontext()

        with mark("gather"):
            rows = lax.gather(
                p["h"], s[:, None], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 64)
            )
        with mark("tanh"):
            rows = lax.tanh(rows)
        with mark("dot_general"):
            rows = lax.dot(rows, p["w"])
        rows = jnp.sin(rows + p["g"][r]) if step != "scatter" else rows
        with mark("scatter"):
            return jnp.asarray(p["g"]).at[r].add(rows)

    return fn


@pytest.mark.parametrize("change", [jg.accelerate, chunked], ids=["whole", "in chunks"])
@pytest.mark.parametrize("step", ["gather", "tanh", "dot_general", "scatter"])
def test_metadata_stays_on_its_own_operation(step, change):
    fn, steps = with_one_mark(step), {"gather", "tanh", "dot_general", "scatter", "sine"}
    with engines.without_kernels():
        assert marked_operations(change(fn), ARGS) & steps == {step}
        assert loops(change(fn)) or change is jg.accelerate
    assert_close(jax.jit(change(fn))(*ARGS), jax.jit(fn)(*ARGS))


def test_metadata_keeps_an_operation_out_of_generated_loops():
    def fn(p, cells):
        rows = jnp.cos(p["table"][cells])
        with set_xla_metadata(_scheduling_group_id=7):
            rows = lax.tanh(rows * p["mass"][:, None, None])
        return jnp.sin(rows).sum((1, 2))

    args = point_work.arguments(8400)
    assert "it carries XLA metadata" in jg.explain(jg.accelerate(fn), *args)
    assert marked_operations(jg.accelerate(fn), args) & {"cosine", "tanh", "sine"} == {"tanh"}


def test_operations_with_the_same_metadata_still_fuse_and_explain_names_the_others():
    def fn(p, s, r, is_shared):
        with set_xla_metadata(_scheduling_group_id=7):
            rows = p["h"][s]
            if is_shared:
                return summed(p, rows, r)
        return summed(p, rows, r)

    with engines.at_any_cost():
        assert "a lookup of the updates" in jg.explain(jg.accelerate(fn), *ARGS, True)
        assert "XLA metadata or other settings differ" in jg.explain(
            jg.accelerate(fn), *ARGS, False
        )


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("change", [jg.accelerate, chunked], ids=["whole", "in chunks"])
def test_a_call_that_is_not_inlineable_stays_a_call(change, use):
    def fn(p, s, r):
        rows = p["h"][s] * p["g"][r]
        with set_xla_metadata(inlineable="false"):
            rows = jax.jit(lambda x: lax.tanh(x))(rows)
        return summed(p, rows @ p["w"], r)

    def calls(change):
        text = jax.jit(USES[use](change, fn)).lower(*ARGS).as_text()
        return len(re.findall(r'call @.*inlineable = "false"', text))

    assert calls(change) >= calls(unchanged) > 0


@pytest.mark.skipif(not hasattr(jax, "Inline"), reason="needs jit(inline=jax.Inline)")
def test_a_call_that_xla_is_to_inline_late_stays_a_call():
    late = jax.jit(lambda x: lax.tanh(x), inline=jax.Inline.XLA_LATE)
    fn = chunked(lambda p, s, r: summed(p, late(p["h"][s]), r))
    assert 'inlineable = "xla_late"' in jax.jit(fn).lower(*ARGS).as_text()


TINY = np.float64(2**-40)  # float32 would lose it beside 1
WIDE = {
    "messages": lambda h, s, r: segment_sum(h[s] + TINY, r, NODES),
    "a fused sum": lambda h, s, r: segment_sum((h + TINY)[s], r.astype(np.int64), NODES),
    "hoisted": lambda h, s, r: segment_sum(jnp.abs(h[s] + TINY) @ np.eye(64), r, NODES),
    "in chunks": lambda h, s, r: segment_sum(h[s] * h[r] + TINY, r, NODES),
    "short rows": lambda h, s, r: segment_sum((h[:, :2][s] * h[:, :2][r] + TINY).sum(1), r, NODES),
    "a direct call": lambda h, s, r: jg.segment_sum(jg.take(h, s, 0) + TINY, r, NODES),
}


def in_a_scope_of_64_bits(wide):
    """Its results show what float32 would have lost."""

    def fn(h, s, r):
        with jax.enable_x64(True):
            results = wide(h.astype(np.float64), s, r)
            return jax.tree.map(lambda x: ((x - jnp.round(x)) / TINY + x).astype("f"), results)

    return fn


WIDE_ARGS = np.ones((NODES, 64), np.float32), *edge_work.arguments(NODES, 9001, 64)[1:]


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
@pytest.mark.parametrize("around", [unchanged, with_gradients])
@pytest.mark.parametrize("name", WIDE)
def test_a_scope_of_64_bits_in_a_program_of_32(name, around):
    fn = in_a_scope_of_64_bits(around(WIDE[name]))
    expected = jax.jit(fn)(*WIDE_ARGS)
    for ours in (jax.jit(jg.accelerate(fn)), jax.jit(chunked(fn)), chunked(fn)):
        assert_close(ours(*WIDE_ARGS), expected, 1e-6)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")  # plain JAX warns too
@pytest.mark.parametrize("change", [jg.accelerate, chunked], ids=["whole", "in chunks"])
@pytest.mark.parametrize("name", WIDE)
def test_transformations_around_that_scope(name, change):
    def fn(h, s, r):
        with jax.enable_x64(True):
            return WIDE[name](h.astype(np.float64), s, r).astype(np.float32)

    def transformed(f):
        return lambda h, s, r: jax.vmap(lambda t: jax.jvp(lambda h: f(h, s, r), [h], [t])[1])(
            h[None]
        )

    assert_close(*(jax.jit(transformed(x(fn)))(*WIDE_ARGS) for x in (change, unchanged)))


def test_a_direct_sum_of_64_bits_in_a_program_of_32(engine):
    def fn(x, r):
        with jax.enable_x64(True):
            sums = jg.segment_sum(
                x.astype(np.float64) + TINY, r, 2, implementation=engine.implementation
            )
            return ((sums - 2) / TINY).astype(np.float32)

    assert_array_equal(engine.run(fn, np.ones(4, np.float32), np.int32([0, 1, 1, 0])), [2, 2])


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_a_sparse_gradient_in_a_scope_of_64_bits():
    def gradient(table, picks):
        with jax.enable_x64(True):
            loss = jg.value_and_sparse_grad(lambda table: (table[picks] ** 2).sum())
            return ((loss(table.astype(np.float64) + TINY)[1].todense() - 2) / TINY).astype("f")

    assert_array_equal(jax.jit(gradient)(np.ones((2, 3), np.float32), np.int32([1, 0])), 2)


@pytest.mark.parametrize("use", USES)
def test_a_scope_of_32_bits_in_a_program_of_64(x64, use):
    def fn(p, s, r):
        with jax.enable_x64(False):
            return edge_work.ALL["positions"](p, s, r)

    ours, theirs = (jax.jit(USES[use](x, fn))(*ARGS) for x in (chunked, unchanged))
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert_close(ours, theirs)
