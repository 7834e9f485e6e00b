"""Unmodified training code under `accelerate`: the gradient of each model's squared output.

PyTorch runs the same model eagerly, with its fused `embedding_bag` wherever that can say it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ops import segment_sum

import jaxgather as jg
from benchmarks.workloads import (
    BF16,
    Workload,
    gradient_of,
    ids,
    pair_energy,
    sorted_receivers,
    torch,
    values,
)

Function = Callable[..., Any]


def _training(
    name: str, inputs: Function, model: Function, in_torch: Function, by: tuple[int, ...] = (0,)
) -> Workload:
    def pytorch(*tensors: Any) -> Callable[[], Any]:
        leaves = [tensors[i].requires_grad_() for i in by]
        return lambda: torch.autograd.grad((in_torch(*tensors).float() ** 2).sum(), leaves)[0]

    step = gradient_of(model, by)
    return Workload(
        name, inputs, jg.accelerate(step), (step,), pytorch_setup=pytorch, is_program=True
    )


def _torch_sums(terms: Any, segment_ids: Any, count: int) -> Any:
    return terms.new_zeros((count, *terms.shape[1:])).index_add_(0, segment_ids, terms)


def _torch_ragged_bags(table: Any, picks: Any, sorted_ids: Any, count: int) -> Any:
    offsets = torch.searchsorted(sorted_ids, torch.arange(count, device=table.device))
    return torch.nn.functional.embedding_bag(picks, table, offsets, mode="sum")


def _torch_bags(table: Any, picks: Any, weights: Any) -> Any:
    return torch.nn.functional.embedding_bag(picks, table, per_sample_weights=weights, mode="sum")


def _torch_rows(table: Any, picks: Any) -> Any:
    return table.index_select(0, picks.ravel()).unflatten(0, picks.shape)


def _graph_convolution(weights: Any, h: Any, senders: Any, receivers: Any) -> Any:
    scale = lax.rsqrt(1 + segment_sum(jnp.ones(len(senders)), receivers, len(h)))[:, None]
    for w in weights:
        h = jnp.tanh(segment_sum((h @ w * scale)[senders], receivers, len(h)) * scale)
    return h


def _torch_graph_convolution(weights: Any, h: Any, senders: Any, receivers: Any) -> Any:
    scale = (1 + _torch_sums(h.new_ones(len(senders)), receivers, len(h))).rsqrt()[:, None]
    for w in weights:
        h = (_torch_ragged_bags(h @ w * scale, senders, receivers, len(h)) * scale).tanh()
    return h


def _graph_attention(h: Any, keys: Any, senders: Any, receivers: Any) -> Any:
    scores = jnp.exp(jnp.tanh(keys[senders] + keys[receivers]))
    messages = segment_sum(h[senders] * scores[..., None], receivers, len(h))
    return messages / (1 + segment_sum(scores, receivers, len(h)))[..., None]


def _torch_graph_attention(h: Any, keys: Any, senders: Any, receivers: Any) -> Any:
    scores = (_torch_rows(keys, senders) + _torch_rows(keys, receivers)).tanh().exp()
    messages = _torch_sums(_torch_rows(h, senders) * scores[..., None], receivers, len(h))
    return messages / (1 + _torch_sums(scores, receivers, len(h)))[..., None]


def _forces(atoms: int) -> Workload:
    def pytorch(x: Any, neighbours: Any) -> Callable[[], Any]:
        def forces() -> Any:
            apart = _torch_rows(x, neighbours) - x[:, None]
            return torch.autograd.grad((-(apart * apart).sum(-1)).exp().sum(), x)[0]

        x.requires_grad_()
        return forces

    step = jax.grad(lambda x, i: pair_energy(x, jnp, i))
    return Workload(
        "neighbour-list forces",
        lambda: (values((atoms, 3)), ids(atoms, (atoms, 64))),
        jg.accelerate(step),
        (step,),
        pytorch_setup=pytorch,
        is_program=True,
    )


def workloads(s: int) -> list[Workload]:
    n, e, bags, slots = 40000 * s, 250_000 * s, 4096 * s, 150_000 * s
    return [
        _training(
            "graph convolution",
            lambda: (
                values((2, 32, 32)) / 6,
                values((n, 32)),
                ids(n, (2 * e,)),
                sorted_receivers(n, 2 * e),
            ),
            _graph_convolution,
            _torch_graph_convolution,
        ),
        _training(
            "graph attention",
            lambda: (values((n, 4, 16)), values((n, 4)), ids(n, (e,)), sorted_receivers(n, e)),
            _graph_attention,
            _torch_graph_attention,
            by=(0, 1),
        ),
        _training(
            "link scores",
            lambda: (values((n, 64)), ids(n, (e,)), ids(n, (e,))),
            lambda t, i, j: (t[i] * t[j]).sum(-1),
            lambda t, i, j: (_torch_rows(t, i) * _torch_rows(t, j)).sum(-1),
        ),
        _training(
            "weighted bags",
            lambda: (values((n, 64)), ids(n, (bags, 32)), values((bags, 32))),
            lambda t, i, w: (t[i] * w[..., None]).sum(1),
            _torch_bags,
            by=(0, 2),
        ),
        _training(
            "ragged bags",
            lambda: (values((n, 64)), ids(n, (slots,)), sorted_receivers(bags, slots)),
            lambda t, i, bag: segment_sum(jnp.take(t, i, axis=0), bag, bags),
            lambda t, i, bag: _torch_ragged_bags(t, i, bag, bags),
        ),
        _training(
            "expert combine bf16",
            lambda: (
                values((8192 * s, 512), BF16),
                ids(8192 * s, (2048 * s, 4)),
                values((2048 * s, 4), BF16),
            ),
            lambda t, i, w: jnp.einsum("tk,tkd->td", w, t[i]),
            # On a GPU, `embedding_bag` has no gradient by bfloat16 weights.
            lambda t, i, w: (_torch_rows(t, i) * w[..., None]).sum(1),
            by=(0, 2),
        ),
        _training(
            "embedding bf16",
            lambda: (values((16000, 512), BF16), ids(16000, (8192 * s,))),
            lambda t, i: t[i],
            _torch_rows,
        ),
        _forces(20000 * s),
    ]
