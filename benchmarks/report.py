"""Results as Markdown tables and as a chart."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.runs import Row, Run

PEERS = {
    "jax": "JAX",
    "torch": "PyTorch",
    "shard_map": "shard_map",
    "copy": "copy",
    "deterministic": "repeatable XLA",
}
VARIANTS = {"ffi": '"ffi"', "tuned": "autotune"}  # of ours
PACKAGES = {"jax": "JAX", "torch": "PyTorch"}
LONGEST_TABLE = 30  # rows; of a larger group, only the worst are shown
WORST_SHOWN = 8


def speedup(row: Row, peer: str) -> float | None:
    """The peer's time over ours. XLA's repeatable mode is set against our repeatable kernel."""
    times = row["seconds"]
    ours = times.get({"deterministic": "ffi", "torch": "alone"}.get(peer, "ours"), times["ours"])
    return times[peer] / ours if peer in times else None


def speedups(rows: Sequence[Row], peer: str) -> list[float]:
    return [ratio for row in rows if (ratio := speedup(row, peer))]


def summary(rows: Sequence[Row], peer: str) -> str:
    """The median and the worst. A program that is plain JAX's own counts as equal to it."""
    same = [row for row in rows if peer == "jax" and row.get("is_unchanged")]
    ratios = speedups([row for row in rows if row not in same], peer) + [1.0] * len(same)
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}x)" if ratios else ""


def label(row: Row) -> str:
    kind = (
        " (unchanged)" if row.get("is_unchanged") else "" if row.get("native", True) else " (XLA)"
    )
    return row["name"] + kind


def line(row: Row) -> str:
    times = sorted(row["seconds"].items())
    shown = "  ".join(f"{name} {seconds * 1e3:.3f}" for name, seconds in times)
    for kernel, seconds in row.get("candidates", {}).items():
        shown += f"\n{'':27}{row['seconds']['jax'] / seconds:6.2f}x  {kernel}"
    return f"{label(row):34}{speedup(row, 'jax'):6.2f}x  ms: {shown}"


def origin(run: Run) -> str:
    versions = ", ".join(f"{PACKAGES.get(k, k)} {v}" for k, v in run["versions"].items())
    return (
        f"{run['hardware']}; {versions}; scale {run['scale']}; commit {run['commit']}. "
        f"By `{run['command']}`. {run.get('note', '')}"
    ).strip()


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def _ratio(value: float | None) -> str:
    return f"{value:.2f}x" if value else ""


def _cells(row: Row) -> dict[str, str]:
    """By heading."""
    times = row["seconds"]
    cells = {"workload": label(row), "ms": f"{times['ours'] * 1e3:.3g}"}
    cells |= {f"vs {name}": _ratio(speedup(row, peer)) for peer, name in PEERS.items()}
    for variant, name in VARIANTS.items():
        cells[f"{name} vs JAX"] = _ratio(variant in times and times["jax"] / times[variant])
    kernels = row.get("candidates", {})
    best = min(kernels, key=kernels.get, default="")
    cells["fastest kernel vs JAX"] = best and f"{best}: {_ratio(times['jax'] / kernels[best])}"
    sizes = [f"{size / 2**20:.1f}" for size in row.get("temporary_bytes", ())] or ["", ""]
    cells["temporary MiB"], cells["JAX's"] = sizes
    return cells


def table(rows: Sequence[Row]) -> str:
    shown, totals = list(rows), []
    if len(rows) > LONGEST_TABLE:
        changed = (row for row in rows if not row.get("is_unchanged"))
        shown = sorted(changed, key=lambda row: speedup(row, "jax") or 0)[:WORST_SHOWN]
    for name, average in (
        ("median", statistics.median),
        ("geometric mean", statistics.geometric_mean),
    ):
        total = {"workload": f"**{name} of {len(rows)}**"}
        for peer, heading in PEERS.items():
            if ratios := speedups(rows, peer):
                total[f"vs {heading}"] = f"**{average(ratios):.2f}x**"
        totals.append(total)
    lines = [*map(_cells, shown), *totals]
    header = [heading for heading in lines[0] if any(cells.get(heading) for cells in lines)]
    return markdown(header, [[cells.get(heading, "") for heading in header] for cells in lines])


def tables(run: Run) -> str:
    return "\n\n".join(
        f"### {group}{', the worst' * (len(rows) > LONGEST_TABLE)}\n\n{table(rows)}"
        for group, rows in run["groups"].items()
    )


def chart(panels: Mapping[str, Mapping[str, Sequence[Row]]], path: Path) -> None:
    """A dot for each workload, and a line of them for each named group. Needs matplotlib."""
    from matplotlib.figure import Figure

    heights = [len(groups) + 0.6 for groups in panels.values()]
    figure = Figure(figsize=(9, 1.3 + 0.45 * sum(heights)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, groups) in zip(axes, panels.items(), strict=True):
        for peer, colour, shift in (("jax", "C0", -0.17), ("torch", "C1", 0.17)):
            legend = f"over {PEERS[peer]}"
            for number, rows in enumerate(groups.values()):
                if ratios := speedups(rows, peer):
                    at = number + shift
                    panel.plot(ratios, [at] * len(ratios), ".", c=colour, alpha=0.6, label=legend)
                    panel.plot(statistics.median(ratios), at, "|", c="black", ms=11, mew=1.5)
                    legend = ""
        panel.set_xscale("log")
        panel.set_yticks(range(len(groups)), list(groups), fontsize=9)
        panel.set_ylim(len(groups) - 0.4, -0.6)
        panel.minorticks_off()
        panel.tick_params(axis="y", length=0)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title, fontsize=10, loc="left")
        panel.spines[["top", "right", "left"]].set_visible(False)
    low, high = axes[-1].get_xlim()
    ticks = [t for t in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000) if low <= t <= high]
    axes[-1].set_xticks(ticks, [f"{t}x" for t in ticks])
    axes[-1].set_xlabel("speed of jaxgather: a dot for each workload, and a bar at the median")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=110)
