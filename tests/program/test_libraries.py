"""The training loops of Flax NNX, Equinox and NumPyro, as the docs give them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgather as jg
from tests import engines

optax = pytest.importorskip("optax")
pytestmark = pytest.mark.usefixtures("cpu", "at_any_cost")

TOKENS = np.random.default_rng(0).integers(0, 20, (3, 12), np.int32)


def assert_close(got, expected):
    def compare(a, b):
        is_key = jnp.issubdtype(a.dtype, jax.dtypes.prng_key)
        assert_allclose(
            *(jax.random.key_data(x) if is_key else x for x in (a, b)), rtol=2e-3, atol=2e-3
        )

    jax.tree.map(compare, got, expected)


@pytest.fixture
def nnx():
    # NNX imports JAX's internals, so for a while after each release of JAX it may fail to load.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_model(nnx, tx=None):
    rngs = nnx.Rngs(0)
    dropout, dense = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
    # Two of the layers are there twice, and so share their variables.
    layers = (
        nnx.Embed(30, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        dropout,
        dense,
        dropout,
        dense,
    )
    model = nnx.Sequential(*layers)
    return model, nnx.Optimizer(model, tx or optax.adagrad(0.1), wrt=nnx.Param)


def nnx_loss(model, tokens):
    return (model(tokens) ** 2).mean()


def nnx_step(nnx, model, optimizer, tokens):
    value, grads = nnx.value_and_grad(nnx_loss)(model, tokens)
    optimizer.update(model, grads)
    return value


def assert_trains_alike(nnx, step):
    ours, plain = nnx_model(nnx), nnx_model(nnx)
    reference = nnx.jit(functools.partial(nnx_step, nnx))
    for tokens in TOKENS:
        assert_close(step(*ours, tokens), reference(*plain, tokens))
    assert_close(nnx.state(ours), nnx.state(plain))
    assert ours[1].step[...] == len(TOKENS)


@pytest.mark.parametrize("how", ["jit outside", "jit inside", "eager", "only the loss"])
def test_an_nnx_step_changes_its_model_and_optimizer(nnx, how):
    def with_accelerated_loss(model, optimizer, tokens):
        value, grads = nnx.value_and_grad(jg.accelerate(nnx_loss))(model, tokens)
        optimizer.update(model, grads)
        return value

    step = functools.partial(nnx_step, nnx)
    ours = {
        "jit outside": nnx.jit(jg.accelerate(step)),
        "jit inside": jg.accelerate(nnx.jit(step)),
        "eager": jg.accelerate(step),
        "only the loss": nnx.jit(with_accelerated_loss),
    }[how]
    assert_trains_alike(nnx, ours)
    lowered = nnx.jit(ours).lower(*nnx_model(nnx), TOKENS[0])
    assert "scatter_add" in engines.native_calls(lowered.as_text())


def test_what_cannot_be_passed_on_is_refused(nnx):
    model, _ = nnx_model(nnx)
    with pytest.raises(Exception, match="Pass the model as an argument"):
        jg.accelerate(lambda: nnx_loss(model, TOKENS[0]))()
    with pytest.raises(ValueError, match="pass only the parameters there"):
        jg.value_and_sparse_grad(nnx_loss)(model, TOKENS[0])
    with pytest.raises(ValueError, match="changed the structure"):
        jg.accelerate(lambda m: m.sow(nnx.Intermediate, "seen", m(TOKENS[0])))(model)


def nnx_sparse_gradients(nnx, model, tokens):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params):
        model = nnx.merge(graph, params, rest, copy=True)
        return nnx_loss(model, tokens), nnx.state(model, nnx.Not(nnx.Param))

    (value, rest), grads = jg.value_and_sparse_grad(loss, has_aux=True)(params)
    nnx.update(model, rest)
    return value, params, grads


def test_an_nnx_step_with_sparse_gradients(nnx):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, tokens):
        value, params, grads = nnx_sparse_gradients(nnx, model, tokens)
        assert isinstance(nnx.as_pure(grads)["layers"][0]["embedding"], jg.SparseRows)
        params, state = jg.sparse_update(
            optimizer.tx, *nnx.as_pure((grads, optimizer.opt_state, params))
        )
        nnx.update(model, params)
        nnx.update(optimizer.opt_state, nnx.state(state))
        optimizer.step[...] += 1
        return value

    assert_trains_alike(nnx, step)


@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.sgd(0.1), optax.adagrad(0.1)])
def test_an_nnx_optimizer_points_to_that_recipe(nnx, tx):
    model, optimizer = nnx_model(nnx, tx)
    grads = nnx_sparse_gradients(nnx, model, TOKENS[0])[2]
    with pytest.raises((TypeError, ValueError), match=r"sparse_update.*docs/sparse\.md"):
        optimizer.update(model, grads)


@pytest.mark.parametrize("is_jitted", [False, True])
def test_an_equinox_model_with_functions_among_its_leaves(is_jitted):
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    keys, optimizer = jax.random.split(jax.random.key(0)), optax.adagrad(0.1)
    model = (
        eqx.nn.Embedding(30, 8, key=keys[0]),
        eqx.nn.MLP(8, 1, 8, 1, key=keys[1]),
        eqx.nn.Dropout(0.5),
    )

    def loss(model, tokens):
        rows = model[2](jax.vmap(model[0])(tokens), key=keys[0])
        return (jax.vmap(model[1])(rows) ** 2).sum()

    def ours(model, state, tokens):
        _, grads = jg.value_and_sparse_grad(loss)(model, tokens)
        assert isinstance(grads[0].weight, jg.SparseRows)
        assert grads[1].activation is grads[2].p is None
        return jg.sparse_update(optimizer, grads, state, model)

    def plain(model, state, tokens):
        updates, state = optimizer.update(eqx.filter_grad(loss)(model, tokens), state)
        return eqx.apply_updates(model, updates), state

    got = expected = model, optimizer.init(eqx.filter(model, eqx.is_array))
    for tokens in jnp.asarray(TOKENS):
        got = (eqx.filter_jit(ours) if is_jitted else ours)(*got, tokens)
        expected = eqx.filter_jit(jg.accelerate(plain))(*expected, tokens)
    assert got[0][1].activation is model[1].activation
    assert_close(*(eqx.filter(each, eqx.is_array) for each in (got, expected)))


@pytest.mark.slow
def test_numpyro_with_an_accelerated_kernel():
    numpyro = pytest.importorskip("numpyro", exc_type=ImportError)
    normal, infer = numpyro.distributions.Normal, numpyro.infer

    def model(groups, data):
        means = numpyro.sample("means", normal(jnp.zeros((20, 2))))
        numpyro.sample("data", normal(means[groups]), obs=data)

    def samples(change):
        kernel = infer.NUTS(model, step_size=0.1, adapt_step_size=False, max_tree_depth=3)
        kernel.sample = change(kernel.sample)
        mcmc = infer.MCMC(kernel, num_warmup=2, num_samples=5, progress_bar=False)
        mcmc.run(jax.random.key(0), TOKENS.ravel(), np.ones((36, 2), np.float32))
        return mcmc.get_samples()

    targets = []
    with engines.intercepting(lambda emit, call: targets.append(call.target) or emit(call)):
        assert_close(samples(jg.accelerate), samples(lambda sample: sample))
    assert any("scatter_add" in target for target in targets)
