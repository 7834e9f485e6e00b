import pytest

pytest.importorskip("llvmlite", reason="the GPU check installs no dependencies")
