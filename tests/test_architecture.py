"""The layers of the package, what its features import, and the documentation of its public names."""

import ast
import inspect
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import bnnrg

PACKAGE = Path(bnnrg.__file__).parent
LAYERS = re.findall(
    r"\w+",
    """errors settings storage display progress parallel xla
    metrics posterior inference
    images catalogues sky datasets networks classifier detection galaxies survey
    api scheme_fitting compare reports comparison labelling cli __main__""",
)
"""Each may import only those before it. The first two lines hold no astronomy."""


def read_import_graph(package):
    """Map each module to the modules of the package that it imports, anywhere in its source."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        parent = module if path.stem == "__init__" else module.rpartition(".")[0]
        imported = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), parent)
                names = [f"{source}.{alias.name}" for alias in node.names if alias.name != "__version__"]
                imported |= {name if name in paths else source for name in names}
        graph[module] = imported & paths.keys()
    return graph


def find_layer_violations(graph):
    def get_rank(module):
        # The package's root exports every layer's names, so only the command line may import it.
        return LAYERS.index([*module.split("."), "cli"][1])

    return {
        (module, other) for module in graph for other in graph[module] if get_rank(other) > get_rank(module)
    }


def test_modules_import_only_lower_layers():
    assert not find_layer_violations(read_import_graph(PACKAGE))


def test_modules_have_no_import_cycle():
    TopologicalSorter(read_import_graph(PACKAGE)).prepare()


@pytest.mark.parametrize(
    "statement",
    [
        "import bnnrg.survey.b",
        "from bnnrg.survey import b",
        "from ..survey.b import name",
        "def f():\n import bnnrg.survey.b",
    ],
)
def test_import_graph_detects_every_form_of_import(statement, tmp_path):
    for name, source in ("metrics/a.py", statement), ("survey/b.py", "import bnnrg.metrics.a"):
        (path := tmp_path / "bnnrg" / name).parent.mkdir(parents=True)
        path.write_text(source)
    graph = read_import_graph(tmp_path / "bnnrg")
    assert find_layer_violations(graph) == {("bnnrg.metrics.a", "bnnrg.survey.b")}
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("name", "forbidden"),
    [
        *((name, {"jax", "pyarrow"}) for name in ("cutouts", "classify", "find_galaxies")),
        ("estimate_class_fractions", {"jax"}),
        ("fit", {"arviz", "astropy", "blackjax", "distributed", "matplotlib"}),
    ],
)
def test_feature_imports_only_required_libraries(name, forbidden):
    code = f"import sys, bnnrg; bnnrg.{name}; print(*sys.modules)"
    assert not forbidden & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def list_public_functions():
    modules = bnnrg, bnnrg.compare, bnnrg.datasets, bnnrg.metrics, bnnrg.reports, bnnrg.sky
    exports = [getattr(module, name) for module in modules for name in module.__all__]
    result_types = bnnrg.Posterior, bnnrg.ClassifierPosterior, bnnrg.Prediction, bnnrg.IVONGuide
    methods = [getattr(cls, name) for cls in result_types for name in dir(cls) if not name.startswith("_")]
    return [item for item in exports + methods if inspect.isfunction(item) or inspect.ismethod(item)]


def test_public_functions_document_parameters_and_return_value():
    functions = list_public_functions()
    assert bnnrg.fit in functions
    for function in functions:
        signature, docstring = inspect.signature(function), inspect.getdoc(function) or ""
        section = docstring.partition("Parameters\n---")[2]
        documented = set(re.findall(r"\w+", " ".join(re.findall(r"^\S.*", section, re.MULTILINE))))
        assert signature.parameters.keys() - {"self"} <= documented, function.__qualname__
        assert signature.return_annotation is None or "Returns\n---" in docstring, function.__qualname__
