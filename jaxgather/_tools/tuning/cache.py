"""The file in which `autotune` keeps its results. docs/format.md defines it."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import warnings
from io import FileIO
from pathlib import Path
from typing import Any, TypedDict

_KEY = "[0-9a-f]{64}"
# Every cache starts like this, which identifies one that is no longer valid JSON.
_OPENING = re.compile(rf'\s*\{{\s*"{_KEY}":\s*\{{\s*"about"'.encode())


class Entry(TypedDict):
    about: str  # for a person who reads the file
    kernels: dict[str, str] | None


class NotOursError(ValueError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"cache is {str(path)!r}, which holds something other than autotune's results; pass "
            "the path of a new file, or of one that autotune wrote"
        )


def _is_valid(entry: object) -> bool:
    if not isinstance(entry, dict) or "kernels" not in entry:
        return False
    kernels = entry["kernels"]
    return kernels is None or (
        isinstance(kernels, dict) and all(isinstance(name, str) for name in kernels.values())
    )


def _parsed(path: Path, text: bytes) -> dict[str, Any] | None:
    """The entries in `text`, or None if the cache is damaged. Raises if it is no cache at all."""
    try:
        entries = json.loads(text) if text.strip() else {}
    except (ValueError, RecursionError):
        if _OPENING.match(text):
            return None
        raise NotOursError(path) from None
    is_ours = isinstance(entries, dict) and any(
        re.fullmatch(_KEY, key) and isinstance(entry, dict) and {"about", "kernels"} <= set(entry)
        for key, entry in entries.items()
    )
    if not (is_ours or entries == {}):
        raise NotOursError(path)
    return entries


def read(path: Path, key: str) -> Entry | None:
    """The valid entry for `key`, if any. Raises `NotOursError` for a file that `write` refuses."""
    if not path.exists():
        return None
    if not path.is_file():
        raise NotOursError(path)
    with FileIO(path) as file:
        # A writer works in place, so wait for it. Where files cannot be locked, none can write.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)
        entry = (_parsed(path, file.readall()) or {}).get(key)
    return entry if _is_valid(entry) else None


def write(path: Path, key: str, entry: Entry) -> None:
    """Stores `entry` under `key`, or warns if it cannot.

    It writes in place and under a lock, which keeps links, the file's mode and others' entries.
    """
    try:
        Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
        with FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            before = file.readall()
            entries = _parsed(path, before)
            if entries is None or not _is_valid(entries.get(key, entry)):
                _keep_damaged(path, before)
            after = json.dumps({**(entries or {}), key: entry}, indent=1) + "\n"
            try:
                _overwrite(file, after.encode())
            except BaseException:  # such as a full disk, or Ctrl-C
                _overwrite(file, before)
                raise
    except (OSError, NotOursError) as error:
        warnings.warn(f"autotune could not store its result: {error}", RuntimeWarning, 3)


def _overwrite(file: FileIO, text: bytes) -> None:
    file.seek(0)
    while file.tell() < len(text):
        file.write(text[file.tell() :])
    file.truncate()


def _keep_damaged(path: Path, text: bytes) -> None:
    copy = path.with_name(f"{path.name}.damaged-{hashlib.sha256(text).hexdigest()[:8]}")
    copy.touch(path.stat().st_mode & 0o777)
    copy.write_bytes(text)
    warnings.warn(f"the autotune cache {path} is damaged; it is kept as {copy}", RuntimeWarning, 4)
