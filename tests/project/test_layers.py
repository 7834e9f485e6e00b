"""Dependencies run one way, as docs/architecture.md says."""

import ast
import graphlib
import re

from tests.toolchain import ROOT

LAYERS = [
    *("_compat", "_core", "_backends", "_sharding", "_dispatch", "_api"),
    *("_tracing", "_compiler", "_sparse", "_tools"),
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for path in ROOT.glob("jaxgather/**/*.py")
    if not path.name.startswith("__")
}


def imports_of(text):
    """Each imported name in full, whether it is a module or something in one."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_python_imports_only_from_its_own_layer_or_below():
    graph = {
        module: {name if name in MODULES else name.rpartition(".")[0] for name in imports_of(text)}
        & set(MODULES)
        for module, text in MODULES.items()
    }
    depth = {module: LAYERS.index(module.split(".")[1]) for module in MODULES}
    assert "jaxgather._dispatch.choice" in graph["jaxgather._dispatch.lowering"]
    assert [(a, b) for a in graph for b in graph[a] if depth[b] > depth[a]] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def modules_with(pattern):
    return {module for module, text in MODULES.items() if re.search(pattern, text)}


def test_one_package_uses_what_is_not_public_in_jax():
    private = r"(core|interpreters|_src|lib|experimental)\b"
    pattern = (
        rf"\bjax\.{private}|from jax import .*\b{private}|jaxlib\.(?!version)\w|module_context"
    )
    assert {module.split(".")[1] for module in modules_with(pattern)} == {"_compat"}


def test_only_the_back_ends_know_the_platforms():
    code = r"""(?<![`=])["']cuda["']"""  # but not where a docstring quotes it
    assert {module.split(".")[1] for module in modules_with(code)} == {"_backends"}


def test_kernels_include_nothing_of_xla_or_python():
    sources = [path for path in ROOT.glob("kernels/**/*") if path.is_file()]
    headers = {h for p in sources for h in re.findall(r'#include [<"](.*)[>"]', p.read_text())}
    assert "kernels/plan.h" in headers
    assert [h for h in headers if re.match("xla|ffi|nanobind|Python", h)] == []
