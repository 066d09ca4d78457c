"""A report as a bar chart."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from jitdnn.cli.errors import BadInputError
from jitdnn.cli.measure.interference import BUSY_NOTE
from jitdnn.cli.measure.results import Report, Result, Suite

FORMATS = (".png", ".svg", ".pdf")


def check_possible(path: Path) -> None:
    """Complain now, rather than after a long run."""
    if path.suffix.lower() not in FORMATS:
        raise BadInputError(f"--plot: {path} must end in one of {', '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise BadInputError(f"--plot: there is no folder {path.parent}")
    if not importlib.util.find_spec("matplotlib"):
        raise BadInputError("--plot needs matplotlib; install it with `pip install matplotlib`")


def draw(report: Report, path: Path) -> None:
    suites, libraries = report.suites(), list(report.versions)
    inches = [1 + len(suite.results) * (0.1 + 0.13 * len(libraries)) for suite in suites]
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(9, 0.8 + sum(inches)), layout="constrained"
    )
    title = report.title
    if any(result.disturbed for result in report.results):
        title += f"\n{BUSY_NOTE}"
    figure.suptitle(title, fontsize="medium", parse_math=False)
    panels = figure.subplots(len(suites), squeeze=False, height_ratios=inches)[:, 0]
    for axes, suite in zip(panels, suites, strict=True):
        _draw_suite(axes, suite, libraries)
    figure.legend(panels[0].containers, libraries, loc="outside lower center", ncols=len(libraries))
    figure.savefig(path, dpi=120)


def _bar_label(result: Result, library: str) -> str:
    if library in result.failures:
        return "FAILED"
    speed = result.speed(library)
    return f"{speed:.1f}" if speed else ""


def _draw_suite(axes: Any, suite: Suite, libraries: list[str]) -> None:
    rows = range(len(suite.results))
    height = 0.8 / len(libraries)
    for index, library in enumerate(libraries):
        speeds = [result.speed(library) for result in suite.results]
        places = [row - 0.4 + (index + 0.5) * height for row in rows]
        bars = axes.barh(places, [speed or 0 for speed in speeds], height)
        labels = [_bar_label(result, library) for result in suite.results]
        axes.bar_label(bars, labels, padding=2, fontsize="x-small")
    axes.set_yticks(rows, [suite.label(result) for result in suite.results], parse_math=False)
    axes.set(title=suite.title, xlabel=suite.unit, ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
