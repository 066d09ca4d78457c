"""The folders keep their order, their modules form no circle, and none reads another's secrets."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A folder imports only from earlier lines.
LAYERS = [
    {"core"},
    {"codegen"},
    {"kernels", "runtime"},
    {"operators"},
    {"graph"},
    {"primitives", "ops", "reference", "math"},
    {"torch", "onnx", "tuning", "exporting"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}
# NamedTuple's methods, and what a PyTorch module holds.
STANDARD = {"_replace", "_fields", "_make", "_asdict", "_parameters"}

PATHS = {
    ".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.glob("jitdnn/**/*.py")
}


@cache
def nodes(module):
    return list(ast.walk(ast.parse(PATHS[module].read_text(encoding="utf-8"))))


def folder_of(module):
    return module.split(".")[1]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imports(module):
    """Each module that it imports, even inside a function, with the name that it takes from it."""
    for node in nodes(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parent = getattr(node, "module", None)
                whole = f"{parent}.{alias.name}" if parent else alias.name
                known = whole, f"{whole}.__init__", parent, f"{parent}.__init__"
                if source := next((each for each in known if each in PATHS), None):
                    yield source, alias.name


@cache
def own_names(folder):
    """Those of its functions, classes, attributes and variables."""
    names = set()
    for module in (each for each in PATHS if folder_of(each) == folder):
        for node in nodes(module):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                names.add(getattr(node, "attr", getattr(node, "id", "")))
    return names


def test_a_folder_imports_only_from_lower_ones():
    pairs = {(folder_of(m), folder_of(source)) for m in PATHS for source, _ in imports(m)}
    assert {(a, b) for a, b in pairs if a != b and HEIGHT[a] <= HEIGHT[b]} == set()


def test_no_modules_import_each_other():
    graph = {module: {source for source, _ in imports(module)} - {module} for module in PATHS}
    assert len(list(TopologicalSorter(graph).static_order())) == len(PATHS)


def test_kernels_know_no_descriptor_attribute_or_argument():
    unknown = {
        f"jitdnn.core.{name}" for name in ("descriptor", "attributes", "memory", "arguments")
    }
    kernels = [module for module in PATHS if folder_of(module) == "kernels"]
    assert [m for m in kernels if unknown & {source for source, _ in imports(m)}] == []


def is_pytorchs(attribute):
    return ast.unparse(attribute).startswith(("torch.", "aten."))


@pytest.mark.parametrize("folder", sorted(HEIGHT))
def test_no_folder_reads_the_private_names_of_another(folder):
    foreign, found = set().union(*map(own_names, HEIGHT)) - own_names(folder) - STANDARD, []
    for module in (each for each in PATHS if folder_of(each) == folder):
        for source, name in imports(module):
            if folder_of(source) != folder and any(map(is_private, [*source.split("."), name])):
                found.append(f"{module} imports {name} from {source}")
        for node in nodes(module):
            is_foreign = isinstance(node, ast.Attribute) and node.attr in foreign
            if is_foreign and is_private(node.attr) and not is_pytorchs(node):
                found.append(f"{module}:{node.lineno} reads {node.attr}")
    assert found == []
