"""The shell commands that mend a CUDA installation, for this machine and this Python."""

import importlib.metadata
import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from jaxgather._backends import sources

# NVIDIA's wheels for CUDA 12 have no compiler.
CONDA_NVCC = "cuda-nvcc-impl=12.9 cuda-cudart-static=12.9"
TOOLKITS = Path("/usr/local")  # where NVIDIA's installers put theirs


def install_jax(driver_version: int) -> str:
    return _pip("install", "--upgrade", f"jax[cuda{min(driver_version // 1000, 13)}]")


def rebuild(driver_version: int = 0, capabilities: Iterable[str] = ()) -> str:
    """Compiles the kernels anew, for this driver and these compute capabilities where known."""
    steps, settings = [], ["JAXGATHER_CUDA=ON"]
    if architectures := ";".join(sorted({x.replace(".", "") for x in capabilities}, key=int)):
        settings.append(f"CUDAARCHS={shlex.quote(architectures)}")
    if driver_version // 1000 == 12:
        if (nvcc := _installed_nvcc_12()) is None:
            steps.append(f'conda create --yes -p "$HOME/nvcc12" -c conda-forge {CONDA_NVCC}')
        settings.append("CUDACXX=" + (shlex.quote(nvcc) if nvcc else '"$HOME/nvcc12/bin/nvcc"'))
    install = _pip("install", "--force-reinstall", "--no-deps", "--no-cache-dir", *_requirement())
    return " && ".join([*steps, " ".join([*settings, install])])


def _pip(*args: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *args])


def _requirement() -> list[str]:
    """The source that this copy was installed from, as pip's arguments."""
    installed = next(iter(importlib.metadata.distributions(name="jaxgather")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    if sources.is_checkout():
        return [*["--editable"] * origin.get("dir_info", {}).get("editable", 0), str(sources.ROOT)]
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
    if origin and not origin["url"].endswith(".whl"):
        return [origin["url"]]
    version = f"=={installed.version}" if installed else ""
    return ["--no-binary", "jaxgather", f"jaxgather{version}"]


def _installed_nvcc_12() -> str | None:
    toolkits = sorted(TOOLKITS.glob("cuda*/bin/nvcc"), reverse=True)
    for nvcc in filter(None, [shutil.which("nvcc"), *map(str, toolkits)]):
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        if "release 12." in banner:
            return nvcc
    return None
