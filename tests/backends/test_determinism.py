"""What XLA does with a scatter on a GPU, and what the default makes of that."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgather as jg
from benchmarks import candidates
from jaxgather import _compat
from jaxgather._backends import determinism, platforms
from jaxgather._backends.cuda import ATOMIC_SUMS
from jaxgather._backends.cuda_costs import has_atomic_add
from tests import engines, h100, processes

pytestmark = pytest.mark.skipif(
    not platforms.NATIVE["cuda"].extension, reason="needs the CUDA extension"
)

FLAG, OTHER_FLAG = "--xla_gpu_deterministic_ops", "--xla_gpu_exclude_nondeterministic_ops"
TABLE, PICKS = (
    jax.ShapeDtypeStruct((50000, 64), np.float32),
    jax.ShapeDtypeStruct((2**18,), np.int32),
)
TYPES = (
    "int8 uint16 int32 int64 float8_e4m3fn float16 bfloat16 float32 float64 complex64 complex128"
)

PROGRAMS = {
    "a direct gradient": jax.grad(lambda x, i: (jg.take(x, i, axis=0) ** 2).sum()),
    "JAX's gradient": jg.accelerate(jax.grad(lambda x, i: (x[i] ** 2).sum())),
    "a few rows": jg.accelerate(lambda x, i: x.at[i[:9]].add(x[:9] * 2)),
    "messages": jg.accelerate(lambda x, i: jax.ops.segment_sum(x[i], i[::-1], len(x))),
    "a subtraction": jg.accelerate(lambda x, i: x.at[i[: len(x)]].subtract(jnp.sin(x))),
    "a bag maximum's gradient": jg.accelerate(
        jax.grad(lambda x, i: x[i.reshape(-1, 8)].max(1).sum())
    ),
    "a segment maximum's gradient": jg.accelerate(
        jax.grad(lambda x, i: jnp.sin(jax.ops.segment_max(x[i], i[::-1], len(x))).sum())
    ),
    "a bag's gradient": jg.accelerate(
        jax.grad(lambda x, i: jnp.sin(x[i.reshape(-1, 8)].sum(1)).sum())
    ),
}


@pytest.fixture
def set_variable(monkeypatch):
    def set_one(name, value):
        monkeypatch.setenv(name, value)
        jax.clear_caches()

    yield set_one
    jax.clear_caches()


def xla_has_read(flag):
    jax.clear_caches()
    return mock.patch.object(_compat, "true_xla_flags", return_value={flag.removeprefix("--")})


ASK = """
import os, jax
jax.devices()
os.chdir("/")
os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops"  # too late
from jaxgather._backends import determinism
print(determinism.is_asked_for())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", False),
        (f'--xla_dump_hlo_as_text {OTHER_FLAG}="1"', True),
        (f"{FLAG}=true {FLAG}=false", False),
        (f"--xla_dump_hlo_as_text stop {FLAG}", False),
    ],
)
def test_the_flags_are_those_that_xla_has_read(flags, expected):
    assert processes.python("-c", ASK, XLA_FLAGS=flags) == f"{expected}\n"


@pytest.mark.slow
def test_a_file_of_flags_still_counts_after_a_change_of_directory(tmp_path):
    (tmp_path / "flags").write_text(f"--xla_dump_hlo_as_text\n{FLAG}\n")
    code = f"import os; os.chdir({str(tmp_path)!r})" + ASK
    assert processes.python("-c", code, XLA_FLAGS="flags") == "True\n"


def xla_sums_floats(fn):
    text = jax.jit(fn).trace(TABLE, PICKS).lower(lowering_platforms=("cuda",)).as_text()
    combiners = re.findall(r'"stablehlo.scatter".*?stablehlo.return', text, re.DOTALL)
    return any(re.search(r"stablehlo.(add|subtract) .*f32", each) for each in combiners)


@pytest.mark.parametrize("asked_by", ["flag", "switch"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_sums_of_floats_are_then_native(set_variable, name, asked_by):
    assert xla_sums_floats(PROGRAMS[name])
    set_variable(determinism.SWITCH, str(int(asked_by == "switch")))
    with xla_has_read(FLAG if asked_by == "flag" else ""):
        assert not xla_sums_floats(PROGRAMS[name])
        assert "native: sums" in jg.explain(PROGRAMS[name], TABLE, PICKS, platform="cuda")


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_results_are_then_the_same(set_variable, name):
    rng = np.random.default_rng(0)
    args = rng.normal(size=(50, 8)).astype("f"), rng.integers(0, 50, 400, np.int32)
    expected = jax.jit(PROGRAMS[name])(*args)
    set_variable(determinism.SWITCH, "true")
    assert determinism.is_asked_for()
    with engines.using(engines.CUDA[0]) as engine:
        found = engine.run(PROGRAMS[name], *args, indexes=True)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_integers_are_still_left_to_xla(set_variable):
    set_variable(determinism.SWITCH, "1")
    count = jg.accelerate(lambda i: jnp.bincount(i, length=1000))
    assert "XLA:    by estimate, XLA adds int32" in jg.explain(count, PICKS, platform="cuda")


@pytest.mark.parametrize("spec", engines.CUDA)
def test_autotune_is_not_offered_the_atomic_kernel(spec):
    def offered():
        lower = jax.jit(lambda *args: PROGRAMS["a direct gradient"](*args)).lower
        return candidates.by_kernel(lambda: lower(TABLE, PICKS))

    with engines.using(spec):
        assert ATOMIC_SUMS in offered()
        with xla_has_read(OTHER_FLAG):
            assert offered() and ATOMIC_SUMS not in offered()


@pytest.mark.toolchain
def test_on_an_h100_that_spares_a_sort_of_every_element(set_variable):
    def scratch(fn):
        compiled = h100.compile_for(fn, TABLE, PICKS, flags={FLAG.lstrip("-"): True})
        return compiled.memory_analysis().temp_size_in_bytes

    plain = jax.grad(lambda x, i: (x[i] ** 2).sum())
    set_variable(determinism.SWITCH, "1")
    assert scratch(jg.accelerate(plain)) < scratch(plain) / 4


@pytest.mark.toolchain
@pytest.mark.parametrize("dtype", TYPES.split())
def test_which_types_an_h100_adds_atomically(x64, tmp_path, dtype):
    """The PTX has an atomic addition of 16-bit floats too, so this reads the machine code."""
    table, rows = (jax.ShapeDtypeStruct((n, 16), jnp.dtype(dtype)) for n in (5000, len(PICKS)))
    dump = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "ptx"}
    optimised = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    h100.compile_for(lambda t, i, x: t.at[i].add(x), table, PICKS, rows, flags=dump | optimised)
    code = "".join(map(h100.machine_code, tmp_path.glob("*.ptx")))
    assert re.search(r"\b(ATOM|RED)G?\.", code)
    assert has_atomic_add(jnp.dtype(dtype)) == (".CAS" not in code)


@pytest.mark.parametrize("dtype", TYPES.split())
def test_only_those_types_are_left_to_xla(x64, dtype):
    table, rows = (jax.ShapeDtypeStruct((n, 16), jnp.dtype(dtype)) for n in (5000, len(PICKS)))
    add = functools.partial(
        jg.scatter_add, dimension_numbers=jax.lax.ScatterDimensionNumbers((1,), (0,), (0,))
    )
    report = jg.explain(lambda t, i, x: add(t, i[:, None], x), table, PICKS, rows, platform="cuda")
    assert ("with atomics" if has_atomic_add(table.dtype) else "native: sums") in report


def test_accelerate_spends_no_memory_to_avoid_compare_and_swap():
    table, rows = (jax.ShapeDtypeStruct((n, 16), np.int8) for n in (5000, len(PICKS)))
    add = jg.accelerate(lambda t, i, x: t.at[i].add(x))
    assert "XLA adds int8 by compare-and-swap" in jg.explain(
        add, table, PICKS, rows, platform="cuda"
    )
