"""The folders keep their order, their modules form no circle, and none reads another's secrets."""

import ast
import re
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
# NamedTuple's methods.
STANDARD = {"_replace", "_fields", "_make", "_asdict"}
# The one module that may use the private names of PyTorch.
PYTORCHS = "jitdnn.torch.private"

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


def defined_in(modules):
    """The names of their functions, classes, attributes and variables."""
    names = set()
    for module in modules:
        for node in nodes(module):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                names.add(getattr(node, "attr", getattr(node, "id", "")))
    return names


@cache
def own_names(folder):
    return defined_in(each for each in PATHS if folder_of(each) == folder)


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


@pytest.mark.parametrize("folder", sorted(HEIGHT))
def test_no_folder_reads_the_private_names_of_another(folder):
    foreign, found = set().union(*map(own_names, HEIGHT)) - own_names(folder) - STANDARD, []
    for module in (each for each in PATHS if folder_of(each) == folder):
        for source, name in imports(module):
            if folder_of(source) != folder and any(map(is_private, [*source.split("."), name])):
                found.append(f"{module} imports {name} from {source}")
        for node in nodes(module):
            is_foreign = isinstance(node, ast.Attribute) and node.attr in foreign
            if is_foreign and is_private(node.attr) and module != PYTORCHS:
                found.append(f"{module}:{node.lineno} reads {node.attr}")
    assert found == []


def private_words(node):
    """The names with a leading underscore that it reads, imports or spells in a string."""
    if isinstance(node, ast.Attribute):
        words = [node.attr]
    elif isinstance(node, ast.alias):
        words = node.name.split(".")
    elif isinstance(node, ast.ImportFrom):
        words = node.module.split(".")
    elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
        words = re.findall(r"(?:^|[.:])(_[a-zA-Z]\w*)", str(node.value))
    else:
        words = []
    return set(filter(is_private, words))


def test_one_file_uses_the_private_names_of_pytorch():
    """`tests/torch/test_private.py` checks that none of our own names is one of PyTorch's too."""
    others = [m for m in PATHS if folder_of(m) == "torch" and m != PYTORCHS]
    suffixes, our_keys = {"_backward", "_cell"}, {"_format_version", "_jitdnn_latest_call"}
    allowed = STANDARD | defined_in(others) | suffixes | our_keys
    found = {(m, word) for m in others for node in nodes(m) for word in private_words(node)}
    assert {(module, word) for module, word in found if word not in allowed} == set()
