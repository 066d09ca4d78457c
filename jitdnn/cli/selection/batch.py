"""benchdnn's batch files: problems among options that hold until they are changed."""

import codecs
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.problems.options import IGNORED, SPELLINGS, Settings, parse_option
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.selection import verbose

MAX_NESTING = 32
MAX_WORD = 65_536
# These are totals, in which a file counts each time that it is included.
MAX_BYTES = 4 << 20
MAX_FILES = 10_000
MAX_PROBLEMS = 250_000
MAX_MATCHED = 4 * MAX_PROBLEMS
"""How many problems `--match` may choose from."""


class _State(NamedTuple):
    """What is in force at one point of a file."""

    options: dict[str, tuple[Any, ...]]
    pattern: re.Pattern[str]


class Reader:
    """Collects problems, each with every combination of the option values then in force.

    With a driver, it keeps only that driver's lines of a log. Without one, it reads only logs.
    """

    def __init__(
        self, driver: type[Problem] | None, options: dict[str, tuple[Any, ...]], match: str = ""
    ) -> None:
        self._driver = driver
        self._state = self._initial_state = _State(options, _compiled(match))
        self._open_files: list[Path] = []
        self._places: list[str] = []
        self._requests: list[tuple[str, str | verbose.Layer, _State]] = []
        self._bytes = self._files = self._wanted = self._matched = 0

    @functools.cached_property
    def problems(self) -> list[Problem]:
        """Made only now, so that too many are refused before any time goes into them."""
        problems: dict[object, Problem] = {}
        for place, token, (options, pattern) in self._requests:
            with blaming(place):
                for values in itertools.product(*options.values()):
                    key, problem = self._make(token, dict(zip(options, values, strict=True)))
                    if any(map(pattern.search, problem.spellings(str(token)))):
                        problems.setdefault(key, problem)
                        _refuse_over(MAX_PROBLEMS, len(problems))
        return list(problems.values())

    def _make(self, token: str | verbose.Layer, given: dict[str, Any]) -> tuple[object, Problem]:
        """The problem, and a key that only repeated layers of a log share."""
        if isinstance(token, str):
            assert self._driver
            return object(), self._driver(token, Settings(**given))
        problem = token.problem(given)
        problem.names_driver = not self._driver
        return (problem.driver, problem.text, problem.settings), problem

    def add_problem(self, token: str) -> None:
        if verbose.is_log(token):
            if not any(layer.kind for layer in self._add_log(token)):
                kind = f" for {self._driver.driver}" if self._driver else ""
                raise BadInputError(f"expected a whole exec or create line{kind}, in quotes")
        elif self._driver:
            self._request(token)
        else:
            raise BadInputError(
                f"{token!r} is not one of {', '.join(DRIVERS)}, nor a line of ONEDNN_VERBOSE. "
                "Any other problem needs one of those drivers first, and a file needs --batch"
            )

    def _add_log(self, text: str) -> list[verbose.Layer]:
        layers = verbose.layers(text)
        if self._driver:
            layers = [layer for layer in layers if layer.driver in ("", self._driver.driver)]
        for layer in layers:
            self._request(layer)
        return layers

    def _request(self, token: str | verbose.Layer) -> None:
        count = math.prod(map(len, self._state.options.values()))
        if self._state.pattern.pattern:
            self._matched += count
        else:
            self._wanted += count
        _refuse_over(MAX_PROBLEMS, self._wanted)
        _refuse_over(MAX_MATCHED, self._matched)
        place = ": ".join([*self._places, f"problem {str(token)!r}"])
        self._requests.append((place, token, self._state))

    def add_file(self, name: str) -> None:
        path = self._find(name)
        if any(map(path.samefile, self._open_files)):
            raise BadInputError(f"{name} includes itself")
        if len(self._open_files) == MAX_NESTING:
            raise BadInputError(f"batch files nest more than {MAX_NESTING} deep")
        text = self._read(path)
        if verbose.is_log(text):
            self._add_log(text)
            return
        tokens = _tokens(text, path)
        own_flag = self._driver and f"--{self._driver.driver}"
        self._open_files.append(path)
        for line, token in tokens:
            self._places.append(f"{path}:{line}")
            with blaming(self._places[-1]):
                if token == "--reset":
                    self._state = self._initial_state
                elif not token.startswith("-"):
                    self.add_problem(token)
                elif token != own_flag and not re.fullmatch("-v[0-9]+", token):
                    self._set_option(token, tokens)
            self._places.pop()
        self._open_files.pop()

    def _read(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES - self._bytes + 1)
                if verbose.is_log(text := _decoded(data)):  # A log may be of any length.
                    return _decoded(data + file.read())
        except OSError as error:
            raise BadInputError(f"cannot read {path}: {error.strerror}") from None
        self._bytes += len(data)
        self._files += 1
        if self._bytes > MAX_BYTES:
            raise BadInputError(f"{path} takes the batch files past {MAX_BYTES >> 20} MB in all")
        if self._files > MAX_FILES:
            raise BadInputError(f"batch files are included more than {MAX_FILES:,} times")
        return text

    def _set_option(self, token: str, following: Iterator[tuple[int, str]]) -> None:
        flag, equals, value = token.partition("=")
        name = flag.removeprefix("--")
        if name not in (*SPELLINGS, *IGNORED, "batch", "match"):
            raise BadInputError(f"{flag!r} is not an option of batch files")
        if not equals:
            _, value = next(following, (0, ""))
        if not value and (name == "batch" or not equals):
            raise BadInputError(f"{flag} needs a value")
        if name == "match":
            self._state = self._state._replace(pattern=_compiled(value))
        elif name == "batch":
            self.add_file(value)
        else:
            with blaming(flag):
                options = self._state.options | parse_option(name, value)
            self._state = self._state._replace(options=options)

    def _find(self, name: str) -> Path:
        for folder in [Path(), *(file.parent for file in reversed(self._open_files))]:
            if os.path.exists(folder / name):  # Path.exists raises for too long a name.
                return folder / name
        raise BadInputError(f"there is no batch file {name!r}")


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInputError(f"--match: {pattern!r} is no regular expression: {error}") from None


def _refuse_over(limit: int, count: int) -> None:
    if count > limit:
        raise BadInputError(
            f"the options' combinations make more than {limit:,} problems; "
            "list fewer values, or select with --match"
        )


def _decoded(data: bytes) -> str:
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return data.decode("utf-16", "replace")
    # A stray byte becomes an unprintable character, which a comment allows and a problem does not.
    return data.decode("utf-8-sig", "surrogateescape")


def _tokens(text: str, path: Path) -> Iterator[tuple[int, str]]:
    """Each word with its line. `#` starts a comment, and a final `\\` joins the next word on.

    A `\\` that stands alone joins its neighbours if it breaks a list, and otherwise does nothing.
    """
    joined, first_line, previous = "", 0, ""
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        for word in itertools.takewhile(lambda word: not word.startswith("#"), line.split()):
            if word == "\\":
                goes_on = True
            elif previous == "\\":
                goes_on = joined.endswith((",", "+", ":", "=")) or word.startswith((",", "+", ":"))
            else:
                goes_on = previous.endswith("\\")
            if joined and not goes_on:
                yield first_line, joined
                joined = ""
            first_line = first_line if joined else number
            joined, previous = joined + word.removesuffix("\\"), word
            if len(joined) > MAX_WORD:
                raise BadInputError(f"{path}:{first_line}: a word has over {MAX_WORD:,} characters")
    if joined:
        yield first_line, joined
