"""Programs rely on these names, signatures and flags, so each may be added to but never changed.

After a deliberate addition, run this file to write the list again. Each release leaves a copy of
the list in its folder of `tests/stored/`.
"""

import dataclasses
import enum
import inspect
import re
import tomllib
from pathlib import Path

import click
import pytest

import jitdnn
from jitdnn.cli import FOR_MODELS, commands
from jitdnn.codegen.hot_loops import HotLoop
from jitdnn.graph.profile import KernelTime, Profile
from jitdnn.primitives.operation import OperationDesc
from jitdnn.runtime.lowered import Lowered

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/public_api.txt"
ANY_ARGUMENTS = "(self, *args, **kwargs)"


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def forms(kind):
    """The parameters of a `desc` that lets some be left out, which stand in brackets."""
    names = [field.name for field in dataclasses.fields(kind)]
    names = [f"[{name}]" if name in kind._omissible() else name for name in names]
    return f"(self, {', '.join(names)})"


def lines_of(name, value, listed):
    if isinstance(value, enum.Enum | int):
        yield f"{name} = {getattr(value, 'value', value)}"
    elif inspect.isclass(value):
        yield f"{name}: class"
        if value not in listed:
            listed.add(value)
            yield from members_of(name, value, listed)
    elif callable(value):
        yield name + signature(value)
    else:
        yield name


def members_of(name, kind, listed):
    """A member that several classes inherit is listed for the first alone."""
    if issubclass(kind, enum.Enum):
        yield f"{name}: " + " ".join(f"{n}={m.value}" for n, m in kind.__members__.items())
        return
    if issubclass(kind, Exception):
        yield f"{name} is caught as: " + " ".join(base.__name__ for base in kind.__mro__[:-3])
    is_desc = issubclass(kind, OperationDesc)
    if is_desc:
        own = signature(kind.__init__)
        yield f"{name}.__init__{forms(kind) if own == ANY_ARGUMENTS else own}"
    for base in kind.__mro__:
        if base.__module__.startswith("jitdnn") and (base is kind or base not in listed):
            listed.add(base)
            fields = dict.fromkeys(vars(base).get("__annotations__", ()))
            for member in fields | dict(vars(base)):
                is_public = not member.startswith("_") or member in ("__init__", "__call__")
                if is_public and not (is_desc and member == "__init__"):
                    yield from lines_of(f"{name}.{member}", getattr(kind, member, None), listed)


def results():
    """The public members of what functions return, where the class itself has no public name."""
    from jitdnn.torch.explanation import Work

    for name, kind, members in [
        ("jitted function", type(jitdnn.jit(abs)), "graph kernels profile"),
        ("kernel", Lowered, "plan explain llvm_ir assembly hot_loops"),
        ("hot loop", HotLoop, "function label instructions fmas loads stores spills"),
        ("profile", Profile, "kernels arena_bytes seconds"),
        ("row of a profile", KernelTime, "equation kernel seconds share of_peak"),
        ("row of an explanation", Work, "role operations detail calls seconds"),
        ("cache info", type(jitdnn.cache_info()), "hits misses disk_hits compiles size capacity"),
    ]:
        for member in members.split():
            if hasattr(kind, member) or member in kind.__annotations__:
                yield from lines_of(f"<{name}>.{member}", getattr(kind, member, None), set())


def flags_of(name, command):
    options = [each for each in command.params if isinstance(each, click.Option)]
    yield f"{name}: " + " ".join(flag for each in options for flag in each.opts)
    for option in options:
        if isinstance(option.type, click.Choice):
            yield f"{name} {option.opts[0]}: " + " ".join(option.type.choices)
    for word, each in getattr(command, "commands", {}).items():
        yield from flags_of(f"{name} {word}", each)


def settings():
    from jitdnn.torch.backend.options import _VALUES, Options

    for option, default in Options._field_defaults.items():
        values = " ".join(map(str, _VALUES[option]))
        yield f"torch.compile option {option}: default={default} {values}"
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("jitdnn/**/*.py"))
    variables = set(re.findall(r'"(JITDNN_[A-Z_]+|OMP_NUM_THREADS)"', source))
    yield "environment: " + " ".join(sorted(variables))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield "extras: " + " ".join(sorted(project["optional-dependencies"]))
    for group, names in project["entry-points"].items():
        yield f"{group}: " + " ".join(names)


def surface(repeats_inherited=False):
    import jitdnn.onnx
    import jitdnn.torch

    listed = NothingListed() if repeats_inherited else set()
    for module in jitdnn, jitdnn.math, jitdnn.ops, jitdnn.torch, jitdnn.onnx:
        for name in sorted(module.__all__, key=lambda name: (name != "primitive", name)):
            yield from lines_of(f"{module.__name__}.{name}", getattr(module, name), listed)
    yield from results()
    yield from flags_of("$ jitdnn", commands)
    for word, command in FOR_MODELS.items():
        yield from flags_of(f"$ jitdnn {word} MODEL", command)
    yield from settings()


class NothingListed(set):
    def add(self, kind):
        pass


def test_the_public_names_and_signatures_are_those_that_are_listed():
    pytest.importorskip("torch")
    pytest.importorskip("onnx")
    assert list(dict.fromkeys(surface())) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in dict.fromkeys(surface())))
