"""All of JAX's elementwise functions and reductions between a gather and a sum, in every type."""

import contextlib
import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgather as jg
from jaxgather._compat import ops
from jaxgather._compiler import flow
from jaxgather._compiler.chunks import chunking
from jaxgather._compiler.loops import generate, lift
from jaxgather._dispatch import log
from tests import edge_work, engines, jax_functions
from tests.jax_functions import between_gather_and_sum, with_gradients
from tests.spellings import USES, assert_close

pytestmark = pytest.mark.usefixtures("cpu")

NAMES = jax_functions.exported()
PARTS = 8  # a program holds at most one of this many parts of the functions
WITH_LOOPS = ["jnp.sin", "jnp.cos", "jnp.tanh", "jnp.exp"]  # enough work for chunks by themselves
MOST_KINDS = 6  # of equation, in a function that stands for others
TYPES = ["bfloat16", "float8_e4m3fn", "complex64", "int32", "uint8", "bool"]


def calls_of(names, dtype):
    """By name: the function and the types of its arguments, for those that take `dtype`."""
    found = {name: call for name in names if (call := jax_functions.call_of(name, dtype))}
    # For this type XLA cannot compile these, or in a reduction starts from NaN.
    faulty = ops.named(
        "bessel_i1e erf erfc erf_inv lgamma digamma polygamma zeta reduce_max reduce_min",
    )
    avoided = faulty if dtype == "float8_e4m3fn" else frozenset()
    return {
        name: call
        for name, call in found.items()
        if avoided.isdisjoint(kind[0] for kind in jax_functions.kinds_of_equation(*call))
    }


def covering(calls, dtype):
    """Few and short `calls` that still have each primitive on `dtype`. Most are compositions."""
    kinds = {name: jax_functions.kinds_of_equation(*call) for name, call in calls.items()}
    chosen, seen = {}, set()
    for name in sorted(calls, key=lambda name: len(kinds[name])):
        own = {kind[0] for kind in kinds[name] if jnp.dtype(dtype) in kind[1:]}
        if not own <= seen and len(kinds[name]) <= MOST_KINDS:
            chosen[name], seen = calls[name], seen | own
    return chosen


@contextlib.contextmanager
def hoisted():
    with engines.hoisting_at_any_size():
        yield jg.accelerate


def _fewer_with_loops(_, eqns):
    return -sum(eqn.primitive is flow.CHUNK_LOOP for eqn in eqns)


@contextlib.contextmanager
def in_chunks():
    """Also where the loops save no memory."""
    with (
        mock.patch.object(chunking._Chooser, "_gains", return_value=True),
        mock.patch.object(chunking._Chooser, "peak_of", _fewer_with_loops),
        engines.without_generated_loops(),
        log.recorded() as heard,
    ):
        yield functools.partial(jg.accelerate, chunk_bytes=600)
    assert any(isinstance(entry, chunking.Chunked) for entry in heard)


@contextlib.contextmanager
def in_generated_loops():
    with (
        mock.patch.object(lift, "MOST_ELEMENTS", math.inf),
        engines.generating_at_any_cost() as heard,
    ):
        yield jg.accelerate
    assert any(isinstance(entry, generate.Generated) and entry.calls for entry in heard)


def check(calls, uses, **options):
    program = between_gather_and_sum([fn for fn, _ in calls.values()])
    args = [jax_functions.tables_of(types) for _, types in calls.values()], *jax_functions.ends()
    exact = {"xla_allow_excess_precision": False, **options}
    expected = jax.jit(uses[0](lambda f: f, program)).lower(*args).compile(exact)(*args)
    wrong = []
    for way, use in zip((hoisted, in_chunks, in_generated_loops), (*uses, uses[1]), strict=True):
        with way() as accelerate:
            traced = jax.jit(use(accelerate, program)).trace(*args)
            got = traced.lower().compile(exact)(*args)
        assert way is not hoisted or "once for each row" in str(traced.jaxpr)
        for name, *both in zip(calls, got, expected, strict=True):
            for a, b in zip(*map(jax.tree.leaves, both), strict=True):
                size = np.abs(b[np.isfinite(b)]).max(initial=1)
                if not np.allclose(a, b, 0, 1e-5 * size, equal_nan=True):
                    wrong.append(f"{name}, {way.__name__}: {a.ravel()[:4]} for {b.ravel()[:4]}")
    assert wrong == []


def check_values(calls, **options):
    check(calls, [lambda change, fn: change(fn)] * 2, **options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
def test_every_primitive_in_other_types(dtype):
    """`python -m tests.fuzz` also runs the functions that add none, and more types."""
    check_values(covering(calls_of(NAMES, dtype), dtype))


def differentiable(calls):
    found = {name: call for name, call in calls.items() if jax_functions.is_differentiable(*call)}
    found.pop("special.expn", None)  # its rule closes over its order, and fails in `grad(jit(f))`
    return found


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_function_and_its_gradient_in_float32(part):
    calls = calls_of(NAMES[part::PARTS], "float32")
    smooth = differentiable(calls)
    outside, inside = (
        lambda change, fn: with_gradients(change(fn)),
        lambda change, fn: change(with_gradients(fn)),
    )
    check(smooth, [outside, inside])
    if others := {name: call for name, call in calls.items() if name not in smooth}:
        check_values(others | calls_of(WITH_LOOPS, "float32"))


def test_every_function_can_be_planned():
    """Nothing is compiled, so that it is quick enough for each version of JAX."""
    calls = calls_of(NAMES, "float32")
    for chosen, around in ((calls, lambda f: f), (differentiable(calls), with_gradients)):
        program = between_gather_and_sum([fn for fn, _ in chosen.values()])
        args = [jax_functions.tables_of(x) for _, x in chosen.values()], *jax_functions.ends()
        with hoisted() as accelerate:
            planned = jax.jit(accelerate(around(program))).trace(*args)
        assert "once for each row" in str(planned.jaxpr)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "fn",
    [jnp.hypot, jnp.arctan2, lambda x, y: jnp.frexp(x)[0] * y],
    ids=["hypot", "arctan2", "frexp"],
)
def test_a_function_of_several_results_on_an_edge_vector(fn, use):
    def on_edges(p, s, r):
        return sum(fn(*d.T[:2]) for d in (p["x"][s] - p["x"][r], p["x"][s]))

    args = edge_work.arguments(100, 5000, 4)
    assert_close(*(jax.jit(USES[use](x, on_edges))(*args) for x in (jg.accelerate, lambda f: f)))


@pytest.mark.parametrize(
    "name",
    [
        *("jnp.hypot", "jnp.frexp", "jnp.where", "jnp.clip", "jnp.nanvar", "lax.reduce_sum"),
        *("lax.argmax", "lax.integer_pow", "nn.logsumexp", "nn.relu", "special.polygamma"),
    ],
)
def test_the_search_finds_functions_of_each_kind(name):
    assert name in NAMES
    assert jax_functions.call_of(name, "float32")
