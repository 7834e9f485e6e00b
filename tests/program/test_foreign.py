"""Primitives of other libraries: entered where JAX would trace a function, and otherwise listed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from numpy.testing import assert_allclose

import jaxgather as jg
from tests import engines

RNG = np.random.default_rng(0)
ARGS = RNG.random(1000, np.float32), 990 * RNG.random(100_000, np.float32)

pytestmark = pytest.mark.usefixtures("cpu")


def interpolate(table, x, *, taps=3):
    cells = x.astype(int)[:, None] + np.arange(taps)
    return (table[cells] * (x[:, None] - cells)).sum(1)


def primitive(rule, on_cpu=None):
    """A function of a table and places, whose derivative is on purpose not that of its lowering."""
    made = Primitive("interpolate")
    made.def_abstract_eval(lambda table, x, **_: x)
    mlir.register_lowering(made, rule)
    if on_cpu:
        mlir.register_lowering(made, on_cpu, "cpu")
    ad.defjvp(made, None, lambda t, table, x, **p: t * made.bind(7 * table, x, **p))
    batching.primitive_batchers[made] = lambda args, _, **p: (
        made.bind(args[0], args[1].ravel(), **p).reshape(args[1].shape),
        0,
    )
    return lambda table, x: made.bind(table, x, taps=4)


def traced(fn):
    return mlir.lower_fun(fn, multiple_results=False)


PLAIN = primitive(traced(interpolate))
ENTERED = {
    "plain": PLAIN,
    "nested": primitive(traced(jax.jit(lambda table, x, taps: PLAIN(table, x) * taps))),
    "for a CPU": primitive(traced(lambda _, x, taps: -x), traced(interpolate)),
}
AROUND = {
    "alone": lambda f: f,
    "grad": lambda f: jax.grad(lambda *args: f(*args).sum(), 1),
    "vmap": lambda f: lambda table, x: jax.vmap(f, (None, 0))(table, x.reshape(100, -1)),
}


@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("name", ENTERED)
def test_it_gets_loops_and_keeps_its_own_rules(name, around, is_outside):
    fn, around = ENTERED[name], AROUND[around]
    ours = around(jg.accelerate(fn)) if is_outside else jg.accelerate(around(fn))
    assert engines.generated_calls(ours, *ARGS)
    assert "not entered" not in jg.explain(ours, *ARGS)
    assert_allclose(jax.jit(ours)(*ARGS), jax.jit(around(fn))(*ARGS), 1e-4, 1e-4)


def printing(table, x, taps):
    jax.debug.callback(lambda: None)
    return interpolate(table, x)


@pytest.mark.parametrize(
    ("fn", "platform"),
    [
        (primitive(lambda *args, **p: traced(interpolate)(*args, **p)), "cpu"),
        (primitive(traced(printing)), "cpu"),
        (PLAIN, "cuda"),
    ],
    ids=["a rule of its own", "an effect", "a GPU"],
)
def test_what_is_not_entered_is_listed(fn, platform):
    report = jg.explain(jg.accelerate(fn), *ARGS, platform=platform)
    assert "not entered\n   interpolate: " in report
    assert "generated loops" not in report


def test_a_rule_that_raises_does_no_harm_where_jax_would_drop_it():
    def refuse(*_, **__):
        raise NotImplementedError

    unused = primitive(traced(refuse))
    fn = jg.accelerate(lambda *args: (unused(*args), interpolate(*args)))
    assert_allclose(jax.jit(lambda *args: fn(*args)[1])(*ARGS), interpolate(*ARGS), 1e-4, 1e-4)


def test_one_with_no_lookup_is_not_mentioned():
    fn = primitive(traced(lambda _, x, taps: jnp.sin(x)))
    assert "interpolate" not in jg.explain(jg.accelerate(fn), *ARGS)
