"""Times jaxgather beside plain JAX, PyTorch (if installed) and a plain copy, on the default device.

python -m benchmarks [GROUP or part of a name ...] [--warm] [--scale N] [--out FOLDER]
"""

import argparse
import importlib.util
import os
import shlex
import sys
from pathlib import Path

from benchmarks import report, runs

# With these, glibc keeps freed memory mapped, which takes page faults out of every time.
WARM = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}
WITH_COPY = ("forward", "gradient", "forms", "spread", "odd")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="*", help="groups, or parts of workloads' names")
    parser.add_argument("--warm", action="store_true", help="keep freed memory mapped (glibc)")
    parser.add_argument("--scale", type=int, help="of the sizes: 1 on a CPU and 16 on a GPU")
    parser.add_argument("--seconds", type=float, help="to time each contender for")
    parser.add_argument("--seed", type=int, default=0, help="of the sweeps")
    parser.add_argument("--candidates", action="store_true", help="also time every other kernel")
    parser.add_argument(
        "--autotune", type=float, metavar="SECONDS", help="also time each program after autotune"
    )
    parser.add_argument("--commit", help="to record, in a copy of the checkout that has no git")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    return parser


def _command() -> str:
    """Without the folder, which is this machine's own."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out")
    settings = [f"{k}={v}" for k, v in os.environ.items() if k.startswith("JAXGATHER_")]
    settings = [setting for setting in settings if not setting.startswith("JAXGATHER_CUDA=")]
    return shlex.join([*settings, "python", "-m", "benchmarks", *parser.parse_known_args()[1]])


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    if given.warm and not WARM.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | WARM)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave room for PyTorch

    import jax

    from benchmarks import deep, indices, measure, programs, sharded, sweep, workloads

    # More CPU devices would change how XLA runs every other group, so this one runs only by name.
    is_sharded = "sharded" in given.only
    if is_sharded:
        jax.config.update("jax_num_cpu_devices", sharded.DEVICES)
    on_cpu = jax.default_backend() == "cpu"
    scale = given.scale or (1 if on_cpu else 16)
    seconds = given.seconds or (0.4 if on_cpu else 0.06)
    sweeps = sweep.groups(scale, given.seed)
    groups = programs.groups(scale) | workloads.groups(scale) | sweeps
    groups |= indices.groups(scale) if on_cpu else {}
    groups["deep"] = deep.CASES
    groups["sharded"] = sharded.workloads(scale) if is_sharded else []
    chosen = [
        (group, work)
        for group, works in groups.items()
        for work in works
        if not given.only
        or group in given.only
        or any(part in work.name for part in given.only if part not in groups)
    ]
    if not chosen:
        parser.error(f"nothing matches {given.only}; the groups are {list(groups)}")

    run = runs.Run(
        commit=given.commit or runs.commit(),
        command=_command(),
        hardware=runs.processor() if on_cpu else jax.devices()[0].device_kind,
        versions=runs.versions("jax", *["torch"] * bool(workloads.torch)),
        scale=scale,
        groups={},
    )
    print(report.origin(run))
    given.out.mkdir(parents=True, exist_ok=True)
    for number, (group, work) in enumerate(chosen, 1):
        options = measure.Options(
            seconds,
            with_copy=group in WITH_COPY,
            with_ffi=group not in sweeps,
            with_deterministic=group == "gradient" and not on_cpu,
            with_candidates=given.candidates,
            tune_for=given.autotune,
        )
        try:
            row = work.measure() if group == "deep" else measure.measure(work, options)
        except ImportError as error:  # of a library
            print(f"[{number:2}/{len(chosen)}] {group:12} {work.name} did not run: {error}")
            continue
        run["groups"].setdefault(group, []).append(row)
        print(f"[{number:2}/{len(chosen)}] {group:12} {report.line(row)}", flush=True)
        # After each, so that a run that is cut short still leaves its figures.
        runs.write(run, given.out / "benchmark.json")
        (given.out / "benchmark.md").write_text(f"{report.origin(run)}\n\n{report.tables(run)}\n")
    for group, rows in run["groups"].items():
        print(f"{group}: {report.summary(rows, 'jax')} over plain JAX, as median (worst)")
    if importlib.util.find_spec("matplotlib"):
        report.chart({run["hardware"]: run["groups"]}, given.out / "benchmark.png")
    else:
        print("No chart: pip install matplotlib")
    print(f"Results are in {given.out}")


if __name__ == "__main__":
    main()
