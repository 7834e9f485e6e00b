"""The file that holds one run of the benchmark: its times, and where they came from."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any, NotRequired, TypedDict

Row = dict[str, Any]  # of one workload, as `measure.measure` gives it


class Run(TypedDict):
    commit: str
    command: str
    hardware: str
    versions: dict[str, str]
    scale: int
    note: NotRequired[str]
    groups: dict[str, list[Row]]


def commit() -> str:
    """It ends in "-dirty" if the code has changed since. Results and docs do not count."""

    def git(*args: str) -> str:
        return subprocess.check_output(["git", *args], cwd=Path(__file__).parents[1], text=True)

    code = "jaxgather", "kernels", "ffi", "CMakeLists.txt", "benchmarks/*.py"
    changes = git("status", "--porcelain", "--", *code)
    return git("rev-parse", "--short", "HEAD").strip() + "-dirty" * bool(changes)


def processor() -> str:
    """Virtual machines hide the model's name, so its number is given too."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    found = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)", text)
    name = f"{found[3]} (family {found[1]}, model {found[2]})" if found else platform.machine()
    threads = len(os.sched_getaffinity(0)) if info.exists() else os.cpu_count()
    return f"{name}, {threads} threads"


def versions(*packages: str) -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in packages}
    return {"Python": platform.python_version(), **found}


def read(path: Path) -> Run:
    return json.loads(path.read_text())


def write(run: Run, path: Path) -> None:
    """With a line for each workload, and times to four digits."""
    rounded = json.loads(json.dumps(run), parse_float=lambda text: float(f"{float(text):.4g}"))
    path.write_text(
        json.dumps(rounded).replace('{"name"', '\n{"name"').replace(", \n", ",\n") + "\n"
    )
