"""`checkify` reports what it reports in plain JAX, and nothing of our own indices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify
from jax.ops import segment_sum
from numpy.testing import assert_array_equal

import jaxgather as jg
from tests import engines, programs, settings

TABLE = jnp.arange(40.0).reshape(10, 4) % 7
PICKS = jnp.int32([[0, 3, -1], [9, 2, 2]])
WEIGHTS = jnp.float32([[1, 0, 2], [3, 1, 1]])
IDS = jnp.int32([0, 2, 1, 1, 0, 2])
KINDS = [checkify.index_checks, checkify.nan_checks, checkify.all_checks]

INPUTS = {
    "sound": (TABLE, PICKS, WEIGHTS),
    "too large": (TABLE, PICKS.at[1, 1].set(12), WEIGHTS),
    "too small": (TABLE, PICKS.at[0, 1].set(-13), WEIGHTS),
    "infinity times zero": (TABLE.at[3, 1].set(np.inf), PICKS, WEIGHTS),
    "NaN in a row": (TABLE.at[3, 1].set(np.nan), PICKS, WEIGHTS),
    "infinity less infinity": (TABLE.at[9, 0].set(np.inf).at[2, 0].set(-np.inf), PICKS, WEIGHTS),
}


@pytest.fixture(autouse=True)
def with_every_rewrite(at_any_cost):
    pass


def reports(fn, kinds=KINDS, inputs=INPUTS):
    checked = [jax.jit(checkify.checkify(fn, kind)) for kind in kinds]
    return {name: [each(*args)[0].get() for each in checked] for name, args in inputs.items()}


def bags(t, i, w):
    return (t[i] * w[..., None]).sum(1)


def with_own_check(t, i, w):
    rows = t[i % 10]
    checkify.check(i.min() > -12, "an index is too small")
    return (rows * t[i] * w[..., None]).sum(1)


PROGRAMS = {
    "rows": lambda t, i, w: t[i],
    "unused rows": lambda t, i, w: [t[i], t[i % 10]][1],
    "elements": lambda t, i, w: t[i, i % 4],
    "bags": bags,
    "einsum": lambda t, i, w: jnp.einsum("bk,bkd->bd", w, jnp.take(t, i, 0)),
    "hidden products": lambda t, i, w: jnp.where(w[..., None] > 0, t[i] * w[..., None], 0).sum(1),
    "hidden rows": lambda t, i, w: (jnp.where(w[..., None] > 0, t[i], 0) * w[..., None]).sum(1),
    "hidden messages": lambda t, i, w: segment_sum(
        jnp.where(w.reshape(-1, 1) > 0, t[i.ravel()], 0) * w.reshape(-1, 1), IDS, 3
    ),
    "heads": lambda t, i, w: t[i.ravel()].reshape(2, 3, 2, 2).sum(1),
    "scatter": lambda t, i, w: t.at[i].add(w[..., None] * t[3]),
    "messages": lambda t, i, w: segment_sum(t[i.ravel()] * w.reshape(-1, 1), IDS, 3),
    "filled messages": lambda t, i, w: segment_sum(jnp.take(t, i.ravel(), 0), IDS, 3),
    "scores": lambda t, i, w: (t[i] * t[i[::-1]]).sum(-1),
    "cast": lambda t, i, w: t.astype(jnp.bfloat16)[i].astype(np.float32),
    "scan": lambda t, i, w: lax.map(lambda x: bags(t, *x), (i[None], w[None])),
    "remat": jax.checkpoint(jax.jit(bags)),
    "own check": with_own_check,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_under_accelerate(name):
    expected = reports(PROGRAMS[name])
    assert expected["sound"] == [None] * 3
    assert "out-of-bounds" in expected["too large"][0]
    assert reports(jg.accelerate(PROGRAMS[name])) == expected


def loss(fn):
    return lambda t, i, w: fn(t, i, w).sum()


def mapped(fn):
    return lambda t, i, w: jax.vmap(fn, (None, 0, 0))(t, i[None], w[None])


@pytest.mark.parametrize(
    "use",
    [
        lambda change, fn: change(jax.grad(loss(fn), (0, 2))),
        lambda change, fn: jax.grad(loss(change(fn)), (0, 2)),
        lambda change, fn: jax.grad(loss(jax.jit(change(fn))), (0, 2)),
        lambda change, fn: mapped(change(fn)),
        lambda change, fn: change(change(jax.jit(fn))),
    ],
    ids=["grad inside", "grad outside", "grad of jit", "vmap", "twice"],
)
@pytest.mark.parametrize("name", ["bags", "messages", "hidden products"])
def test_under_other_transformations(name, use):
    fn = PROGRAMS[name]
    assert reports(use(jg.accelerate, fn), KINDS[2:]) == reports(use(lambda f: f, fn), KINDS[2:])


def test_a_function_that_was_traced_before_and_an_eager_call():
    ours, args = jax.jit(jg.accelerate(bags)), INPUTS["too large"]
    expected = ours(*args)
    assert engines.lowered_calls(checkify.checkify(ours, checkify.index_checks), *args)
    for fn in (ours, jg.accelerate(bags)):
        error, result = checkify.checkify(fn, checkify.index_checks)(*args)
        assert "index 12 is out of bounds for axis 0 with size 10" in error.get()
        assert_array_equal(result, expected)


def test_the_kept_equations_use_no_key_and_no_sparse_matrix():
    with settings.changed(jax_debug_key_reuse=True):
        drawn = jax.jit(jg.accelerate(lambda key: TABLE[jax.random.randint(key, (3,), 0, 9)]))
        assert drawn(jax.random.key(0)).shape == (3, 4)
    sparse = pytest.importorskip("jax.experimental.sparse")
    product = sparse.sparsify(jg.accelerate(lambda matrix, t: matrix @ t[PICKS[0]]))
    assert_array_equal(product(sparse.BCOO.fromdense(WEIGHTS), TABLE), WEIGHTS @ TABLE[PICKS[0]])


def test_an_effect_happens_once():
    seen = []

    def fn(t, i, w):
        jax.debug.callback(seen.append, bags(t, i, w))
        return t[i]

    checkify.checkify(jg.accelerate(fn), checkify.all_checks)(*INPUTS["sound"])
    jax.effects_barrier()
    assert len(seen) == 1


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    program = programs.Program(seed)
    inputs = {"drawn": (program.floats, program.indices)}
    # JAX's own index checks fail directly inside a `remat`.
    kinds = KINDS[1:2] if "remat" in str(jax.make_jaxpr(program)(*inputs["drawn"])) else KINDS[:2]
    assert reports(jg.accelerate(program), kinds, inputs) == reports(program, kinds, inputs)


@pytest.mark.parametrize("name", sorted({*PROGRAMS} - {"scatter", "elements"}))
def test_under_value_and_sparse_grad(name):
    ours, plain = (f(loss(PROGRAMS[name])) for f in (jg.value_and_sparse_grad, jax.value_and_grad))
    assert reports(ours, KINDS[::2]) == reports(plain, KINDS[::2])


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_the_unused_places_of_a_sparse_step_are_no_error(dtype, reduce):
    optimizer = optax.adam(0.1)

    def step(t, i, w):
        t = t.astype(dtype)
        rows = jg.value_and_sparse_grad(lambda t: jg.gather_reduce(t, i, reduce=reduce).sum())(t)[1]
        return jg.sparse_update(optimizer, rows, optimizer.init(t), t), rows.todense()

    for fn in (step, mapped(step)):
        found = reports(fn, [checkify.index_checks | checkify.nan_checks])
        assert found["sound"] == [None]
        assert "index 12 is out of bounds" in found["too large"][0]


NUMBERS = lax.GatherDimensionNumbers((2,), (0,), (0,))
ADDED = lax.ScatterDimensionNumbers(*NUMBERS)


def taken(t, i, **options):
    return t.at[i].get(**{"mode": "fill", "fill_value": 0, **options})


NAMESAKES = {
    "gather": [
        lambda t, i, w, m=m: m.gather(t, jnp.abs(i)[..., None], NUMBERS, (1, 4)) for m in (jg, lax)
    ],
    "take": [lambda t, i, w, m=m: m.take(t, i, 0) for m in (jg, jnp)],
    "take in remat": [jax.checkpoint(lambda t, i, w, m=m: m.take(t, i, 0)) for m in (jg, jnp)],
    "take, clipped": [lambda t, i, w, m=m: m.take(t, i, 0, mode="clip") for m in (jg, jnp)],
    "take, wrapped": [lambda t, i, w, m=m: m.take(t, i, 0, mode="wrap") for m in (jg, jnp)],
    "take_along_axis": [lambda t, i, w, m=m: m.take_along_axis(t[:, :3], i, 0) for m in (jg, jnp)],
    "gather_elements": (
        lambda t, i, w: jg.gather_elements(t[:, :3], i, 0),
        lambda t, i, w: jnp.take_along_axis(t[:, :3], i, 0),
    ),
    "index": (lambda t, i, w: jg.index(t, (i % 10, i // 3)), lambda t, i, w: t[i % 10, i // 3]),
    "gather_windows": (
        lambda t, i, w: jg.gather_windows(t, jnp.abs(i[0, :, None]), (2, 4)),
        lambda t, i, w: jax.vmap(lambda k: lax.dynamic_slice_in_dim(t, k, 2))(jnp.abs(i[0])),
    ),
    "scatter_add": [
        lambda t, i, w, m=m: m.scatter_add(t, jnp.abs(i)[..., None], t[:6].reshape(2, 3, 4), ADDED)
        for m in (jg, lax)
    ],
    "segment_sum": [
        lambda t, i, w, m=m: m.segment_sum(t[4:].at[4].set(t[2]), jnp.abs(i).ravel(), 10)
        for m in (jg, jax.ops)
    ],
    "gather_sum": (jg.gather_sum, lambda t, i, w: (taken(t, i) * w[..., None]).sum(1)),
    "gather_sum, unweighted": (
        lambda t, i, w: jg.gather_sum(t, i),
        lambda t, i, w: taken(t, i).sum(1),
    ),
    "gather_reduce": (
        lambda t, i, w: jg.gather_reduce(t, IDS, segment_ids=jnp.abs(i).ravel(), num_segments=10),
        lambda t, i, w: segment_sum(t[IDS], jnp.abs(i).ravel(), 10),
    ),
    "gather_reduce, max": (
        lambda t, i, w: jg.gather_reduce(t, i, reduce="max"),
        lambda t, i, w: taken(t, i).max(1),
    ),
    **{
        f"gather_dot, {mode}": (
            lambda t, i, w, mode=mode: jg.gather_dot(t, IDS, t, i.ravel(), mode=mode),
            lambda t, i, w, mode=mode: (t[IDS] * taken(t, i.ravel(), mode=mode)).sum(-1),
        )
        for mode in ("fill", "clip")
    },
}


@pytest.mark.parametrize("name", NAMESAKES)
def test_a_direct_call_reports_what_its_namesake_does(name):
    assert reports(NAMESAKES[name][0]) == reports(NAMESAKES[name][1])


@pytest.mark.parametrize(
    "fn",
    [
        lambda t, i, w: jg.take(t, i, 0, mask=jnp.abs(i) < 10),
        lambda t, i, w: jg.gather_sum(t, i, w, mask=(jnp.abs(i) < 10) & (w > 0) & (i != 2)),
        lambda t, i, w: jg.gather_windows(t, i[..., None], (2, 4), mode="edge"),
        lambda t, i, w: jg.gather_reduce(t, i.ravel(), offsets=np.int32([2, 3, 4]), reduce="max"),
    ],
)
def test_a_slot_that_does_not_count_is_no_error(fn):
    assert set(map(tuple, reports(jax.grad(loss(fn)), KINDS[:1]).values())) == {(None,)}


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(cpu, kind):
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        t, i, w = jax.device_put(INPUTS["too large"], (jax.P(), jax.P("x"), jax.P("x")))
        checked = functools.partial(checkify.checkify, errors=checkify.all_checks)
        assert "index 12" in jax.jit(checked(jg.gather_sum))(t, i, w)[0].get()
