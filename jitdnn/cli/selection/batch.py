"""benchdnn's batch files: problems among options that hold until they are changed."""

import codecs
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.problems.options import IGNORED, OPTIONS, SPELLINGS, Settings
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


class _Request(NamedTuple):
    """A problem as it was written, and the options then in force."""

    place: str
    token: str | verbose.Layer
    options: dict[str, tuple[Any, ...]]
    pattern: re.Pattern[str]


class Reader:
    """Collects problems, each with every combination of the option values then in force.

    A driver keeps only its own lines of a log. Without one, only such lines can be read.
    """

    def __init__(
        self, driver: type[Problem] | None, options: dict[str, tuple[Any, ...]], match: str = ""
    ) -> None:
        self._driver = driver
        self._initial_options = options
        self._options = options  # Requests share it, so it is replaced and never changed.
        self._pattern = self._initial_pattern = _compiled(match)
        self._open_files: list[Path] = []
        self._places: list[str] = []
        self._requests: list[_Request] = []
        self._problems: list[Problem] = []
        self._layers: set[tuple[str, str, Settings]] = set()
        self._bytes = self._files = self._wanted = self._matched = 0

    @property
    def problems(self) -> list[Problem]:
        """Made only now, so that too many are refused before any time goes into them."""
        requests, self._requests = self._requests, []
        for place, token, options, pattern in requests:
            with blaming(place):
                for values in itertools.product(*options.values()):
                    problem = self._made(token, dict(zip(options, values, strict=True)))
                    spellings = problem.spellings(str(token))
                    is_wanted = not pattern.pattern or any(map(pattern.search, spellings))
                    if is_wanted and (isinstance(token, str) or self._is_new_layer(problem)):
                        self._problems.append(problem)
                        _refuse_over(MAX_PROBLEMS, len(self._problems))
        return self._problems

    def _made(self, token: str | verbose.Layer, given: dict[str, Any]) -> Problem:
        if isinstance(token, str):
            assert self._driver
            return self._driver(token, Settings(**given))
        problem = token.problem(given)
        problem.names_driver = not self._driver
        return problem

    def _is_new_layer(self, problem: Problem) -> bool:
        """Lines may differ in nothing that a problem keeps, such as oneDNN's choice of layout."""
        layer = problem.driver, problem.text, problem.settings
        is_new = layer not in self._layers
        self._layers.add(layer)
        return is_new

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
        count = math.prod(map(len, self._options.values()))
        if self._pattern.pattern:
            self._matched += count
        else:
            self._wanted += count
        _refuse_over(MAX_PROBLEMS, self._wanted)
        _refuse_over(MAX_MATCHED, self._matched)
        place = ": ".join([*self._places, f"problem {str(token)!r}"])
        self._requests.append(_Request(place, token, self._options, self._pattern))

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
                    self._options, self._pattern = self._initial_options, self._initial_pattern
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
