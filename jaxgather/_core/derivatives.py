"""A custom derivative for a function that has no right derivative of its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def with_derivative(
    rule: Callable[..., Any], static: int = 0, *, symbolic_zeros: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator like `jax.custom_jvp`, whose first `static` arguments are not arrays.

    When JAX 0.10 or 0.11 differentiates a `scan`, it replaces each such call by its body, so that a
    second derivative misses the rule. It does not open a `checkpoint`, so the body here is a
    `checkpoint` around a second call with the same rule.
    """

    def ruled(fn: Callable[..., Any]) -> Callable[..., Any]:
        call = jax.custom_jvp(fn, tuple(range(static)))
        call.defjvp(rule, symbolic_zeros=symbolic_zeros)
        return call

    kept = functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=tuple(range(static)))
    return lambda fn: ruled(kept(ruled(fn)))
