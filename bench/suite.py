"""The layers on which the planners are judged, as problems in every direction."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from held_back import sample

from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.selection.batch import Reader

HELD_BACK, SEED = "held_back", 1
# The files of shapes/ in each part of the suite.
PARTS = {
    "core": ("ip", "conv", "deconv", "rnn"),
    "kinds": ("conv_kinds", "deconv_kinds", "rnn_kinds"),
    "networks": ("ip_networks", "conv_networks"),
    "large_batches": ("conv_large_batches",),
    HELD_BACK: (),
}


def selected(
    parts: Sequence[str], match: str, seed: int = SEED, **options: Sequence[str]
) -> list[tuple[str, Problem]]:
    """What a command's arguments pick, each with its part. With no parts, it picks from all."""
    try:
        found = [
            (part, problem)
            for part in dict.fromkeys(parts or PARTS)
            for problem in problems(part, match, seed, **options)
        ]
    except BadInputError as error:
        raise click.UsageError(str(error)) from None
    if not found:
        raise click.UsageError(f"--match: {match!r} picks no problem")
    return found


def problems(
    part: str, match: str = "", seed: int = SEED, **options: Sequence[str]
) -> Iterator[Problem]:
    """`options` are those of `jitdnn bench`. Each applies to the drivers that have it."""
    for name in PARTS[part]:
        reader = _reader(name.partition("_")[0], match, options)
        reader.add_file(str(Path(__file__).with_name("shapes") / f"{name}.txt"))
        yield from reader.problems
    if part == HELD_BACK:
        for driver, text in sample(seed):
            reader = _reader(driver, match, options)
            reader.add_problem(text)
            yield from reader.problems


def _reader(driver: str, match: str, options: dict[str, Sequence[str]]) -> Reader:
    own = {"dir": ("fwd", "bwd_d", "bwd_w"), **options}
    if driver == "rnn":
        own |= {"dir": ("fwd", "bwd"), "alg": ("vanilla_lstm",)}
    known = DRIVERS[driver].options
    return Reader(DRIVERS[driver], {k: tuple(v) for k, v in own.items() if k in known}, match)


def label(problem: Problem) -> str:
    return f"{problem.driver} {problem.name or problem.text} {problem.settings.dir}"
