"""benchdnn's batch files: problems among options that hold until they are changed."""

import codecs
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.problems.options import IGNORED, OPTIONS, SPELLINGS, Settings
from jitdnn.cli.problems.problem import Problem

MAX_NESTING = 32
MAX_WORD = 65_536
# These are totals, in which a file counts each time that it is included.
MAX_BYTES = 4 << 20
MAX_FILES = 10_000
MAX_PROBLEMS = 250_000
MAX_MATCHED = 4 * MAX_PROBLEMS
"""How many problems `--match` may choose from."""


class _Request(NamedTuple):
    """A problem as it was written, and the options then in force."""

    place: str
    token: str
    options: dict[str, tuple[Any, ...]]
    pattern: re.Pattern[str]


class Reader:
    """Collects problems, each with every combination of the option values then in force."""

    def __init__(
        self, driver: type[Problem], options: dict[str, tuple[Any, ...]], match: str = ""
    ) -> None:
        self._driver = driver
        self._initial_options = options
        self._options = options  # Requests share it, so it is replaced and never changed.
        self._pattern = self._initial_pattern = _compiled(match)
        self._open_files: list[Path] = []
        self._places: list[str] = []
        self._requests: list[_Request] = []
        self._problems: list[Problem] = []
        self._bytes = self._files = self._wanted = self._matched = 0

    @property
    def problems(self) -> list[Problem]:
        """Made only now, so that too many are refused before any time goes into them."""
        requests, self._requests = self._requests, []
        for place, token, options, pattern in requests:
            with blaming(place):
                for values in itertools.product(*options.values()):
                    settings = Settings(**dict(zip(options, values, strict=True)))
                    problem = self._driver(token, settings)
                    if not pattern.pattern or any(map(pattern.search, problem.spellings(token))):
                        self._problems.append(problem)
                        _refuse_over(MAX_PROBLEMS, len(self._problems))
        return self._problems

    def add_problem(self, token: str) -> None:
        count = math.prod(map(len, self._options.values()))
        if self._pattern.pattern:
            self._matched += count
        else:
            self._wanted += count
        _refuse_over(MAX_PROBLEMS, self._wanted)
        _refuse_over(MAX_MATCHED, self._matched)
        place = ": ".join([*self._places, f"problem {token!r}"])
        self._requests.append(_Request(place, token, self._options, self._pattern))

    def add_file(self, name: str) -> None:
        path = self._find(name)
        if any(map(path.samefile, self._open_files)):
            raise BadInputError(f"{name} includes itself")
        if len(self._open_files) == MAX_NESTING:
            raise BadInputError(f"batch files nest more than {MAX_NESTING} deep")
        tokens = _tokens(_decoded(self._read(path)), path)
        self._open_files.append(path)
        for line, token in tokens:
            self._places.append(f"{path}:{line}")
            with blaming(self._places[-1]):
                if token == "--reset":
                    self._options, self._pattern = self._initial_options, self._initial_pattern
                elif not token.startswith("-"):
                    self.add_problem(token)
                elif token != f"--{self._driver.driver}" and not re.fullmatch("-v[0-9]+", token):
                    self._set_option(token, tokens)
            self._places.pop()
        self._open_files.pop()

    def _read(self, path: Path) -> bytes:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES - self._bytes + 1)
        except OSError as error:
            raise BadInputError(f"cannot read {path}: {error.strerror}") from None
        self._bytes += len(data)
        self._files += 1
        if self._bytes > MAX_BYTES:
            raise BadInputError(f"{path} takes the batch files past {MAX_BYTES >> 20} MB in all")
        if self._files > MAX_FILES:
            raise BadInputError(f"batch files are included more than {MAX_FILES:,} times")
        return data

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
            self._pattern = _compiled(value)
        elif name == "batch":
            self.add_file(value)
        elif name in SPELLINGS:
            with blaming(flag):
                values = OPTIONS[SPELLINGS[name]].parse_list(value)
            self._options = self._options | {SPELLINGS[name]: values}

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
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    # A stray byte is harmless in a comment, and unprintable, so refused, in a problem.
    return data.decode(encoding, "surrogateescape" if encoding == "utf-8-sig" else "replace")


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
