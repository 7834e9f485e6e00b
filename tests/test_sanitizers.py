"""The CPU kernels under ASan and UBSan, and their threads under TSan."""

import random

import pytest

from tests import cases, engines, sanitized

pytestmark = [pytest.mark.toolchain, pytest.mark.kernels]


@pytest.mark.parametrize("sanitizer", sanitized.SANITIZERS)
def test_random_calls_and_corrupt_plans(sanitizer, tmp_path):
    with engines.using("cpu") as cpu, sanitized.recording(tmp_path / "calls"):
        for seed in range(8):
            for kind in cases.KINDS:
                cases.check(kind, random.Random(f"{sanitizer} {kind} {seed}"), cpu)
    calls, refused = sanitized.replay(
        tmp_path / "calls", sanitizer, 5 if sanitizer == "thread" else 60
    )
    assert calls > 300
    assert refused > calls
