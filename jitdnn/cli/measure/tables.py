"""What a benchmark found, as tables."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from jitdnn.cli.measure.interference import BUSY_NOTE
from jitdnn.cli.measure.results import FASTEST, Outcome, Report, Result, Suite, is_rival
from jitdnn.cli.terminal import UNLIMITED_WIDTH, console, duration, table_of
from jitdnn.core.choices import spelled

CREATIONS = {"compiled": "jit", "disk": "disk", "memory": "mem"}


def show(report: Report) -> None:
    out = console()
    out.print(report.title)
    for suite in report.suites():
        out.print(f"\n{suite.title}", style="bold")
        rows = [_row(result, suite, list(report.peers)) for result in suite.results]
        unlimited = out.options.update_width(UNLIMITED_WIDTH)
        is_too_wide = out.measure(table_of(rows), options=unlimited).maximum > out.width
        plans = []
        if is_too_wide and "plan" in rows[0]:  # Then the plans follow the table.
            plans = [(row["problem"], row.pop("plan")) for row in rows]
        out.print(table_of(rows))
        for label, plan in plans:
            out.print(f"plan of {label}:", plan, soft_wrap=True)
        for line in _figures(suite, sum(map(is_rival, report.peers))):
            out.print(line)
    out.print()
    for line in dict.fromkeys(_notes(report)):
        out.print(line)
    if report.skipped:
        ran = len({id(result.problem) for result in report.results})
        out.print(f"Skipped {len(report.skipped):,} of {ran + len(report.skipped):,} problems:")
    for reason, problems in report.skipped_by_reason().items():
        out.print(f"{len(problems):7,}  {reason}", soft_wrap=True)


def _row(result: Result, suite: Suite, peers: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"problem": suite.label(result)}
    is_timed = any(each.speed("jitdnn") is not None for each in suite.results)
    if is_timed:
        headers = "time", suite.unit, "copy" if suite.unit == "GB/s" else "peak"
        row.update(zip(headers, _speeds(result, suite), strict=True))
    if any(each.fusion for each in suite.results):
        row["fusion"] = f"{result.fusion.median - 1:+.1%}" if result.fusion else "-"
    row["create"] = f"{duration(result.creation.seconds)} {CREATIONS[result.creation.source]:4}"
    if is_timed:
        row |= {name: _ratio(result.outcomes.get(name)) for name in peers}
    else:
        row |= {f"{name} error": _error(result.outcomes.get(name)) for name in ("jitdnn", *peers)}
    if any(each.outcomes["jitdnn"].plan for each in suite.results):
        own = result.outcomes["jitdnn"]
        origin = "" if own.plan_origin == "default" else f"{own.plan_origin}: "
        row["plan"] = Text.assemble((origin, "bold"), (spelled(own.plan or {}), "dim"))
    return row


def _speeds(result: Result, suite: Suite) -> list[str | Text]:
    seconds = result.outcomes["jitdnn"].seconds
    if seconds is None:
        return [Text("FAILED", "red"), "-", "-"]
    limit = "-" if result.peak_share is None else f"{result.peak_share:.0%}"
    if result.copy_seconds and suite.unit == "GB/s":
        limit = f"{result.problem.nbytes / result.copy_seconds / 1e9:.1f}"
    return [duration(seconds), f"{result.speed('jitdnn'):.1f}", limit]


def _ratio(outcome: Outcome | None) -> Text:
    if not outcome or not (ratio := outcome.ratio):
        return Text("-")
    colour = ""
    if ratio.low > 1 or ratio.high < 1:
        colour = "green" if ratio.median > 1 else "red"
    return Text.assemble((f"{ratio.median:.2f}", colour), (f"±{ratio.spread:.0%}".ljust(4), "dim"))


def _error(outcome: Outcome | None) -> Text:
    if not outcome or outcome.error is None:
        return Text("-")
    return Text(f"{outcome.error:.1e}") if outcome.passed else Text("FAILED", "red")


def _figures(suite: Suite, peer_count: int) -> Iterator[str]:
    for name, figure in suite.figures().items():
        if name != FASTEST or peer_count > 1:
            yield (
                f"vs {name + ':':8} {figure.geometric_mean:.2f} (geometric mean of {figure.count}),"
                f" worst {figure.worst.ratios[name]:.2f} on {suite.label(figure.worst)}"
            )


def _notes(report: Report) -> Iterator[str]:
    results = report.results
    for name in report.versions:
        used = {r.outcomes[name].implementation for r in results if name in r.outcomes}
        if used:
            yield f"{name} ran {'; '.join(sorted(used))}"
    for result in results:
        for name, reason in result.skipped.items():
            yield f"{name} left out some problems: {reason}"
    if any(result.ratios for result in results):
        yield "A ratio is the peer's time over jitdnn's: above 1, jitdnn is faster."
    if any(result.disturbed for result in results):
        yield BUSY_NOTE
    errors = [e for result in results if (e := result.outcomes["jitdnn"].error) is not None]
    if errors and not any(result.failures for result in results):
        yield f"Every check passed. jitdnn's largest error was {max(errors):.1e}."
    for result in results:
        for name, outcome in result.failures.items():
            yield (
                f"FAILED: {name} is off by {outcome.error:.1e} (limit {outcome.tolerance:g})"
                f" on --threads={result.threads} {result.problem}"
            )
