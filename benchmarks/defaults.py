"""Times the defaults on CUDA that no card has timed, each beside plain JAX and its alternatives.

python -m benchmarks.defaults [--out FILE]     times them, and writes each result at once
python -m benchmarks.defaults --verdict FILE   lists the defaults that lost
"""

import argparse
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax.ops import segment_max, segment_sum

import jaxgather as jg
from benchmarks import measure, report, runs
from benchmarks.workloads import BF16, F32, Workload, accelerated, gradient_of, ids, values
from jaxgather._compiler.devices.choice import DeviceChoice

Function = Callable[..., Any]

GPU_EDGES = 1 << 22
NOISE = 1.05  # a default loses only by more than this factor
WIDTH = 32


def _graph(edges: int, dtype: Any = F32, order: str = "uniform") -> Function:
    n = edges // 16
    return lambda: (values((n, WIDTH), dtype), ids(n, (edges,)), ids(n, (edges,), order))


def _messages(h: Any, senders: Any, receivers: Any) -> Any:
    return segment_sum(h[senders], receivers, len(h))


def _by_segment(edges: int) -> Iterator[Workload]:
    def direct(name: str, inputs: Function, ours: Function, plain: Function) -> Workload:
        return Workload(name, inputs, ours, (plain,), is_program=True)

    def reduced(h: Any, senders: Any, receivers: Any, **options: Any) -> Any:
        return jg.gather_reduce(h, senders, segment_ids=receivers, num_segments=len(h), **options)

    def maxima(h: Any, senders: Any, receivers: Any) -> Any:
        return jnp.nan_to_num(segment_max(h[senders], receivers, len(h)), neginf=0)

    hinted = functools.partial(reduced, segments_are_sorted=True)
    yield direct("gather_reduce, sorted", _graph(edges, order="sorted"), hinted, _messages)
    yield direct("gather_reduce, unsorted", _graph(edges), reduced, _messages)
    yield accelerated("messages in bfloat16", _graph(edges, BF16), _messages)
    yield direct("maxima", _graph(edges), functools.partial(reduced, reduce="max"), maxima)
    yield direct(
        "long bags",
        _graph(edges),
        lambda h, i, _: jg.gather_sum(h, i.reshape(-1, 2048)),
        lambda h, i, _: h[i.reshape(-1, 2048)].sum(1),
    )


class _Adagrad(NamedTuple):
    """In place of Optax's, which a machine with a GPU may lack."""

    init: Function = jnp.zeros_like

    def update(self, gradient: Any, squares: Any, _: Any = None) -> tuple[Any, Any]:
        squares += gradient**2
        return -0.01 * gradient / jnp.sqrt(squares + 0.1), squares


def _sparse_step(name: str, rows: int, lookups: int) -> Workload:
    def loss(table: Any, picks: Any) -> Any:
        return ((table[picks].mean(1) - 1) ** 2).sum()

    def plain(carry: Any, picks: Any) -> Any:
        step, squares = _Adagrad().update(jax.grad(loss)(carry[0], picks), carry[1])
        return carry[0] + step, squares

    def ours(carry: Any, picks: Any) -> Any:
        _, gradient = jg.value_and_sparse_grad(loss)(carry[0], picks)
        return jg.sparse_update(_Adagrad(), gradient, carry[1], carry[0])

    def inputs() -> tuple[Any, ...]:
        return (values((rows, WIDTH)), jnp.zeros((rows, WIDTH))), ids(rows, (lookups // 8, 8))

    return Workload(name, inputs, ours, (plain,), is_program=True, carries=True)


def _hoisting(name: str, rows: int, edges: int, fn: Function) -> Workload:
    def inputs() -> tuple[Any, ...]:
        weights = values((WIDTH, WIDTH)) / WIDTH
        return weights, values((rows, WIDTH)), ids(rows, (edges,)), values((edges, WIDTH))

    def as_on_a_cpu(*args: Any) -> Any:
        with mock.patch.object(DeviceChoice, "plan", return_value=None):
            return jg.accelerate(lambda *a: fn(*a))(*args)

    rivals = {"the CPU's plan": as_on_a_cpu}
    return dataclasses.replace(accelerated(name, inputs, fn), rivals=rivals)


def _layer(w: Any, table: Any, picks: Any, x: Any) -> Any:
    return jnp.tanh(table[picks] @ w + x)


def _chunks(name: str, edges: int, chunk_bytes: int) -> Workload:
    def network(h: Any, senders: Any, receivers: Any) -> Any:
        hidden = jnp.tanh((h[senders] * h[receivers]) @ h[:WIDTH] / WIDTH)
        return segment_sum(hidden, receivers, len(h))

    plain = gradient_of(network)
    ours = jg.accelerate(plain, chunk_bytes=chunk_bytes)
    return Workload(name, _graph(edges), ours, (plain,), is_program=True)


def groups(edges: int) -> dict[str, list[Workload]]:
    large, row_bytes = edges // 16, 4 * WIDTH * edges
    repeatable = [
        accelerated("messages", _graph(edges // 2), _messages),
        accelerated("their gradient", _graph(edges // 2), gradient_of(_messages)),
    ]
    return {
        "sums by segment": list(_by_segment(edges)),
        "sparse step": [
            _sparse_step("few rows touched", edges, edges // 32),
            _sparse_step("most rows touched", edges // 32, edges // 32),
        ],
        "hoisting": [
            _hoisting("a layer, large table", large, edges, _layer),
            _hoisting("its gradient", large, edges, gradient_of(_layer, (0, 1))),
            _hoisting("a layer, 8 rows", 8, edges, _layer),
            _hoisting("its gradient for the weights", 8, edges, gradient_of(_layer)),
            _hoisting("tanh, 4 rows", 4, edges, lambda _, t, z, x: jnp.tanh(t[z]) * x),
        ],
        "forced chunks": [
            _chunks("a quarter of the rows", edges, row_bytes),
            _chunks("a thirty-second", edges, row_bytes // 8),
        ],
        # Last, since XLA's repeatable scatter may take very long.
        "determinism": [dataclasses.replace(x, is_deterministic=True) for x in repeatable],
    }


def verdict(run: runs.Run) -> str:
    lost, missing = [], []
    for group, works in groups(GPU_EDGES).items():
        rows = {row["name"]: row for row in run["groups"].get(group, [])}
        missing += [f"  {group}: {work.name}" for work in works if work.name not in rows]
        for name, row in rows.items():
            times = row["seconds"] | row.get("candidates", {})
            ours = times.pop("ours")
            if row.get("is_unchanged"):
                del times["jax"]
            winners = [
                f"{'plain JAX' if other == 'jax' else other} is {ours / seconds:.2f}x as fast"
                for other, seconds in sorted(times.items(), key=lambda pair: pair[1])
                if ours > NOISE * seconds
            ]
            lost += [f"  {group}: {name}: {'; '.join(winners)}"] * bool(winners)
    lines = run.get("note", "").splitlines() + ["Not timed:", *missing] * bool(missing)
    return "\n".join([*lines, f"Defaults that lost on {run['hardware']}:", *(lost or ["  none"])])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results/defaults.json"))
    parser.add_argument("--verdict", type=Path, metavar="FILE")
    parser.add_argument("--edges", type=int, default=GPU_EDGES, help="which sets all the sizes")
    parser.add_argument("--seconds", type=float, default=0.1, help="to time each contender for")
    parser.add_argument("--commit", help="to record, in a copy of the checkout that has no git")
    given = parser.parse_args()
    if given.verdict:
        print(verdict(runs.read(given.verdict)))
        return 0

    run = runs.Run(
        commit=given.commit or runs.commit(),
        command="python -m benchmarks.defaults",
        hardware=jax.devices()[0].device_kind,
        versions=runs.versions("jax"),
        scale=given.edges,
        groups={},
    )
    given.out.parent.mkdir(parents=True, exist_ok=True)
    runs.write(run, given.out)
    status = 0
    for group, works in groups(given.edges).items():
        options = measure.Options(given.seconds, with_candidates=group == "sums by segment")
        for work in works:
            try:
                row = measure.measure(work, options)
            except (Exception, SystemExit):  # the others must still get their turn on the card
                traceback.print_exc()
                run["note"] = f"{run.get('note', '')}FAILED, as the log shows: {work.name}\n"
                runs.write(run, given.out)
                status = 1
                continue
            run["groups"].setdefault(group, []).append(row)
            runs.write(run, given.out)
            print(f"{group:16} {report.line(row)}", flush=True)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
