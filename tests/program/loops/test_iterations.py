"""A `scan` or a `while_loop` whose slots are independent runs as one generated loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from tests import engines, guarded

SIZE, SLOTS = 211, 1003
RNG = np.random.default_rng(0)
# Small whole numbers, so that no rounding can differ. Some links are out of range.
ARGS = jax.device_put(
    (
        RNG.integers(-3, 4, (SIZE, 3)).astype(np.float32),
        RNG.integers(-2, SIZE + 2, SIZE, np.int32),
        RNG.integers(0, SIZE, SLOTS, np.int32),
    )
)

pytestmark = pytest.mark.usefixtures("cpu")


def for_each(one):
    return jax.vmap(one, (None, None, 0))


def walk(table, links, start):
    """Slots take different numbers of steps, and some none."""

    def step(state):
        node, total, count = state
        return links[node], total + table[node], count + 1

    def goes_on(state):
        return (state[0] % 7 != 0) & (state[2] < 50)

    return lax.while_loop(goes_on, step, (start, jnp.zeros(3), 0))


def best_few(table, links, start):
    """Each slot carries a short list, which it searches, reads and writes at computed places."""

    def step(n, state):
        node, values, nodes = state
        worst, value = jnp.argmax(values), table[node, n % 3]
        replaced = values.at[worst].set(value), nodes.at[worst].add(node)
        return links[node], *lax.cond(value < values[worst], lambda: replaced, lambda: state[1:])

    return lax.fori_loop(0, 40, step, (start, jnp.full(12, jnp.inf), jnp.zeros(12, int)))


def stacked(table, links, starts, reverse=False):
    def step(nodes, x):
        shift, flags = x
        return links[nodes + shift] + flags, (table[nodes], shift)

    xs = jnp.arange(37) % 5, (starts + jnp.arange(37)[:, None]) % 2 == 0
    return lax.scan(step, starts, xs, reverse=reverse)


def counted(table, links, starts):
    """The slots share a count that is not known when the program is compiled, and a branch."""
    branches = [lambda x: links[x], lambda x: x + table[x, 1].astype(int), lambda x: x // 2]
    return lax.fori_loop(0, 40 + links[0] % 3, lambda n, x: lax.switch(n % 3, branches, x), starts)


def searching(table, links, starts):
    def step(x, _):
        turn = lax.complex(
            *table[jnp.searchsorted(jnp.arange(SIZE) * 2.0, x.real * 9) % SIZE].T[:2]
        )
        return turn + x.conj(), None

    return lax.scan(step, starts * (1 + 1j), length=35)[0]


def narrow(table, links, starts):
    def step(state, _):
        node, total, flag = state
        return (
            links[node],
            total / 2 + table.astype(total.dtype)[node, 0],
            flag ^ (node > 99),
        ), flag

    return lax.scan(step, (starts, jnp.zeros(SLOTS, jnp.float16), starts > 5), length=9)[1]


PROGRAMS = {
    "while under vmap": for_each(walk),
    "two axes of slots": lambda t, k, s: jax.vmap(for_each(walk), (None, None, 1))(
        t, k, s.reshape(17, 59)
    ),
    "a short axis of slots": lambda t, k, s: jax.vmap(for_each(walk), (None, None, 0))(
        t, k, s[:1002].reshape(-1, 2)
    ),
    "a list for each slot": for_each(best_few),
    "stacked inputs and results": stacked,
    "in reverse": lambda *args: stacked(*args, reverse=True),
    "a shared count": counted,
    "a search in each step": searching,
    "narrow carries": narrow,
    "slots in pairs": lambda _, k, s: lax.fori_loop(0, 40, lambda _, x: k[x - x[::-1]], s),
}


def xla_loops(fn, *args):
    return jax.jit(fn).lower(*(args or ARGS)).as_text().count("stablehlo.while")


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_result_is_the_same_and_no_loop_is_left_to_xla(name):
    fn = PROGRAMS[name]
    with engines.generating_at_any_cost(), guarded.guard_pages():
        assert xla_loops(jg.accelerate(fn)) == 0
        got = jax.jit(jg.accelerate(fn))(*ARGS)
    jax.tree.map(assert_array_equal, got, jax.jit(fn)(*ARGS))


def test_it_is_the_default_with_vmap_outside_too():
    ours = for_each(jg.accelerate(walk))
    assert xla_loops(ours) == 0
    jax.tree.map(assert_array_equal, jax.jit(ours)(*ARGS), jax.jit(for_each(walk))(*ARGS))


@pytest.mark.parametrize("is_outside", [False, True])
def test_derivatives(is_outside):
    def loss(table, links, starts):
        def step(state, _):
            node, x = state
            return (links[node], jnp.tanh(x + table[node, 0])), None

        return lax.scan(step, (starts, starts / SIZE), length=120)[0][1].sum()

    ours = jax.grad(jg.accelerate(loss)) if is_outside else jg.accelerate(jax.grad(loss))
    assert xla_loops(ours) == 1  # the backward pass, whose slots add into one table
    assert_allclose(jax.jit(ours)(*ARGS), jax.grad(loss)(*ARGS), 1e-4, 1e-4)


DEPENDENT = {
    "read each other": lambda links, x: links[x[x]],
    "carry a large table": lambda links, x: links[(x + jnp.roll(x, 1)) % SIZE],
    "scatter into one table": lambda links, x: links[x.at[x].add(1)],
    "reduces a long axis": lambda links, x: links[(x + x.max()) % SIZE],
    "at sort": lambda links, x: links[jnp.sort(x)],
}


@pytest.mark.parametrize("reason", DEPENDENT)
def test_slots_that_depend_on_each_other_take_their_steps_together(reason):
    def fn(_, links, starts):
        links = links % SIZE
        before = lax.fori_loop(0, 40, lambda _, x: DEPENDENT[reason](links, x), starts)
        return for_each(walk)(_, links, before)

    assert xla_loops(jg.accelerate(fn)) == 1
    assert reason in jg.explain(jg.accelerate(fn), *ARGS)
    jax.tree.map(assert_array_equal, jax.jit(jg.accelerate(fn))(*ARGS), jax.jit(fn)(*ARGS))


@pytest.mark.parametrize("winner", [jnp.argmax, jnp.argmin])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool"])
def test_the_first_extreme_or_nan_wins(winner, dtype):
    values = RNG.choice(np.float32([np.nan, -0.0, 0, 1, 1, -1, np.inf, -np.inf]), (SIZE, 5))
    args = jnp.asarray(values).astype(dtype), RNG.integers(0, SIZE, 5000)

    def fn(table, rows):
        return winner(table[rows] * (rows > 3)[:, None], 1)

    with engines.generating_at_any_cost():
        assert "argm" not in jax.jit(jg.accelerate(fn)).lower(*args).as_text()
        assert_array_equal(jax.jit(jg.accelerate(fn))(*args), fn(*args))
