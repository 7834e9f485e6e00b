"""`python -m jaxgather`: what is installed, what loaded, and whether it works."""

import platform
import sys
from collections.abc import Callable
from typing import cast

import jax
import jaxlib.version
import numpy as np
from jax import lax

import jaxgather
from jaxgather._backends import gpus, platforms, remedies
from jaxgather._backends.cuda import CudaBackend


def _self_check(device: jax.Device) -> bool:
    """A native gather and its gradient against `lax.gather`'s, on values that add exactly."""
    random = np.random.default_rng(0)
    table = jax.device_put(random.integers(-99, 99, (300, 40)).astype(np.float32), device)
    starts = jax.device_put(random.integers(-5, 305, (500, 2), np.int32), device)
    numbers = lax.GatherDimensionNumbers((1, 2), (), (0, 1))

    def both(gather: Callable[..., jax.Array], **options: str) -> list[jax.Array]:
        rows, backward = jax.vjp(
            lambda x: gather(x, starts, numbers, (2, 9), mode="clip", **options), table
        )
        return [rows, *backward(rows)]

    ours, theirs = both(jaxgather.gather, implementation="ffi"), both(lax.gather)
    return all(map(np.array_equal, ours, theirs))


def _may_use_gpus() -> bool:
    return jax.config.values["jax_platforms"] != "cpu"


def _advise_on_unused_driver(backend: CudaBackend, driver: int) -> None:
    if driver >= gpus.OLDEST_DRIVER and _may_use_gpus():
        print(
            f"cuda: there is a driver for CUDA {gpus.release(driver)}, but JAX finds no GPU; "
            f"run: {remedies.install_jax(driver)}"
        )
    if problem := backend.problem_on([]):
        print(f"cuda: {problem}")


def main() -> int:
    modules = {"jaxgather": jaxgather, "jax": jax, "jaxlib": jaxlib.version}
    versions = (f"{name} {module.__version__}" for name, module in modules.items())
    print(*versions, f"Python {platform.python_version()}", sep=", ")
    healthy = True
    for name, loaded in platforms.NATIVE.items():
        backend = loaded.for_these_devices()
        try:
            device = jax.devices(name)[0]
        except RuntimeError:
            device = None
        if name == "cuda" and device is None and (driver := gpus.driver_version()):
            _advise_on_unused_driver(cast(CudaBackend, loaded), driver)
        if backend.problem:
            print(f"{name}: not loaded: {backend.problem}")
            healthy &= device is None
            continue
        facts = ["loaded", *backend.facts()]
        if device is None:
            facts.append("JAX has no such device")
        else:
            passed = _self_check(device)
            healthy &= passed
            facts.append(f"self-check on {device.device_kind} {'passed' if passed else 'FAILED'}")
        print(f"{name}: {'; '.join(facts)}")
    return 0 if healthy else 1


if __name__ == "__main__":
    sys.exit(main())
