"""Times jaxgather beside plain JAX, PyTorch (if installed) and a plain copy, on the default device.

python -m benchmarks [GROUP or part of a name ...] [--warm] [--scale N] [--out FOLDER]
"""

import argparse
import importlib.util
import json
import os
import platform
import re
import sys
from pathlib import Path

# With these, glibc keeps freed memory mapped, which takes page faults out of every time.
WARM = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}
WITH_COPY = ("forward", "gradient", "forms", "spread", "odd")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="*", help="groups, or parts of workloads' names")
    parser.add_argument("--warm", action="store_true", help="keep freed memory mapped (glibc)")
    parser.add_argument("--scale", type=int, help="of the sizes: 1 on a CPU and 16 on a GPU")
    parser.add_argument("--seconds", type=float, help="to time each contender for")
    parser.add_argument(
        "--autotune", type=float, metavar="SECONDS", help="also time each program after autotune"
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    given = parser.parse_args()
    if given.warm and not WARM.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | WARM)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave room for PyTorch

    import jax

    from benchmarks import measure, programs, report, sharded, workloads

    # More CPU devices would change how XLA runs every other group, so this one runs only by name.
    is_sharded = "sharded" in given.only
    if is_sharded:
        jax.config.update("jax_num_cpu_devices", sharded.DEVICES)
    on_cpu = jax.default_backend() == "cpu"
    scale = given.scale or (1 if on_cpu else 16)
    seconds = given.seconds or (0.4 if on_cpu else 0.06)
    device = _processor() if on_cpu else jax.devices()[0].device_kind
    title = f"{device}, JAX {jax.__version__}, scale {scale}{', warm' * given.warm}"
    groups = programs.groups(scale) | workloads.groups(scale)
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

    print(title)
    given.out.mkdir(parents=True, exist_ok=True)
    results: report.Results = {}
    for number, (group, work) in enumerate(chosen, 1):
        deterministic = group == "gradient" and not on_cpu
        row = measure.measure(work, seconds, group in WITH_COPY, deterministic, given.autotune)
        results.setdefault(group, []).append(row)
        print(f"[{number:2}/{len(chosen)}] {group:12} {report.line(row)}", flush=True)
        # After each, so that a run that is cut short still leaves its figures.
        (given.out / "benchmark.json").write_text(json.dumps({"title": title, "results": results}))
        (given.out / "benchmark.md").write_text(f"## {title}\n\n{report.tables(results)}\n")
    if importlib.util.find_spec("matplotlib"):
        report.chart({title: results}, given.out / "benchmark.png")
    else:
        print("No chart: pip install matplotlib")
    print(f"Results are in {given.out}")


if __name__ == "__main__":
    main()
