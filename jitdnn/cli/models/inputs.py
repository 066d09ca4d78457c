"""Opens a model, and makes inputs for it."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import parse_count
from jitdnn.core.data_types import is_float
from jitdnn.operators.eager import Array

if TYPE_CHECKING:
    from jitdnn.onnx import InferenceSession, NodeArg


@dataclass(frozen=True)
class Subject:
    path: Path
    session: "InferenceSession"
    feed: dict[str, Array]

    @property
    def title(self) -> str:
        inputs = (f"{name} {list(array.shape)}" for name, array in self.feed.items())
        return ", ".join([self.path.name, *inputs])


def takes_model(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the shared arguments to a command, which receives them as one `Subject`."""

    @click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
    @click.option(
        "--size",
        multiple=True,
        metavar="NAME=N,...",
        help="Symbolic sizes, such as batch=8,sequence=128. Any other is 1.",
    )
    @click.option("--shape", multiple=True, metavar="INPUT=AxB...", help="An input's whole shape.")
    @click.option(
        "--input",
        "files",
        multiple=True,
        metavar="INPUT=FILE",
        help="An input's values, from a .npy file. By default floats are random and others 1.",
    )
    @functools.wraps(command)
    def with_subject(
        model: Path, size: Sequence[str], shape: Sequence[str], files: Sequence[str], **others: Any
    ) -> Any:
        session = _opened(model)
        inputs = session.get_inputs()
        names = [each.name for each in inputs]
        symbols = [n for each in inputs for n in each.shape if isinstance(n, str)]
        listed = [pair for text in size for pair in re.findall(r"[^,].*?=[^,]*|[^,]+", text)]
        sizes = _assignments("--size", listed, parse_count, symbols)
        shapes = _assignments("--shape", shape, _shape, names)
        given = _assignments("--input", files, _loaded, names)
        generator, feed = np.random.default_rng(0), {}
        for each in inputs:
            own = shapes.get(each.name) or [sizes.get(n, _fixed(n)) for n in each.shape]
            feed[each.name] = (
                given[each.name] if each.name in given else _made(each, own, generator)
            )
        return command(Subject(model, session, feed), **others)

    return with_subject


def _opened(path: Path) -> "InferenceSession":
    try:
        from jitdnn.onnx import InferenceSession
    except ImportError as missing:
        raise BadInputError(str(missing)) from None
    return InferenceSession(path)


def _assignments(
    flag: str, texts: Sequence[str], parse: Callable[[str], Any], known: Sequence[str]
) -> Mapping[Any, Any]:
    found = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.rpartition("="))
        if not equals:
            raise BadInputError(f"{flag}: expected NAME=VALUE, got {text!r}")
        if name not in known:
            others = ", ".join(map(repr, dict.fromkeys(known))) or "none"
            raise BadInputError(f"{flag}: the model has no {name!r}; it has {others}")
        try:
            found[name] = parse(value)
        except (BadInputError, OSError, ValueError, EOFError) as failure:
            raise BadInputError(f"{flag} {text}: {failure}") from None
    return found


def _shape(text: str) -> list[int]:
    return [parse_count(size.strip()) for size in re.split("[x,]", text.lower())]


def _loaded(path: str) -> Array:
    with open(path, "rb") as file:
        return np.lib.format.read_array(file)


def _fixed(size: int | str | None) -> int:
    return size if isinstance(size, int) else 1


def _made(port: "NodeArg", shape: Sequence[int], generator: np.random.Generator) -> Array:
    """Ones suit token numbers and masks alike."""
    from jitdnn.onnx.types import named_type

    dtype = named_type(port.type)
    try:
        if is_float(dtype):
            return np.asarray(generator.standard_normal(shape, np.float32), dtype)
        return np.ones(shape, dtype)
    except (MemoryError, ValueError) as failure:
        raise BadInputError(
            f"the input {port.name!r} cannot have shape {shape}: {failure}"
        ) from None
