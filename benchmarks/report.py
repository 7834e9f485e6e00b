"""Results as Markdown tables and as a chart.

python -m benchmarks.report CHART.png RUN.json ... charts the main groups of several runs.
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Results = dict[str, list[Row]]

MAIN_GROUPS = ("forward", "gradient", "forms", "sum", "model")
PEERS = {
    "jax": "JAX",
    "torch": "PyTorch",
    "shard_map": "shard_map",
    "copy": "copy",
    "deterministic": "repeatable XLA",
}
VARIANTS = {"ffi": '"ffi"', "tuned": "autotune"}  # of ours


def speedup(row: Row, peer: str) -> float | None:
    """The peer's time over ours. XLA's repeatable mode is set against our repeatable kernel."""
    times = row["seconds"]
    ours = times.get({"deterministic": "ffi", "torch": "alone"}.get(peer, "ours"), times["ours"])
    return times[peer] / ours if peer in times else None


def line(row: Row) -> str:
    times = "  ".join(
        f"{name} {seconds * 1e3:.3f}" for name, seconds in sorted(row["seconds"].items())
    )
    path = "" if row["native"] else " (XLA)"
    return f"{row['name']:28}{speedup(row, 'jax'):6.2f}x{path}  ms: {times}"


def table(rows: list[Row]) -> str:
    ratios = {peer: [speedup(row, peer) for row in rows] for peer in PEERS}
    ratios = {peer: column for peer, column in ratios.items() if any(column)}
    variants = [name for name in VARIANTS if any(name in row["seconds"] for row in rows)]
    memory = ["temporary MiB", "JAX's"] * ("temporary_bytes" in rows[0])
    extra = [*(f"{VARIANTS[name]} vs JAX" for name in variants), *memory]
    lines = [["workload", "ms", *(f"vs {PEERS[peer]}" for peer in ratios), *extra]]
    lines.append(["---", *["---:"] * (len(lines[0]) - 1)])
    for i, row in enumerate(rows):
        times = row["seconds"]
        cells = [column[i] for column in ratios.values()]
        cells += [times["jax"] / times[name] if name in times else None for name in variants]
        name = row["name"] + ("" if row["native"] else " (XLA)")
        lines.append(
            [name, f"{times['ours'] * 1e3:.3g}", *(f"{c:.2f}x" if c else "" for c in cells)]
        )
        lines[-1] += [f"{size / 2**20:.1f}" for size in row.get("temporary_bytes", ())]
    means = (statistics.geometric_mean(filter(None, column)) for column in ratios.values())
    lines.append(
        ["**geometric mean**", "", *(f"**{mean:.2f}x**" for mean in means), *[""] * len(extra)]
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def tables(results: Results) -> str:
    return "\n\n".join(f"### {group}\n\n{table(rows)}" for group, rows in results.items())


def chart(runs: dict[str, Results], path: Path) -> None:
    """Speed-ups over plain JAX, a panel for each run. Needs matplotlib."""
    from matplotlib.figure import Figure

    groups = list(next(iter(runs.values())))
    height = sum(len(rows) + 1 for rows in next(iter(runs.values())).values())
    figure = Figure(figsize=(2.5 + 4 * len(runs), 1 + 0.19 * height), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for panel, (title, results) in zip(panels, runs.items(), strict=True):
        labels: list[str] = []
        for number, group in enumerate(groups):
            labels.append(group.upper())
            for row in results[group]:
                ratio = speedup(row, "jax") or 1
                colour = f"C{number}" if row["native"] else "0.6"
                panel.barh(len(labels), ratio - 1, left=1, color=colour)
                note = f" {ratio:.1f}x" + ("" if row["native"] else " (left to XLA)")
                panel.text(max(ratio, 1), len(labels), note, va="center", fontsize=7)
                labels.append(row["name"])
        panel.set_xscale("log")
        panel.set_xlim(0.5, panel.get_xlim()[1] * 1.8)
        ticks = [t for t in (0.5, 1, 2, 5, 10, 20, 50, 100) if t < panel.get_xlim()[1]]
        panel.set_xticks(ticks, [f"{t}x" for t in ticks])
        panel.set_yticks(range(len(labels)), labels, fontsize=8)
        panel.set_ylim(len(labels), -1)
        panel.minorticks_off()
        panel.tick_params(axis="y", length=0)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title, fontsize=9)
        panel.set_xlabel("speed over plain JAX")
        panel.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    saved = [json.loads(Path(name).read_text()) for name in sys.argv[2:]]
    runs = {run["title"]: {group: run["results"][group] for group in MAIN_GROUPS} for run in saved}
    chart(runs, Path(sys.argv[1]))
