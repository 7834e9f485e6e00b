"""A digest of the C++ and CUDA sources. The build runs this file, and installs what it prints."""

import hashlib
from pathlib import Path

# The root of the checkout, if that is where this package is.
ROOT = Path(__file__).resolve().parents[2]


def is_checkout() -> bool:
    return (ROOT / "kernels" / "plan.h").exists()


def digest() -> str:
    paths = [
        path
        for folder in ("ffi", "kernels")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cc", ".cuh", ".cu")
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


if __name__ == "__main__":
    print(digest())
