"""The options that the commands for problems and for models have in common."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import jitdnn
from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.problems.notation import parse_count, parse_list

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


def comma_list(*flags: str, parse: Callable[[str], Any], help: str) -> Decorator:
    """An option that takes `a,b`. Given twice, it takes both lists. Without help, it is hidden."""

    def split(context: click.Context, parameter: click.Parameter, lists: tuple[str, ...]) -> Any:
        with blaming(flags[0]):
            return parse_list(",".join(lists), parse) if lists else ()

    return click.option(
        *flags, multiple=True, callback=split, metavar="LIST", help=help, hidden=not help
    )


def _thread_count(text: str) -> int:
    if (count := parse_count(text)) == 0:
        raise BadInputError("got 0, expected 1 or more")
    return count


takes_threads = comma_list("--threads", parse=_thread_count, help="Thread counts.")


def _silence_verbose(context: click.Context, parameter: click.Parameter, as_json: bool) -> bool:
    if as_json:
        jitdnn.set_verbose(0)  # Its lines would go into the same stream.
    return as_json


takes_json = click.option(
    "--json", "as_json", is_flag=True, callback=_silence_verbose, help="Print JSON, not tables."
)


def _finite(context: click.Context, parameter: click.Parameter, seconds: float) -> float:
    if not math.isfinite(seconds):
        raise BadInputError(f"--time: expected a number of seconds, got {seconds}")
    return seconds


def takes_time(default: float, subject: str) -> Decorator:
    return click.option(
        "--time",
        "seconds",
        type=click.FloatRange(min=0),
        default=default,
        callback=_finite,
        metavar="SECONDS",
        help=f"Time to spend measuring {subject}; 0 measures nothing.  [default: {default:g}]",
    )


takes_plot = click.option(
    "--plot",
    "plot_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also draw the results in a .png, .svg or .pdf file.",
)


def takes_output(command: Command) -> Command:
    named = click.option("--name", help="The C function's name.  [default: that of the file]")
    return click.option(
        "--output",
        "-o",
        required=True,
        type=click.Path(path_type=Path),
        help="The object file, such as layer.o. The other files go beside it.",
    )(named(command))
