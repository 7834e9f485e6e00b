"""The CPU kernels under ASan and UBSan, and their threads under TSan."""

import functools
import itertools
import random

import jax
import numpy as np
import pytest

import jaxgather as jg
from tests import cases, engines, sanitized, spellings

pytestmark = [pytest.mark.toolchain, pytest.mark.kernels]


@pytest.mark.parametrize("sanitizer", sanitized.SANITIZERS)
def test_random_calls_corrupt_plans_and_sorts(sanitizer, tmp_path):
    with engines.using("cpu") as cpu, sanitized.recording(tmp_path / "calls"):
        for seed in range(8):
            for kind in cases.KINDS:
                cases.check(kind, random.Random(f"{sanitizer} {kind} {seed}"), cpu)
        # No two terms of a maximum are equal, so the gradients are exact in any order.
        edges = np.arange(600, dtype=np.int32)
        ends = edges * 7 % 40, (edges // 40 * 3 + edges * 35) % 40
        with engines.at_any_cost():  # only the planner makes sums that compare rows
            for name, width in (("at max", 3), ("max of a bag", 37)):
                fn = spellings.with_gradients(jg.accelerate(spellings.FUSED[name]))
                jax.block_until_ready(jax.jit(fn)(spellings.arguments(40, 600, width)[0], *ends))
        for width, name in itertools.product((1, 5), ("sum", "min", "prod")):
            signs = np.where(edges[:, None] % (7 + np.arange(width)), np.float32(1), np.float32(-1))
            for given in ({"segment_ids": ends[0]}, {"offsets": np.sort(ends[1])[::15] * 15}):
                fn = functools.partial(
                    jg.segment_reduce, reduce=name, implementation="ffi", **given
                )
                result, backward = jax.vjp(fn, signs)
                jax.block_until_ready(backward(result))
    calls, refused = sanitized.replay(
        tmp_path / "calls", sanitizer, 5 if sanitizer == "thread" else 60
    )
    assert calls > 300
    assert refused > calls
    assert sanitized.check_indices(sanitizer) == [15, 0]
