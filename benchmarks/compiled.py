"""Compiles every whole program for an H100, with jaxgather and without. It needs no GPU.

python -m benchmarks.compiled [GROUP or part of a name ...] [--out FILE]
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks import h100, program_sweep, programs, runs, workloads
from benchmarks.h100 import Work
from benchmarks.workloads import Workload

SCALE = 16  # as on a GPU
# More than this many atomic updates for each element of a table outlast a kernel's launch.
CROWDED = 1024
# XLA fuses and lays out the same operations a little differently if they come in another order.
SLACK, SLACK_BYTES = 1.02, 64 << 10


class Excuse(NamedTuple):
    """Why a program may do more than plain JAX's, and in which of the ways of `added`."""

    reason: str = ""
    ways: tuple[str, ...] = ()


_MOVES, _SORTS = ("traffic",), ("a sort", "traffic", "memory")
# From 0.12 on, XLA no longer writes a small kernel's result over its operand.
_ONE_MORE_KERNEL = (*_MOVES, "memory") if jax.__version_info__ >= (0, 12) else _MOVES
_REPEATS = Excuse("the call promises the same bits on every run", _SORTS)
_ROUNDS = Excuse("16-bit sums are rounded once", _SORTS)
# By the group and the name, or by the group alone.
_EXCUSES = {
    "ragged": _REPEATS,
    "sparse": Excuse("finding the distinct rows takes a sort", ("a sort", "traffic")),
    ("models", "expert combine bf16"): _ROUNDS,
    ("models", "embedding bf16"): _ROUNDS,
    ("model", "embedding step"): Excuse("a direct call cannot see its reader", _SORTS[1:]),
    ("direct", "int8 scatter_add"): Excuse("a card has timed this kernel", _SORTS),
    ("ragged", "max of bags"): Excuse("it gets offsets, and plain JAX gets ids", _SORTS[1:]),
    ("ragged", "edge dot products"): Excuse("an index out of range gives zero", _ONE_MORE_KERNEL),
    ("traps", "slices in a loop"): Excuse("it avoids a fault of XLA before 0.12.1", _MOVES),
}


def excuse(group: str, name: str) -> Excuse:
    return _EXCUSES.get((group, name)) or _EXCUSES.get(group, Excuse())


def groups(seed: int = 0) -> dict[str, list[Workload]]:
    found = {name: works for name, works in programs.groups(SCALE).items() if name != "eager"}
    found["model"] = workloads.groups(SCALE)["model"]
    return found | {"sweep-programs": program_sweep.workloads(SCALE, seed)}


def compare(work: Workload) -> tuple[Work, Work]:
    """What ours does, and what plain JAX's does."""
    with jax.enable_x64(work.x64):
        args = work.inputs() if work.needs_values else jax.eval_shape(work.inputs)
        ours, plain = (
            h100.work_of(h100.compile_for(fn, *args, donate_argnums=(0,) * work.carries))
            for fn in (work.ours, work.plain[0])
        )
    return ours, plain


def added(ours: Work, plain: Work) -> list[str]:
    """The ways in which ours is worse."""
    most_memory = SLACK * plain.temporary_bytes + SLACK_BYTES
    has_same_buffers = ours.traffic == plain.traffic  # which XLA may still pack in another way
    ways = {
        "contended atomics": ours.contention > max(plain.contention, CROWDED),
        "an unrepeatable sum": ours.unordered_sums and not plain.unordered_sums,
        "a sort": ours.sorts > plain.sorts,
        "traffic": ours.traffic > SLACK * plain.traffic + SLACK_BYTES,
        "memory": ours.temporary_bytes > most_memory and not has_same_buffers,
    }
    return [way for way, is_so in ways.items() if is_so]


def _sizes(work: Work) -> str:
    return f"{work.traffic / 1e6:.0f} MB moved, {work.temporary_bytes / 2**20:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="*", help="groups, or parts of workloads' names")
    parser.add_argument("--seed", type=int, default=0, help="of the random programs")
    parser.add_argument("--out", type=Path, default=Path("results/h100.json"))
    given = parser.parse_args()
    run = runs.Run(
        commit=runs.commit(),
        command="python -m benchmarks.compiled",
        hardware="NVIDIA H100, compiled and not timed",
        versions=runs.versions("jax"),
        scale=SCALE,
        groups={},
    )
    given.out.parent.mkdir(parents=True, exist_ok=True)
    for group, works in groups(given.seed).items():
        for work in works:
            if given.only and not any(x == group or x in work.name for x in given.only):
                continue
            ours, plain = compare(work)
            row = {"name": work.name, "ours": ours._asdict(), "jax": plain._asdict()}
            run["groups"].setdefault(group, []).append(row | {"added": added(ours, plain)})
            line = f"{group:14} {work.name}: {_sizes(plain)} -> {_sizes(ours)}"
            print(line, *added(ours, plain), sep="; adds ", flush=True)
            runs.write(run, given.out)


if __name__ == "__main__":
    main()
