"""The emulator can fail: it sees each planted fault."""

import numpy as np
import pytest

from tests import emulator, engines

pytestmark = pytest.mark.skipif("emulator" not in engines.CUDA, reason="the emulator is not in use")

WORDS = np.arange(64, dtype=np.uint32)


def test_a_correct_kernel_passes():
    result, fault = emulator.load().run_planted(WORDS, 0)
    assert fault == ""
    np.testing.assert_array_equal(result, WORDS[::-1])


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        (1, "out-of-bounds read"),
        (2, "out-of-bounds write"),
        (3, "misaligned access"),
        (4, "unwritten shared memory"),
        (5, "a race in block 1"),
        (6, "out-of-bounds write"),
        (7, "a race in block 0"),
    ],
    ids=["read", "write", "misaligned", "no barrier", "blocks collide", "shared", "no second barrier"],
)
def test_a_planted_fault_is_caught(planted, message):
    assert message in emulator.load().run_planted(WORDS, planted)[1]
    test_a_correct_kernel_passes()
