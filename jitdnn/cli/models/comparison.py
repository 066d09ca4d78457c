"""Times a model beside its peers, checks its outputs, and reports both."""

import importlib
import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import jitdnn
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.measure import tables
from jitdnn.cli.models import peers
from jitdnn.cli.models.inputs import Subject
from jitdnn.graph.profile import Profile
from jitdnn.operators.eager import Array
from jitdnn.tuning.timing import Ratio, alternate, turn_of

FORMAT_VERSION = 1
_PLOTTED_KERNELS = 15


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


def show(subject: Subject, rows: Sequence[Row], tolerance: float) -> None:
    cells = []
    for row in rows:
        own = {"side": row.side, "threads": str(row.threads)}
        if any(each.seconds for each in rows):
            own["ms"] = f"{1e3 * row.seconds:.4g}" if row.seconds else ""
        if any(each.ratio for each in rows):
            own["ratio"] = f"{row.ratio:.2f}" if row.ratio else ""
        if any(each.difference is not None for each in rows):
            verdict = "FAILED" if row.fails(tolerance) else "ok"
            own["check"] = "" if row.difference is None else f"{verdict} {row.difference:.0e}"
        cells.append(own)
    out = tables.console()
    out.print(subject.title)
    out.print(tables.table_of(cells))


def as_json(
    subject: Subject, rows: Sequence[Row], tolerance: float, profile: Profile | None
) -> Mapping[str, Any]:
    results = []
    for row in rows:
        # JSON has no infinity.
        finite = row._replace(difference=None) if row.difference == math.inf else row
        results.append({**finite._asdict(), "failed": row.fails(tolerance)})
    kernels = [
        {"equation": each.equation, "seconds": each.seconds, "of_peak": each.of_peak}
        for each in (profile.kernels if profile else ())
    ]
    return {
        "format": "jitdnn model benchmark",
        "format_version": FORMAT_VERSION,
        "jitdnn": jitdnn.__version__,
        "model": str(subject.path),
        "inputs": {name: list(array.shape) for name, array in subject.feed.items()},
        "results": results,
        "kernels": kernels,
    }


def draw(subject: Subject, rows: Sequence[Row], profile: Profile, path: Path) -> None:
    """Each side's time, and below that jitdnn's slowest kernels."""
    slowest = sorted(profile.kernels, key=lambda each: -each.seconds)[:_PLOTTED_KERNELS]
    panels = {
        "A run": [(f"{r.side}, threads: {r.threads}", r.seconds) for r in rows if r.seconds],
        "The slowest kernels": [(each.equation[:70], each.seconds) for each in slowest],
    }
    heights = [1 + 0.25 * len(bars) for bars in panels.values()]
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(10, 0.5 + sum(heights)), layout="constrained"
    )
    figure.suptitle(subject.title, fontsize="medium", parse_math=False)
    for axes, (title, bars) in zip(
        figure.subplots(2, height_ratios=heights), panels.items(), strict=True
    ):
        places = range(len(bars))
        drawn = axes.barh(places, [1e3 * seconds for _, seconds in bars])
        axes.bar_label(drawn, fmt="%.3g", padding=2, fontsize="x-small")
        axes.set_yticks(places, [label for label, _ in bars], parse_math=False, fontsize="small")
        axes.set(title=title, xlabel="ms", ylim=(len(bars), -1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
