"""Every optimizer takes the dense step on the touched rows and leaves the others, or is refused."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgather as jg

optax = pytest.importorskip("optax")

ROWS = 131  # no other axis has this size
RNG = np.random.default_rng(0)
PARAMS = {"table": RNG.normal(size=(ROWS, 4)).astype("f"), "w": RNG.normal(size=4).astype("f")}
BATCHES = RNG.integers(0, 30, (7, 6, 3), np.int32)


def loss(params, picks):
    return ((params["table"][picks].mean(1) @ params["w"] - 1) ** 2).sum()


def sparse_step(optimizer, carry, picks):
    value, grads = jg.value_and_sparse_grad(loss)(carry[0], picks)
    return jg.sparse_update(optimizer, grads, carry[1], carry[0], **extras(optimizer, value))


def dense_step(optimizer, carry, picks):
    value, grads = jax.value_and_grad(loss)(carry[0], picks)
    updates, state = optimizer.update(grads, carry[1], carry[0], **extras(optimizer, value))
    return optax.apply_updates(carry[0], updates), state


def extras(optimizer, value):
    if not isinstance(optimizer, optax.GradientTransformationExtraArgs):
        return {}
    return {"value": value, "grad": None, "value_fn": functools.partial(loss, picks=BATCHES[0])}


def lazy_step(optimizer, carry, picks):
    is_touched = jnp.zeros(ROWS, bool).at[picks].set(True)

    def lazily(new, old):
        if ROWS not in new.shape:
            return new
        return jnp.where(is_touched.reshape([n if n == ROWS else 1 for n in new.shape]), new, old)

    return jax.tree.map(lazily, dense_step(optimizer, carry, picks), carry)


def assert_same_steps(optimizer, reference):
    """Each from the reference's state, since Adam makes much of a rounding error near zero."""
    ours, theirs = (jax.jit(functools.partial(f, optimizer)) for f in (sparse_step, reference))
    carry = PARAMS, optimizer.init(PARAMS)
    for picks in BATCHES:
        got, carry = ours(carry, picks), theirs(carry, picks)
        assert jax.tree.structure(got) == jax.tree.structure(carry)
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(carry), strict=True):
            if not jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
                assert_allclose(a, b, rtol=2e-3, atol=1e-5)


def refusal(optimizer):
    try:
        jax.eval_shape(
            functools.partial(sparse_step, optimizer), (PARAMS, optimizer.init(PARAMS)), BATCHES[0]
        )
    except ValueError as error:
        assert "params['table'] cannot be cut by rows" in str(error)
        assert "optax.multi_transform" in str(error)
        return str(error)
    return None


# What Optax's optimizers and transformations need, by the names of their parameters.
ARGUMENTS = {
    **dict.fromkeys(("learning_rate", "step_size", "max_norm", "max_delta", "clipping"), 0.1),
    **dict.fromkeys(("threshold", "decay", "eta", "gamma", "weight_decay"), 0.5),
    **dict.fromkeys(("inner", "opt", "base_optimizer"), optax.adam(0.1)),
    **dict.fromkeys(("max_consecutive_errors", "every_k_schedule"), 3),
    "key": 0,
    "step_size_fn": optax.linear_schedule(1, 0.1, 5),
}


def exported():
    """Each function of Optax that makes a transformation from those arguments alone."""
    for module in (optax, optax.contrib):
        for name, make in vars(module).items():
            is_function = inspect.isfunction(make) or isinstance(make, functools.partial)
            returns = inspect.signature(make).return_annotation if is_function else ""
            if "GradientTransformation" not in str(returns) and name != "MultiSteps":
                continue
            parameters = inspect.signature(make).parameters.values()
            needed = [
                p.name
                for p in parameters
                if p.default is p.empty or p.name in ("key", "learning_rate")
            ]
            if {*needed} <= {*ARGUMENTS}:
                yield pytest.param(
                    functools.partial(make, **{n: ARGUMENTS[n] for n in needed}), id=name
                )


MUST_WORK = {
    *("sgd", "adagrad", "adam", "adamw", "adamax", "adabelief", "adadelta", "adan", "amsgrad"),
    *("lion", "nadam", "radam", "rmsprop", "rprop", "yogi", "novograd", "noisy_sgd", "sign_sgd"),
    *("polyak_sgd", "clip", "clip_by_global_norm", "clip_by_block_rms", "apply_if_finite"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", list(exported()))
def test_all_that_optax_exports(make, request):
    optimizer = make()
    try:
        jax.eval_shape(
            functools.partial(dense_step, optimizer), (PARAMS, optimizer.init(PARAMS)), BATCHES[0]
        )
    except (TypeError, ValueError, AttributeError):
        assert request.node.callspec.id not in MUST_WORK
        pytest.skip("its dense step needs other arguments")
    if refusal(optimizer):
        assert request.node.callspec.id not in MUST_WORK
    else:
        assert_same_steps(optimizer, lazy_step)


def test_that_list_is_whole():
    assert {each.id for each in exported()} >= MUST_WORK | {"lamb", "MultiSteps", "muon", "lbfgs"}


def stateful(init, update):
    def each_leaf(grads, state, _=None):
        pairs = {name: update(grads[name], state[name]) for name in grads}
        return tuple({name: pair[n] for name, pair in pairs.items()} for n in (0, 1))

    return optax.GradientTransformation(functools.partial(jax.tree.map, init), each_leaf)


def row_wise_adagrad(keepdims):
    def squares(x):
        return (x**2).mean(tuple(range(1, x.ndim)), keepdims=keepdims)

    def update(g, sums):
        sums += squares(g)
        return -0.3 * g / jnp.sqrt(sums.reshape(-1, *[1] * (g.ndim - 1))), sums

    return stateful(lambda x: 0.1 + 0 * squares(x), update)


def scaled_by(statistic):
    return optax.stateless_with_tree_map(lambda g, _: -0.1 * g / (1 + jnp.abs(statistic(g))))


BY_ROW = np.linspace(0.1, 1, ROWS, dtype=np.float32)
EXACT = {
    "frozen by size": optax.multi_transform(
        {"large": optax.set_to_zero(), "small": optax.sgd(0.1)},
        functools.partial(jax.tree.map, lambda x: "large" if x.size > 200 else "small"),
    ),
    "block rms": optax.chain(optax.clip_by_block_rms(0.01), optax.sgd(0.1)),
    "clipped afterwards": optax.chain(
        stateful(
            lambda x: jnp.full_like(x, 0.1), lambda g, s: (g / jnp.sqrt(s + g * g), s + g * g)
        ),
        optax.clip_by_global_norm(0.5),
        optax.sgd(0.1),
    ),
    "adagrad, clipped twice": optax.chain(
        optax.clip(0.5), optax.adagrad(0.3), optax.clip_by_global_norm(0.1)
    ),
    "state of [rows]": row_wise_adagrad(False),
    "state of [rows, 1]": row_wise_adagrad(True),
    "state with the rows last": stateful(
        lambda x: jnp.ones(x.shape[::-1]), lambda g, s: (-0.1 * g / s.T, s + g.T**2)
    ),
    "a rate for each row": optax.stateless_with_tree_map(
        lambda g, _: -0.1 * g * (BY_ROW[:, None] if g.ndim == 2 else 1)
    ),
    "a rate by position": optax.stateless_with_tree_map(
        lambda g, _: -g / (9 + jax.lax.broadcasted_iota(g.dtype, g.shape, 0))
    ),
    "a frozen column": optax.stateless_with_tree_map(lambda g, _: -0.1 * g.at[..., 0].set(0)),
    "picked columns": scaled_by(lambda g: g[..., np.int32([2, 0, 0, 1])]),
    "a row's median": scaled_by(lambda g: jnp.median(g, -1, keepdims=True)),
    "mean": scaled_by(lambda g: (g + 0.5).mean()),
    "variance": scaled_by(jnp.std),
    "maximum": scaled_by(lambda g: (-jnp.abs(g) - (g != 0)).max() + g.min()),
    "columns": scaled_by(lambda g: jnp.exp(g / 9).sum(0)),
    "vdot": scaled_by(lambda g: jnp.vdot(g, g)),
    "Gram matrix": scaled_by(lambda g: jnp.sum(g.T @ g)),
    "count": scaled_by(lambda g: (g == 0).sum() / 100 + (g == 0).all() + (g == 0).any()),
    "if finite": optax.apply_if_finite(optax.adagrad(0.3), 2),
    "injected": optax.inject_hyperparams(optax.sgd)(0.1),
    "extra arguments": optax.polyak_sgd(0.1),
}


@pytest.mark.parametrize("name", EXACT)
def test_these_equal_the_dense_step(name):
    assert_same_steps(EXACT[name], dense_step)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.join_schedules([lambda _: 0.0, lambda _: 0.1], [2])),
        optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, mu_dtype=jnp.bfloat16)),
        optax.conditionally_mask(optax.adam(0.1), lambda step: step > 1),
        stateful(jnp.zeros_like, lambda g, _: (-0.1 * g, g)),
    ],
)
def test_these_are_lazy(optimizer):
    assert_same_steps(optimizer, lazy_step)


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.lamb(0.1), "needs the parameter or the state of every row"),
        (optax.lars(0.1), "needs the parameter or the state of every row"),
        (optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1)), "state of every row"),
        (optax.MultiSteps(optax.sgd(0.1), 3), "saves gradients up"),
        (optax.MultiSteps(optax.adam(0.1), 3), "saves gradients up"),
        (optax.chain(optax.apply_every(2), optax.sgd(0.1)), "saves gradients up"),
        (
            scaled_by(lambda g: jnp.cumsum(g, 0)),
            r"cumsum may mix the rows \(.*test_optimizers.py:\d+",
        ),
        (optax.MultiSteps(optax.sgd(0.1), 2, should_skip_update_fn=optax.skip_not_finite), "saves"),
        (optax.apply_if_finite(optax.apply_every(2), 2), "saves gradients up"),
        (optax.conditionally_transform(optax.apply_every(2), lambda step: step > 0), "saves"),
        (stateful(jnp.zeros_like, lambda g, last: (-last, g)), "saves gradients up"),
        (scaled_by(lambda g: g[::-1]), "rev may mix the rows"),
        (scaled_by(lambda g: g[0]), "slice may mix the rows"),
        (scaled_by(lambda g: jnp.sum(g @ g.T)), "dot_general may mix the rows"),
        (scaled_by(lambda g: g.reshape(2, -1).sum(1).max()), "reshape may mix the rows"),
    ],
)
def test_these_are_refused(optimizer, reason):
    with pytest.raises(ValueError, match=reason):
        sparse_step(optimizer, (PARAMS, optimizer.init(PARAMS)), BATCHES[0])


def test_two_tables_of_one_size_may_share_a_value_for_each_row():
    def update(grads, state, _):
        rates = jnp.asarray(BY_ROW)[:, None] / 2
        return [-g * rates for g in grads], state

    tables = [jnp.asarray(PARAMS["table"])] * 2
    _, grads = jg.value_and_sparse_grad(lambda ts: (ts[0][BATCHES[0]] * ts[1][BATCHES[1]]).sum())(
        tables
    )
    found, _ = jg.sparse_update(
        optax.GradientTransformation(lambda _: (), update), grads, (), tables
    )
    for new, old, rows in zip(found, tables, grads, strict=True):
        assert_allclose(new, old - rows.todense() * BY_ROW[:, None] / 2, rtol=1e-5, atol=1e-6)
