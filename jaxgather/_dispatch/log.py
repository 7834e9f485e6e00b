"""The log of what lowering decides: each job's kernel, each region's loops, and its chunks.

`explain` prints it, and `autotune` finds in it what there is to choose.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_entries: contextvars.ContextVar[list[object] | None] = contextvars.ContextVar("log", default=None)


def current() -> list[object] | None:
    """The log that is being recorded. While there is one, no cache may hide a decision."""
    return _entries.get()


def announce(decision: object) -> None:
    if (entries := current()) is not None:
        entries.append(decision)


@contextlib.contextmanager
def recorded() -> Iterator[list[object]]:
    entries: list[object] = []
    token = _entries.set(entries)
    try:
        yield entries
    finally:
        _entries.reset(token)
