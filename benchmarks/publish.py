"""Writes every figure of the README and the docs from the runs in benchmarks/published.

python -m benchmarks.publish
"""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import compiled, report, runs
from benchmarks.h100 import Work

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/figures.md"
BLOCK = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)

# By the name of the file.
RUNS = {
    "applications": "Applications",
    "applications-warm": "Applications, warm",
    "cpu": "CPU",
    "cpu-warm": "CPU, warm",
    "cpu-newest": "CPU, newest JAX",
    "cpu-sharded": "Four CPU devices",
    "gpu": "GPU",
    "h100": "Compiled for an H100",
}
PROGRAMS = {
    "libraries": "public libraries under `accelerate`",
    "points": "lookups and scatters at computed places",
    "chunks": "any work on each edge",
    "indices": "sorts and selections",
    "reducers": "`segment_reduce` and `segment_softmax`",
    "models": "training code that the kernels were made for",
    "sweep-programs": "random programs",
    "ragged": "ragged sums and edge scores",
    "sparse": "sparse training steps",
    "traps": "`accelerate` where a kernel would lose",
    "direct": "direct calls where one might lose",
    "model": "model steps around one direct call",
}
CALLS = {
    "forward": "gathers",
    "gradient": "their gradients",
    "sum": "`gather_sum`",
    "sweep": "random calls",
    "sweep-gradient": "random gradients",
    "small": "tiny calls",
    "eager": "tiny calls with no `jit`",
}
MORE_CALLS = {
    "sum-gradient": "gradients of `gather_sum`",
    "forms": "masks, padded windows, N-d indices",
    "spread": "gradients, for five spreads of indices",
    "odd": "odd sizes",
}
# The run and the peer of each column.
COLUMNS = {
    "CPU, over JAX": ("cpu", "jax"),
    "CPU, warm": ("cpu-warm", "jax"),
    "CPU, newest JAX": ("cpu-newest", "jax"),
    "CPU, over PyTorch": ("cpu", "torch"),
    "GPU, over JAX": ("gpu", "jax"),
    "GPU, over PyTorch": ("gpu", "torch"),
}

Published = Mapping[str, runs.Run]


def read() -> Published:
    return {name: runs.read(ROOT / "benchmarks/published" / f"{name}.json") for name in RUNS}


def _summaries(published: Published, title: str, groups: Mapping[str, str]) -> str:
    def rows(run: str, group: str) -> Sequence[runs.Row]:
        return published[run]["groups"].get(group, [])

    columns = {
        heading: [report.summary(rows(run, group), peer) for group in groups]
        for heading, (run, peer) in COLUMNS.items()
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    names = [f"{name} ({len(rows('cpu', group))})" for group, name in groups.items()]
    return report.markdown([title, *columns], list(zip(names, *columns.values(), strict=True)))


def _headline(published: Published) -> str:
    cold, warm = published["applications"], published["applications-warm"]
    lines = []
    for group, rows in cold["groups"].items():
        ratios = [report.speedups(run["groups"][group], "jax") for run in (cold, warm)]
        for row, *own in zip(rows, *ratios, strict=True):
            ours, plain = (row["compile_seconds"][who] for who in ("ours", "jax"))
            memory = "{1:.0f} → {0:.0f}".format(*(x / 2**20 for x in row["temporary_bytes"]))
            cells = [f"{row['seconds']['jax'] * 1e3:.0f}", *(f"{ratio:.1f}x" for ratio in own)]
            lines.append([row["name"], *cells, memory, f"{ours / plain:.1f}x"])
        medians = (f"**{statistics.median(each):.1f}x**" for each in ratios)
        lines.append([f"**median of the {group} ten**", "", *medians, "", ""])
    header = ["step", "plain JAX, ms", "speed-up", "warm", "memory, MiB", "time to compile"]
    caption = f"The CPU is {cold['hardware']}, with JAX {cold['versions']['jax']}."
    return f"{report.markdown(header, lines)}\n\n{caption}"


def _example(published: Published) -> str:
    row = published["cpu"]["groups"]["libraries"][0]
    after, before = (f"{row['seconds'][who] * 1e3:.0f} ms" for who in ("ours", "jax"))
    small, large = (f"{size / 2**20:.0f} MiB" for size in row["temporary_bytes"])
    return (
        f"On a CPU, with 150,000 edges, `before` takes {before} and {large} of temporary memory. "
        f"`after` takes **{after} and {small}**."
    )


def _deep(published: Published) -> str:
    lines = [
        [row["name"], f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.1f}x"]
        for row in published["cpu"]["groups"]["deep"]
        for plain, ours in [(row["seconds"]["jax"], row["seconds"]["ours"])]
    ]
    return report.markdown(["model (depth)", "plain JAX, s", "accelerated, s", "as long"], lines)


def _compiled(published: Published) -> str:
    def change(row: runs.Row, name: str, unit: float = 1) -> str:
        return " → ".join(f"{row[who][name] / unit:,.0f}" for who in ("jax", "ours"))

    lines, alike = [], 0
    for group, rows in published["h100"]["groups"].items():
        for row in rows:
            ours, plain = Work(**row["ours"]), Work(**row["jax"])
            added = compiled.added(ours, plain)
            if not (added or compiled.added(plain, ours) or ours.scatters != plain.scatters):
                alike += 1
                continue
            reason = compiled.excuse(group, row["name"]).reason
            counts = change(row, "scatters"), change(row, "sorts")
            sizes = change(row, "traffic", 1e6), change(row, "temporary_bytes", 2**20)
            why = f"{', '.join(added)}: {reason}" if added else ""
            lines.append([f"{group}: {row['name']}", *counts, *sizes, why])
    header = ["compiled, not timed", "scatters", "sorts", "moved, MB", "memory, MiB", "adds"]
    return f"{report.markdown(header, lines)}\n\nThe other {alike} programs agree."


def _blocks(published: Published) -> dict[str, str]:
    cpu, gpu = published["cpu"], published["gpu"]
    return {
        "example": _example(published),
        "headline": _headline(published),
        "programs": _summaries(published, "whole programs", PROGRAMS),
        "calls": _summaries(published, "single calls", CALLS | MORE_CALLS),
        "deep": _deep(published),
        "h100": _compiled(published),
        "machines": f"The CPU is {cpu['hardware']}. "
        f"The GPU is one {gpu['hardware']}, and its figures are of commit {gpu['commit']}.",
        "last on a gpu": f"**The last commit that ran on a GPU is {gpu['commit']}, on one "
        f"{gpu['hardware']}.** It predates most of `accelerate` and of the CUDA code, "
        "which have since only been emulated and compiled for an H100.",
        "runs": "\n".join(
            f"- **{title}**, in `{name}.json`: {report.origin(published[name])}"
            for name, title in RUNS.items()
        ),
        "workloads": "\n\n".join(
            f"## {RUNS[name]}\n\n{report.tables(published[name])}"
            for name in ("cpu", "cpu-sharded", "gpu")
        ),
    }


def updated(page: str, published: Published) -> str:
    blocks = _blocks(published)
    return BLOCK.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page)


def _chart(published: Published) -> None:
    def panel(run: str, groups: Mapping[str, str]) -> dict[str, Sequence[runs.Row]]:
        found = published[run]["groups"]
        return {name.replace("`", ""): found[g] for g, name in groups.items() if g in found}

    panels = {
        "Whole programs on a CPU": panel("cpu", PROGRAMS),
        "Single calls on a CPU": panel("cpu", CALLS),
        published["gpu"]["hardware"]: panel("gpu", PROGRAMS | CALLS),
    }
    report.chart(panels, ROOT / "docs/speed.png")


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(updated(path.read_text(), read()))
    _chart(read())
