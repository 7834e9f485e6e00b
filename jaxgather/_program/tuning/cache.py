"""The file in which `autotune` keeps its results. docs/format.md defines it."""

import json
import os
import warnings
from pathlib import Path
from typing import TypedDict


class Entry(TypedDict):
    about: str  # for a person who reads the file
    kernels: dict[str, str] | None


def _is_entry(value: object) -> bool:
    if not isinstance(value, dict) or "kernels" not in value:
        return False
    kernels = value["kernels"]
    return kernels is None or (
        isinstance(kernels, dict) and all(isinstance(name, str) for name in kernels.values())
    )


def _load(path: Path) -> tuple[dict[str, Entry], bool]:
    """The sound entries, and whether that is all of the file."""
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}, True
    except ValueError:
        return {}, False
    if not isinstance(stored, dict):
        return {}, False
    sound = {key: entry for key, entry in stored.items() if _is_entry(entry)}
    return sound, len(sound) == len(stored)


def read(path: Path, key: str) -> Entry | None:
    entries, is_whole = _load(path)
    if not is_whole:
        warnings.warn(f"the autotune cache {path} is damaged, and is rewritten", RuntimeWarning, 4)
        _store(path, entries)
    return entries.get(key)


def write(path: Path, key: str, entry: Entry) -> None:
    _store(path, {**_load(path)[0], key: entry})


def _store(path: Path, entries: dict[str, Entry]) -> None:
    """In one step, so that another process never reads half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.write_text(json.dumps(entries, indent=1) + "\n")
    partial.replace(path)
