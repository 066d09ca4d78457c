"""A model's comparison as a table, as JSON and as a chart."""

import importlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jitdnn
from jitdnn.cli.models.comparison import Row
from jitdnn.cli.models.inputs import Subject
from jitdnn.cli.terminal import console, table_of
from jitdnn.core.system import cpu_model
from jitdnn.graph.profile import Profile
from jitdnn.runtime.host import host_target

# Fields may be added under one version, but never removed or changed.
FORMAT_VERSION = 1
_PLOTTED_KERNELS = 15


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
    out = console()
    out.print(subject.title)
    out.print(table_of(cells))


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
        "cpu": cpu_model(),
        "isa": host_target().isa,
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
