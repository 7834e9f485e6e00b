"""The first command of the GPU check, rehearsed on the emulator."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks import defaults, runs
from tests import engines, toolchain


@pytest.mark.skipif("emulator" not in engines.CUDA, reason="the emulator is not in use")
def test_the_check_runs_on_the_emulator_with_only_jax_numpy_and_pytest(tmp_path):
    with engines.using("emulator"):
        pass  # which compiles it, outside the check's time
    for name in (
        "equinox",
        "flatbuffers",
        "flax",
        "hypothesis",
        "jraph",
        "optax",
        "torch",
        "xdist",
    ):
        (tmp_path / f"{name}.py").write_text("raise ImportError('it is not on that machine')")
    environment = {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(tmp_path),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [toolchain.ROOT / "scripts/gpu_check.sh", "first", tmp_path]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"(\w+) passed in", done.stdout) == ["build", "kernels", "defaults"]
    assert re.search(r"\nDefaults that lost on .*:(\n  .*)+\n$", done.stdout)
    assert "Not timed" not in done.stdout
    timed = runs.read(tmp_path / "defaults.json")["groups"]
    assert all("sums by segment" in row["candidates"] for row in timed["sums by segment"])
    assert all(row["native"] for group in ("sparse step", "determinism") for row in timed[group])


def test_the_verdict_names_each_loss_and_what_was_not_timed():
    rows = [
        {"name": "maxima", "seconds": {"ours": 3, "jax": 2}, "candidates": {"other": 1}},
        {"name": "long bags", "seconds": {"ours": 3, "jax": 2}, "is_unchanged": True},
        {"name": "gather_reduce, sorted", "seconds": {"ours": 1.02, "jax": 1}},
    ]
    run = {"hardware": "a card", "groups": {"sums by segment": rows}}
    missing, lost = defaults.verdict(run).split("Defaults that lost on a card:\n")
    assert lost == "  sums by segment: maxima: other is 3.00x as fast; plain JAX is 1.50x as fast"
    assert "hoisting: tanh, 4 rows" in missing
    assert "long bags" not in missing
