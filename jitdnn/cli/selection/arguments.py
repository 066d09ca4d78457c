"""The arguments with which commands select problems."""

import functools
from dataclasses import dataclass
from typing import Any

import click

import jitdnn
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.flags import Command, comma_list, takes_threads
from jitdnn.cli.problems.options import IGNORED, OPTIONS, SPELLINGS
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.selection.batch import Reader


@dataclass(frozen=True)
class Selection:
    driver: type[Problem] | None
    tokens: tuple[str, ...]
    files: tuple[str, ...]
    match: str
    threads: tuple[int, ...]
    options: dict[str, tuple[Any, ...]]

    def read(self) -> list[Problem]:
        reader = Reader(self.driver, self.options, self.match)
        for token in self.tokens:
            reader.add_problem(token)
        for file in self.files:
            reader.add_file(file)
        if reader.problems:
            return reader.problems
        if self.match:
            raise BadInputError(f"no problem matches {self.match!r}")
        if self.files:
            kind = f" for {self.driver.driver}" if self.driver else ""
            raise BadInputError(f"no problems{kind} in {', '.join(self.files)}")
        raise BadInputError("no problems: write one, or name a file of them with --batch")


def _flags_of(name: str) -> list[str]:
    return [f"--{spelling}" for spelling, field in SPELLINGS.items() if field == name]


def selects_problems(command: Command) -> Command:
    """Add the shared arguments to a command, which receives them as one `Selection`."""

    @functools.wraps(command)
    def with_selection(
        problems: tuple[str, ...],
        batch: tuple[str, ...],
        match: str,
        threads: tuple[int, ...],
        **others: Any,
    ) -> Any:
        options = {name: values for name in OPTIONS if (values := others.pop(name))}
        threads = threads or (jitdnn.get_num_threads(),)
        driver = DRIVERS.get(problems[0]) if problems else None
        tokens = problems[1:] if driver else problems
        return command(Selection(driver, tokens, batch, match, threads, options), **others)

    parameters = [
        click.argument("problems", nargs=-1, metavar=f"[{'|'.join(DRIVERS)}] [PROBLEMS]..."),
        click.option(
            "--batch",
            multiple=True,
            metavar="FILE",
            help="Read a file of problems, or a ONEDNN_VERBOSE log.",
        ),
        click.option("--match", default="", metavar="REGEX", help="Keep only matching problems."),
        *(
            comma_list(*_flags_of(name), name, parse=each.parse_value, help=each.help)
            for name, each in OPTIONS.items()
        ),
        *(click.option(f"--{name}", hidden=True, expose_value=False) for name in IGNORED),
        takes_threads,
    ]
    decorated: Command = with_selection
    for parameter in reversed(parameters):
        decorated = parameter(decorated)
    return decorated
