"""Times a model beside its peers, and checks its outputs."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import click
import numpy as np

import jitdnn
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.models import peers
from jitdnn.cli.models.inputs import Subject
from jitdnn.operators.eager import Array
from jitdnn.tuning.timing import Ratio, alternate, turn_of


class Row(NamedTuple):
    """One side at one thread count. What was not measured is None."""

    side: str
    threads: int
    seconds: float | None
    # A peer's time over jitdnn's, and how far jitdnn's outputs are from the peer's.
    ratio: float | None = None
    difference: float | None = None

    def fails(self, tolerance: float) -> bool:
        return self.difference is not None and not self.difference <= tolerance


def compare(
    subject: Subject, names: Sequence[str], threads: int, seconds: float, check: bool
) -> list[Row]:
    jitdnn.set_num_threads(threads)
    runs: dict[str, peers.Run] = {"jitdnn": partial(subject.session.run, None, subject.feed)}
    ours, differences = runs["jitdnn"](), {}
    for name in names:
        try:
            run = peers.PEERS[name](subject, threads)
            differences[name], runs[name] = difference_of(ours, run()), run
        except Exception as failure:  # Each library has exceptions of its own.
            click.echo(f"jitdnn: going on without {name}: {_one_line(failure)}", err=True)
    if check and not differences:
        try:
            differences["reference"] = difference_of(ours, peers.reference(subject, threads)())
        except Exception as failure:
            raise BadInputError(f"--check: ONNX's evaluator failed: {_one_line(failure)}") from None
    times = {}
    if seconds:
        times = dict(zip(runs, alternate([*map(turn_of, runs.values())], seconds, 7), strict=True))
    rows = []
    for side in "jitdnn", *differences:
        own = times.get(side)
        ratio = Ratio.of(own, times["jitdnn"]).median if own and side != "jitdnn" else None
        difference = differences.get(side) if check else None
        rows.append(Row(side, threads, statistics.median(own) if own else None, ratio, difference))
    return rows


def _one_line(failure: Exception) -> str:
    return " ".join(str(failure).split())[:300]


def difference_of(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """The largest of the outputs' relative errors, each by its norm."""
    errors = [0.0]
    for found, expected in zip(ours, theirs, strict=True):
        found, expected = (np.asarray(each).astype(np.float64) for each in (found, expected))
        is_finite = np.isfinite(expected)
        if found.shape != expected.shape or not np.array_equal(
            found[~is_finite], expected[~is_finite], equal_nan=True
        ):
            return math.inf
        error = np.linalg.norm(found[is_finite] - expected[is_finite])
        errors.append(float(error / (np.linalg.norm(expected[is_finite]) or 1)))
    return math.inf if any(map(math.isnan, errors)) else max(errors)
