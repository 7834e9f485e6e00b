"""Runs code in a new process, or in two that meet on the loopback address."""

import os
import socket
import subprocess
import sys

from tests import toolchain

_START = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
"""


def run_two(code):
    """The last line that each printed, if any."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {
        "env": os.environ | {"JAX_PLATFORMS": "cpu"},
        "cwd": toolchain.ROOT / "tests",
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    command = [sys.executable, "-c", _START + code, address]
    workers, lines = [subprocess.Popen([*command, rank], **options) for rank in "01"], []
    try:
        for worker in workers:
            printed, errors = worker.communicate(timeout=180)
            assert worker.returncode == 0, errors
            lines += printed.splitlines()[-1:]
    finally:
        for worker in workers:
            worker.kill()
    return lines


def python(*args, **environment):
    """What it printed."""
    done = subprocess.run(
        [sys.executable, *args],
        env=os.environ | environment,
        cwd=toolchain.ROOT / "tests",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
