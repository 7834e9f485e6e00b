"""`autotune` on real programs. A stand-in for the search makes the choices, so nothing is timed."""

import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxgather as jg
from jaxgather._program.tuning.search import Search
from tests import engines, processes

TABLE = np.arange(4000 * 32, dtype=np.float32).reshape(4000, 32) % 7
MANY = np.arange(2048 * 8, dtype=np.int32).reshape(2048, 8) * 13 % 4000
FEW = MANY[:2]


@pytest.fixture(autouse=True)
def on_cpu(cpu):
    pass


def bags(table, picks):
    return table[picks].sum(1)


def finding(choose):
    """`choose` gets each group's kernels, of which the first is XLA's. It returns one, or None."""

    def run(search):
        choices = {}
        for _ in range(2):  # a sum that is given to XLA uncovers its gather
            search.subject.build(choices)
            choices = {group: choose(names) for group, names in search.subject.options().items()}
        return None if None in choices.values() else choices

    return mock.patch.object(Search, "run", autospec=True, side_effect=run)


def native(kernels):
    return kernels[1]


def xla(kernels):
    return kernels[0]


def plain(_):
    return None


@pytest.mark.parametrize(
    ("picks", "choose", "expected"), [(FEW, native, ["reduce"]), (MANY, xla, []), (MANY, plain, [])]
)
@pytest.mark.parametrize("fn", [bags, jax.jit(bags)], ids=["plain", "jitted"])
def test_the_choice_overrides_the_cost_rule(fn, picks, choose, expected):
    assert engines.lowered_calls(jg.accelerate(fn), TABLE, picks) != expected
    with finding(choose):
        tuned = jg.autotune(fn, TABLE, picks)
    assert engines.lowered_calls(tuned, TABLE, picks) == expected
    assert_array_equal(tuned(TABLE, picks), bags(TABLE, picks))


def test_other_shapes_and_platforms_get_the_defaults():
    with finding(xla):
        tuned = jg.autotune(bags, TABLE, MANY)
    assert "autotune measured" in jg.explain(tuned, TABLE, MANY)
    assert "autotune measured" not in jg.explain(tuned, TABLE, MANY, platform="cuda")
    assert engines.lowered_calls(tuned, TABLE, MANY[1:]) == ["reduce"]
    assert engines.lowered_calls(jax.vmap(tuned, (None, 0)), TABLE, MANY[None]) == ["reduce"]


def test_a_real_search_shows_progress_and_consumes_nothing(capsys):
    step = jax.jit(lambda t, i: t - jax.grad(lambda t: bags(t, i).sum())(t), donate_argnums=0)
    table = jnp.array(TABLE)
    tuned = jg.autotune(step, table, MANY, seconds=0.5)
    assert "kept: plain JAX" in capsys.readouterr().err
    assert_array_equal(table, TABLE)
    assert_array_equal(tuned(table, MANY), step(TABLE, MANY))
    assert table.is_deleted(), "the tuned function still donates"


def test_a_ref_is_not_written_while_timing():
    def count(ref, picks):
        ref[...] = ref[...].at[picks].add(1)

    ref = jax.new_ref(jnp.zeros((4000, 32)))
    jg.autotune(count, ref, MANY, seconds=0.1)
    assert not ref[...].any()


@pytest.mark.parametrize(("choose", "expected"), [(native, ["reduce"]), (plain, [])])
def test_a_hit_in_the_cache_times_nothing(tmp_path, choose, expected):
    path = tmp_path / "new folder" / "tuned.json"
    with finding(choose) as search:
        for _ in range(2):
            tuned = jg.autotune(lambda t, i: bags(t, i), TABLE, FEW, cache=path)
            assert engines.lowered_calls(tuned, TABLE, FEW) == expected
    assert search.call_count == 1


def test_another_program_or_version_misses_and_keeps_the_other_entries(tmp_path):
    path = tmp_path / "tuned.json"
    with finding(native) as search:
        jg.autotune(bags, TABLE, FEW, cache=str(path))
        jg.autotune(bags, TABLE, MANY, cache=path)
        jg.autotune(lambda t, i: bags(t, i) * 2, TABLE, FEW, cache=path)
        with mock.patch("importlib.metadata.version", return_value="99"):
            jg.autotune(bags, TABLE, FEW, cache=path)
    assert search.call_count == len(json.loads(path.read_text())) == 4


def test_an_entry_that_names_an_unknown_kernel_gives_the_default(tmp_path):
    with finding(lambda _: "gone"):
        tuned = jg.autotune(bags, TABLE, MANY, cache=tmp_path / "tuned.json")
    assert engines.lowered_calls(tuned, TABLE, MANY) == ["reduce"]


@pytest.mark.parametrize("text", [b"", b'{"a": ', b"[1]", b'{"a": {"kernels": 3}}', b"\xff\x00"])
def test_a_damaged_cache_is_rewritten(tmp_path, text):
    path = tmp_path / "tuned.json"
    path.write_bytes(text)
    with finding(native), pytest.warns(RuntimeWarning, match="tuned.json is damaged"):
        jg.autotune(bags, TABLE, FEW, cache=path)
    (entry,) = json.loads(path.read_text()).values()
    assert "bag sums" in entry["kernels"].values()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jg.autotune(TABLE, FEW), "fn must be a function"),
        (lambda: jg.autotune(bags, TABLE, FEW, seconds=0), "seconds must be a positive"),
        (lambda: jg.autotune(bags, TABLE, FEW, cache="."), "cache must be the path"),
        (lambda: jg.autotune(bags, jax.eval_shape(jnp.sin, TABLE), FEW), "must hold real arrays"),
        (lambda: jax.jit(lambda t: jg.autotune(bags, t, FEW))(TABLE), "outside jit"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


WORKER = """
import numpy as np, jaxgather as jg
from unittest import mock
from jaxgather._program.tuning import subject
args, now = (np.ones((64, 8), np.float32), np.zeros((4, 4), np.int32)), [0.0]
def prepared(program):
    # By its own clock, only the first process finds the kernel faster.
    text = program._jitted.lower(*program._args).as_text()
    seconds = 0.01 if ("jaxgather_reduce" in text) == (jax.process_index() == 0) else 0.02
    return lambda: now.append(now[-1] + seconds)
subject._Program.prepared = prepared
with mock.patch("jaxgather._program.tuning.autotune.time", perf_counter=lambda: now[-1]):
    for _ in range(2):  # only the first process finds the file again
        fn = jg.autotune(lambda t, i: t[i].sum(1), *args, cache=f"{folder}/{jax.process_index()}")
print(jg.explain(fn, *args).splitlines()[3].strip())
"""


@pytest.mark.slow
def test_two_processes_take_the_same_choices(tmp_path):
    first, second = processes.run_two(f"folder = {str(tmp_path)!r}" + WORKER)
    assert first == second == "native: bag sums"
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
