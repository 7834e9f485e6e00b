"""Compiles a workload once for each kernel that can run it, as `autotune` would try them."""

import dataclasses
from collections.abc import Callable
from typing import Any
from unittest import mock

from jaxgather._backends.platforms import native_backend
from jaxgather._dispatch import choice, running


def by_kernel(compile_anew: Callable[[], Any]) -> dict[str, Any]:
    """Calls that a kernel cannot run keep their default. `compile_anew` must not use a cache."""
    offered: dict[str, None] = {}

    def preferring(kernel: str) -> Any:
        def choose(job: Any, inputs: Any, target: choice.Target) -> choice.Choice:
            offer = native_backend(target.platform).for_these_devices().offer(job, inputs)
            offered.update(dict.fromkeys(candidate.kernel for candidate in offer.candidates))
            notes = dataclasses.replace(job.notes, tuned=(target.platform, kernel))
            return choice.choose(dataclasses.replace(job, notes=notes), inputs, target)

        with mock.patch.object(running, "choose", choose):
            return compile_anew()

    preferring("")
    return {kernel: preferring(kernel) for kernel in list(offered)}
