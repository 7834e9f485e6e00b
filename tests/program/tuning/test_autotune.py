"""`autotune` on real programs. A stand-in for the search makes the choices, so nothing is timed."""

import concurrent.futures
import functools
import json
import os
import re
import resource
import time
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from jaxgather._compiler.chunks import budget
from jaxgather._dispatch.choice import Target
from jaxgather._dispatch.choice import choose as choose_for
from jaxgather._tools.tuning import cache
from jaxgather._tools.tuning.search import Search
from jaxgather._tools.tuning.subject import Subject
from tests import artifacts, edge_work, engines, processes
from tests.programs import sites_in

TABLE = np.arange(4000 * 32, dtype=np.float32).reshape(4000, 32) % 7
MANY = np.arange(2048 * 8, dtype=np.int32).reshape(2048, 8) * 13 % 4000
FEW = MANY[:2]
FILE_SIZE = resource.RLIMIT_FSIZE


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


def test_it_tries_sizes_of_chunks_and_keeps_the_choice(tmp_path):
    args, fn, offered = edge_work.arguments(40, 40_000, 64), edge_work.ALL["mlp"], []

    def run(search):
        offered.extend(search.subject.options()["chunks"])
        return {"chunks": "1 MiB"}

    with mock.patch.object(Search, "run", autospec=True, side_effect=run):
        tuned, cached = (jg.autotune(fn, *args, cache=tmp_path / "c.json") for _ in range(2))
    assert offered == ["4 MiB", "1 MiB", "none"]
    assert re.search(r" \d\d chunks of \d+, with \d+\.\d KiB", jg.explain(cached, *args))
    assert_allclose(tuned(*args), fn(*args), atol=1e-2)


def test_plain_jax_is_not_run_where_it_would_not_fit(monkeypatch):
    subject = Subject(edge_work.ALL["mlp"], edge_work.arguments(40, 40_000, 64), "cpu")
    monkeypatch.setattr(budget, "memory_of_device", lambda _: 16 << 20)
    assert [subject.build(x).fits for x in (None, {"chunks": "1 MiB"})] == [False, True]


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


def stored_once(path):
    """The text of a cache with one entry."""
    with finding(native):
        jg.autotune(bags, TABLE, FEW, cache=path)
    return path.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-30],
        lambda text: text.replace(b'"bag sums"', b"3"),
        lambda text: text * 2,
    ],
    ids=["cut short", "bad entry", "written twice"],
)
def test_the_bytes_of_a_damaged_cache_are_kept(tmp_path, damage):
    path = tmp_path / "tuned.json"
    sound = stored_once(path)
    path.write_bytes(damage(sound))
    path.chmod(0o600)
    with pytest.warns(RuntimeWarning, match="tuned.json is damaged; it is kept as"):
        assert stored_once(path) == sound
    (kept,) = tmp_path.glob("tuned.json.damaged-*")
    assert (kept.read_bytes(), kept.stat().st_mode & 0o777) == (damage(sound), 0o600)


@pytest.mark.parametrize(
    "text",
    [
        b'{"lr": 0.1}',
        b'{"conv": {"about": "a layer", "kernels": null}}',
        b'{"%s": {"size": 3}}' % (b"a" * 64),
        b'{"lr": ',
        b"[1]",
        b"null",
        b"\x93NUMPY\x01\x00",
        b"print(1)\n",
    ],
)
def test_another_kind_of_file_is_refused_before_any_timing(tmp_path, text):
    (path := tmp_path / "config.json").write_bytes(text)
    with finding(native) as search, pytest.raises(ValueError, match=r"cache is .*config\.json"):
        jg.autotune(bags, TABLE, FEW, cache=path)
    assert (search.call_count, path.read_bytes(), len([*tmp_path.iterdir()])) == (0, text, 1)


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(ValueError, match="something other than autotune's results"):
        jg.autotune(bags, TABLE, FEW, cache=path)


def test_links_and_the_mode_survive(tmp_path):
    real, soft, hard = (tmp_path / name for name in ("real", "soft", "hard"))
    real.touch(0o600)
    soft.symlink_to(real)
    hard.hardlink_to(real)
    assert stored_once(soft) == real.read_bytes() == hard.read_bytes() != b""
    assert (soft.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)


def test_concurrent_writers_keep_each_others_entries(tmp_path):
    keys, path = [f"{n:064x}" for n in range(120)], tmp_path / "tuned.json"
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda k: cache.write(path, k, {"about": "", "kernels": None}), keys))
    assert sorted(json.loads(path.read_text())) == keys


def test_a_reader_waits_for_a_writer(tmp_path):
    path, key, entry = tmp_path / "cache", "0" * 64, {"about": "", "kernels": None}
    cache.write(path, key, entry)
    overwrite, reads = cache._overwrite, []

    def with_a_read_midway(file, text):
        file.truncate(0)
        reads.append(reader.submit(cache.read, path, key))
        concurrent.futures.wait(reads, timeout=0.2)
        overwrite(file, text)

    with concurrent.futures.ThreadPoolExecutor() as reader:
        with mock.patch.object(cache, "_overwrite", with_a_read_midway):
            cache.write(path, "1" * 64, entry)
        assert [read.result() for read in reads] == [entry]


def test_a_failed_write_keeps_the_result_and_the_file(tmp_path):
    before, limits = stored_once(path := tmp_path / "t.json"), resource.getrlimit(FILE_SIZE)
    write = cache.write

    def on_a_full_disk(*args):
        resource.setrlimit(FILE_SIZE, (len(before) + 20, limits[1]))
        try:
            write(*args)
        finally:
            resource.setrlimit(FILE_SIZE, limits)

    failing = mock.patch.object(cache, "write", on_a_full_disk)
    with finding(xla), failing, pytest.warns(RuntimeWarning, match="could not store its result"):
        tuned = jg.autotune(bags, TABLE, MANY, cache=path)
    assert (engines.lowered_calls(tuned, TABLE, MANY), path.read_bytes()) == ([], before)


def test_a_cache_of_version_0_2_0_opens_and_keeps_its_entries(tmp_path):
    released = (artifacts.FOLDER / "v2_autotune.json").read_bytes()
    (path := tmp_path / "tuned.json").write_bytes(released)
    entries = json.loads(released)
    assert {key: cache.read(path, key) for key in entries} == entries
    assert json.loads(stored_once(path)).items() >= entries.items()


def counted_in_a_scan(table, picks):
    return jax.lax.scan(lambda t, i: (t.at[i].add(1), None), table, picks)[0]


@pytest.mark.parametrize("choose", [plain, xla, native])
def test_every_candidate_rounds_once(choose):
    args = jnp.full((4, 8), 256, jnp.bfloat16), jnp.zeros((64, 1), np.int32)
    with finding(choose):
        tuned = jg.autotune(counted_in_a_scan, *args)
    assert (counted_in_a_scan(*args)[0, 0], jax.jit(tuned)(*args)[0, 0]) == (256, 320)


@pytest.mark.parametrize("choose", [plain, xla, lambda kernels: kernels[-1]])
def test_every_candidate_sums_long_segments_in_blocks(choose):
    terms, ids = jnp.full(2**21, 0.1), jnp.arange(2**21) % 2
    for fn in (jg.segment_sum, jax.ops.segment_sum):
        summed = functools.partial(fn, num_segments=2)
        with finding(choose):
            tuned = jg.autotune(summed, terms, ids)
        assert_allclose(jax.jit(tuned)(terms, ids), 2**20 / 10, rtol=3e-4)


def test_no_choice_gives_up_repeatable_sums_on_the_emulator():
    (site,) = sites_in(lambda x, i: jg.segment_sum(x, i, 9), TABLE, MANY.ravel()[:4000])
    with engines.using("emulator"):
        chosen = choose_for(site.job.with_notes(tuned=("cpu", "lax")), site.types, Target("cpu"))
    assert not chosen.why_xla


def test_where_nothing_is_promised_the_plain_candidate_is_jaxs_own_program():
    with finding(plain):
        tuned = jg.autotune(bags, TABLE, MANY)
    assert sites_in(tuned, TABLE, MANY) == []


@pytest.mark.parametrize(
    ("fault", "is_dropped"),
    [
        (lambda x: x * (1 + 1e-6), False),
        (lambda x: x * 1.02, True),
        (lambda x: x.at[1, 3].add(1), True),
        (lambda x: x.at[0, 0].set(np.nan), True),
    ],
)
@pytest.mark.parametrize("into_ref", [False, True])
def test_a_kernel_with_another_result_is_dropped(fault, is_dropped, into_ref):
    def fn(table, picks, ref):
        if into_ref:
            ref[...] += bags(table, picks)
        return jax.random.key(0), None if into_ref else bags(table, picks)

    faulty = engines.intercepting(lambda emit, call: [fault(emit(call)[0])])
    always_wins = mock.patch.object(Search, "_beats", lambda _, __, ___, what: "bag sums" in what)
    ref = jax.new_ref(jnp.zeros((2, 32)))
    subject = Subject(fn, (TABLE, FEW, ref), "cpu")
    group = "gather_sum of 512 from float32[4000,32] to float32[2,32]"
    only_that = mock.patch.object(subject, "options", return_value={group: ["bag sums"]})
    with (
        faulty,
        always_wins,
        only_that,
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        found = Search(subject, 60, time.perf_counter, print).run()
    assert found == ({} if is_dropped else {group: "bag sums"})
    assert [("autotune drops bag sums" in str(w.message)) for w in said] == [True] * is_dropped


def test_a_result_that_is_only_rounding_drops_nothing_and_needs_no_transfer():
    def fn(table, picks):
        sums = bags(table / 7, picks)
        return sums, (sums - sums.mean(0)).mean(0)

    subject = Subject(fn, (TABLE, MANY), "cpu")
    with jax.transfer_guard("disallow"):
        assert not subject.build(None).differs_from(subject.build({}))


def test_a_result_that_changes_by_itself_drops_nothing():
    calls = jax.new_ref(jnp.zeros(()))

    def fn(table, picks):
        calls[...] += 1
        return bags(table, picks), calls[...]

    subject = Subject(fn, (TABLE, MANY), "cpu")
    assert not subject.build(None).differs_from(subject.build({}))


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
from jaxgather._tools.tuning import subject
args, now = (np.ones((64, 8), np.float32), np.zeros((4, 4), np.int32)), [0.0]
def prepared(program):
    # By its own clock, only the first process finds the kernel faster.
    text = program._jitted.lower(*program._args).as_text()
    seconds = 0.01 if ("jaxgather_reduce" in text) == (jax.process_index() == 0) else 0.02
    return lambda: now.append(now[-1] + seconds)
subject._Program.prepared = prepared
with mock.patch("jaxgather._tools.tuning.autotune.time", perf_counter=lambda: now[-1]):
    for _ in range(2):  # only the first process finds the file again
        fn = jg.autotune(lambda t, i: t[i].sum(1), *args, cache=f"{folder}/{jax.process_index()}")
try:
    jg.autotune(lambda t, i: t[i], *args, cache=f"{folder}/foreign")
except ValueError:
    print(jg.explain(fn, *args).split("\\n\\n")[2].splitlines()[1].strip())
"""


@pytest.mark.slow
def test_two_processes_take_the_same_choices(tmp_path):
    (tmp_path / "foreign").write_text("both must refuse this")
    first, second = processes.run_two(f"folder = {str(tmp_path)!r}" + WORKER)
    assert first == second == "native: bag sums"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "foreign"]
