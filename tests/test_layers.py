"""Dependencies run one way, as docs/architecture.md says."""

import graphlib
import re

from tests.toolchain import ROOT


def test_python_imports_only_from_its_own_layer_or_below():
    table = (ROOT / "docs/architecture.md").read_text().split("| layer |")[1].split("\n\n")[0]
    depth = {
        module: number
        for number, row in enumerate(table.splitlines())
        for module in re.findall(r"`(_\w+)`", row)
    }
    imports = {}
    for path in ROOT.glob("jaxgather/_*.py"):
        lines = re.findall(r"^\s*from jaxgather(\.\w+| import .*)", path.read_text(), re.M)
        imports[path.stem] = set(re.findall(r"\b_\w+", " ".join(lines))) & set(depth)
    assert set(depth) == set(imports) - {"__init__"}
    assert "_choice" in imports["_lowering"]
    assert [(a, b) for a in depth for b in imports[a] if depth[b] < depth[a]] == []
    graphlib.TopologicalSorter(imports).prepare()  # raises on a cycle


def test_kernels_include_nothing_of_xla_or_python():
    sources = [path for path in ROOT.glob("kernels/**/*") if path.is_file()]
    headers = {h for p in sources for h in re.findall(r'#include [<"](.*)[>"]', p.read_text())}
    assert "kernels/plan.h" in headers
    assert [h for h in headers if re.match("xla|ffi|nanobind|Python", h)] == []
