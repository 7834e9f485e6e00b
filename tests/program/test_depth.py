"""Planning takes linear work. It is counted in Python's calls, since a test times nothing."""

import cProfile
import gc
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxgather as jg
from benchmarks import deep
from jaxgather._backends import machine
from jaxgather._compiler.chunks import sharing
from tests import edge_work
from tests.program.chunked import ARGS, chunked, loops, unchanged
from tests.spellings import assert_close, summed

pytestmark = pytest.mark.usefixtures("cpu")


def calls(model, use):
    profile, (loss, args) = cProfile.Profile(), model
    jax.clear_caches()
    profile.runcall(lambda: jax.jit(deep.USES[use](jg.accelerate, loss)).lower(*args))
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
@pytest.mark.parametrize("use", deep.USES)
@pytest.mark.parametrize("name", deep.MODELS)
def test_a_layer_takes_no_more_work_in_a_deeper_model(monkeypatch, plan_for, name, use):
    monkeypatch.setattr(machine, "host_memory", lambda: 2**50)  # or only deep models are chunked
    plan_for(2)
    few, many = (calls(deep.MODELS[name](layers), use) / layers for layers in (5, 15))
    assert many < 1.1 * few


def layers(p, s, r):
    h = p["h"]
    for n in range(4):
        with jax.named_scope(f"layer{n}"), jax.named_scope("messages"):
            h = jnp.tanh(summed(p, jnp.tanh(h[s] * p["g"][r] @ (p["w"] * (n + 1))), r) / 99)
    return h


def test_equal_loops_are_lowered_once_and_keep_their_layers_names():
    with mock.patch.object(sharing, "run_loop", wraps=sharing.run_loop) as traces:
        lowered = jax.jit(chunked(layers)).lower(*ARGS)
    assert len(loops(chunked(layers))) == 4
    assert traces.call_count == 2  # the first layer, and the others
    if jax.__version_info__ < (0, 11):  # later versions may paste the one lowering at each use
        assert lowered.as_text().count("stablehlo.dot_general") == 2
    compiled = lowered.compile()
    dots = [line for line in compiled.as_text().splitlines() if "/dot_general" in line]
    assert {n for line in dots for n in range(4) if f"layer{n}" in line} == {0, 1, 2, 3}
    assert all(line.count("layer") - line.count("layers") == 1 for line in dots)
    assert_close(compiled(*ARGS), jax.jit(layers)(*ARGS))


def test_regions_whose_layers_feed_each_other():
    """One loop for both layers of either region would have to wait for the other region's."""

    def fn(p, s, r):
        def step(h, count):
            return summed(p, edge_work.messages(p, s[:count], r[:count], h), r[:count]) / 99

        a, b = step(p["h"], 6007), step(p["g"], 5003)
        return step(b, 6007) * step(a, 5003) + step(a + b, 4001)

    for use in deep.USES.values():
        ours, theirs = (use(x, lambda *args: fn(*args).sum()) for x in (chunked, unchanged))
        assert len(loops(ours)) >= 5
        assert_close(jax.jit(ours)(*ARGS), jax.jit(theirs)(*ARGS))


@pytest.mark.parametrize("was_on", [True, False])
def test_the_garbage_collector_is_left_as_it_was(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        jax.jit(chunked(layers)).lower(*ARGS)
        assert gc.isenabled() == was_on
    finally:
        gc.enable()
