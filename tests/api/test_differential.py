"""Random programs against the NumPy reference and `lax`. `python -m tests.fuzz` runs many more."""

import random
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxgather._backends import lax_forms
from jaxgather._core import job
from tests import cases, engines


@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(random=st.randoms(use_true_random=False))
@pytest.mark.slow
def test_dimension_numbers(engine, random):
    cases.check("gather", random, engine)


@pytest.mark.parametrize(
    "spec",
    [
        "xla",
        pytest.param("cpu/miniature", marks=pytest.mark.kernels),
        *(pytest.param(s, marks=[pytest.mark.kernels, pytest.mark.slow]) for s in engines.NATIVE),
    ],
)
@pytest.mark.parametrize("kind", cases.KINDS)
def test_every_function_on_every_kernel(spec, kind):
    with engines.using(spec) as engine:
        for seed in range(5):
            cases.check(kind, random.Random(f"{spec} {kind} {seed}"), engine)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_every_function_when_xla_sums_into_copies_of_the_table(monkeypatch, kind):
    for module in (job, lax_forms):
        monkeypatch.setattr(module, "LONG_SUM", 1)
    monkeypatch.setattr(lax_forms, "BLOCK", 3)
    monkeypatch.setattr(lax_forms, "_into_copies", spy := mock.Mock(wraps=lax_forms._into_copies))
    with engines.using("xla") as engine:
        for seed in range(60):
            cases.check(kind, random.Random(f"copies {kind} {seed}"), engine)
            if spy.call_count >= 3:
                break
    assert spy.called
