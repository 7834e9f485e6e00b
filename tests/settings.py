"""JAX's flags, changed for the length of a test."""

import contextlib

import jax


@contextlib.contextmanager
def changed(**flags):
    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        jax.clear_caches()  # not every flag is part of JAX's cache keys

    before = {name: jax.config.values[name] for name in flags}
    apply(flags)
    try:
        yield
    finally:
        apply(before)
