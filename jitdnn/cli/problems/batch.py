"""benchdnn's batch files: problems among options that hold until they are changed."""

import codecs
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.problems.notation import parse_list
from jitdnn.cli.problems.options import OPTIONS, SPELLINGS, Settings
from jitdnn.cli.problems.problem import Problem

MAX_NESTING = 32


class Reader:
    """Collects problems, each with every combination of the option values then in force."""

    def __init__(self, driver: type[Problem], options: dict[str, tuple[Any, ...]]) -> None:
        self.problems: list[Problem] = []
        self._driver = driver
        self._initial_options = options
        self._options = dict(options)
        self._pattern = re.compile("")
        self._open_files: list[Path] = []

    def match(self, pattern: str) -> None:
        """From now on, keep only the problems in which `pattern` is found."""
        try:
            self._pattern = re.compile(pattern)
        except re.error as error:
            raise BadInputError(f"--match: {pattern!r} is no regular expression: {error}") from None

    def add_problem(self, token: str) -> None:
        for values in itertools.product(*self._options.values()):
            with blaming(f"problem {token!r}"):
                settings = Settings(**dict(zip(self._options, values, strict=True)))
                problem = self._driver(token, settings)
            if self._pattern.search(token):
                self.problems.append(problem)

    def add_file(self, name: str) -> None:
        path = self._find(name)
        if any(map(path.samefile, self._open_files)):
            raise BadInputError(f"{name} includes itself")
        if len(self._open_files) == MAX_NESTING:
            raise BadInputError(f"batch files nest more than {MAX_NESTING} deep")
        self._open_files.append(path)
        tokens = _tokens(_read_text(path))
        for line, token in tokens:
            with blaming(f"{path}:{line}"):
                if token == "--reset":
                    self._options = dict(self._initial_options)
                elif not token.startswith("-"):
                    self.add_problem(token)
                elif token != f"--{self._driver.driver}":
                    self._set_option(token, tokens)
        self._open_files.pop()

    def _set_option(self, token: str, following: Iterator[tuple[int, str]]) -> None:
        flag, equals, value = token.partition("=")
        name = flag.removeprefix("--")
        if name not in (*SPELLINGS, "batch", "match"):
            raise BadInputError(f"{flag!r} is not an option of batch files")
        if not equals:
            _, value = next(following, (0, ""))
        if name == "match":
            self.match(value)
        elif not value:
            raise BadInputError(f"{flag} needs a value")
        elif name == "batch":
            self.add_file(value)
        else:
            with blaming(flag):
                self._options[SPELLINGS[name]] = parse_list(value, OPTIONS[SPELLINGS[name]].parse)

    def _find(self, name: str) -> Path:
        for folder in [Path(), *(file.parent for file in reversed(self._open_files))]:
            if (folder / name).exists():
                return folder / name
        raise BadInputError(f"there is no batch file {name!r}")


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    # A stray byte is harmless in a comment, and unprintable, so refused, in a problem.
    return data.decode(encoding, "surrogateescape" if encoding == "utf-8-sig" else "replace")


def _tokens(text: str) -> Iterator[tuple[int, str]]:
    """Each word with its line. `#` starts a comment, and a final `\\` joins the next word on."""
    joined, first_line = "", 0
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        for word in itertools.takewhile(lambda word: not word.startswith("#"), line.split()):
            first_line = first_line if joined else number
            joined += word.removesuffix("\\")
            if not word.endswith("\\"):
                yield first_line, joined
                joined = ""
    if joined:
        yield first_line, joined
