"""Programs rely on these names, signatures and flags, so each may be added to but never changed.

After a deliberate addition, run this file to write the list again.
"""

import enum
import inspect
from pathlib import Path

import pytest

from jitdnn.cli import FOR_MODELS, commands

PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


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
    if issubclass(kind, enum.Enum):
        yield f"{name}: " + " ".join(f"{n}={m.value}" for n, m in kind.__members__.items())
        return
    for base in kind.__mro__:
        if base.__module__.startswith("jitdnn") and (base is kind or base not in listed):
            listed.add(base)
            fields = dict.fromkeys(vars(base).get("__annotations__", ()))
            for member in fields | dict(vars(base)):
                is_public = not member.startswith("_") or member in ("__init__", "__call__")
                if is_public:
                    yield from lines_of(f"{name}.{member}", getattr(kind, member, None), listed)


def flags_of(name, command):
    yield f"{name}: " + " ".join(opt for p in command.params for opt in p.opts + p.secondary_opts)
    for word, each in getattr(command, "commands", {}).items():
        yield from flags_of(f"{name} {word}", each)


def surface():
    import jitdnn.onnx
    import jitdnn.torch

    listed = set()
    for module in jitdnn, jitdnn.math, jitdnn.ops, jitdnn.torch, jitdnn.onnx:
        for name in sorted(module.__all__, key=lambda name: (name != "primitive", name)):
            yield from lines_of(f"{module.__name__}.{name}", getattr(module, name), listed)
    yield from flags_of("$ jitdnn", commands)
    for word, command in FOR_MODELS.items():
        yield from flags_of(f"$ jitdnn {word} MODEL", command)


def test_the_public_names_and_signatures_are_those_that_were_promised():
    pytest.importorskip("torch")
    pytest.importorskip("onnx")
    assert list(dict.fromkeys(surface())) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in dict.fromkeys(surface())))
