"""Times whole applications with and without `accelerate`, each in a process of its own.

python -m benchmarks.applications [NAME ...] [--warm] [--out FOLDER]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import jaxgather as jg
from benchmarks import measure, report, runs
from benchmarks.__main__ import WARM
from benchmarks.applications.steps import PROFILED, STEPS

SECONDS = 1.5  # for each contender
TOLERANCE = 2e-3  # of the norm of each result


def _row(name: str) -> runs.Row:
    jax.config.update("jax_enable_compilation_cache", False)  # some libraries ask for one
    fn, args = STEPS[name]()
    jax.eval_shape(fn, *args)  # the first trace pays for the library's imports
    compiled, compile_seconds = {}, {}
    for who, version in (("jax", fn), ("ours", jg.accelerate(fn))):
        jax.clear_caches()
        start = time.process_time()
        compiled[who] = jax.jit(version).lower(*args).compile()
        compile_seconds[who] = time.process_time() - start
    for pair in zip(*(jax.tree.leaves(step(*args)) for step in compiled.values()), strict=True):
        want, got = (np.nan_to_num(np.asarray(x).astype(complex)) for x in pair)
        if not np.linalg.norm(got - want) <= TOLERANCE * np.linalg.norm(want) + 1e-6:
            raise SystemExit(f"{name}: wrong result")
    calls = {who: lambda step=step: step(*args) for who, step in compiled.items()}
    sizes = [compiled[who].memory_analysis().temp_size_in_bytes for who in ("ours", "jax")]
    return {
        "name": STEPS[name].__doc__,
        "seconds": measure.race(calls, SECONDS),
        "temporary_bytes": sizes,
        "compile_seconds": compile_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(STEPS)}")
    parser.add_argument("--warm", action="store_true", help="keep freed memory mapped (glibc)")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    parser.add_argument("--here", choices=STEPS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        return print(json.dumps(_row(given.here)))
    if unknown := set(given.names) - {*STEPS}:
        parser.error(f"there is no {unknown.pop()}; the names are {', '.join(STEPS)}")
    command = ["-m", "benchmarks.applications"]
    run = runs.Run(
        commit=runs.commit(),
        command=" ".join(["python", *command, *given.names, *["--warm"] * given.warm]),
        hardware=runs.processor(),
        versions=runs.versions("jax"),
        scale=1,
        groups={},
    )
    given.out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | (WARM if given.warm else {})
    for name in given.names or STEPS:
        # Some libraries change JAX's configuration when they are imported.
        printed = subprocess.check_output(
            [sys.executable, *command, "--here", name], env=environment
        )
        row = json.loads(printed.splitlines()[-1])
        run["groups"].setdefault("profiled" if name in PROFILED else "blind", []).append(row)
        print(report.line(row), flush=True)
        runs.write(run, given.out / "applications.json")


if __name__ == "__main__":
    main()
