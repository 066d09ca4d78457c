"""What a benchmark found."""

import re
import statistics
from dataclasses import dataclass, field

import jitdnn
from jitdnn.cli.measure.interference import MOST_INTERFERENCE
from jitdnn.cli.problems.problem import Problem
from jitdnn.core.choices import Fields
from jitdnn.core.system import cpu_model
from jitdnn.runtime.host import host_target
from jitdnn.tuning.timing import Ratio

FASTEST = "fastest"
"""Stands for whichever peer is the fastest on each problem."""


def is_rival(name: str) -> bool:
    """False for jitdnn under another plan, in f32 or from another checkout."""
    return name != "f32" and not name.startswith("jitdnn")


@dataclass(frozen=True)
class Creation:
    seconds: float
    source: str
    """`compiled`, `disk` or `memory`."""


@dataclass
class Outcome:
    """How one library did. What was not checked or not timed is None."""

    implementation: str
    error: float | None = None
    passed: bool | None = None
    seconds: float | None = None
    ratio: Ratio | None = None
    tolerance: float | None = None
    plan: Fields | None = None
    plan_origin: str | None = None
    """`default`, `tuned` or `forced`. Only jitdnn has plans."""


@dataclass
class Result:
    problem: Problem
    threads: int
    creation: Creation
    peak_share: float | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why a peer could not run the problem."""
    interference: float | None = None
    """The share of the machine that others took during the timing."""
    copy_seconds: float | None = None
    """The time of a copy that moves as many bytes as a problem without flops."""
    fusion: Ratio | None = None
    """jitdnn's time with the post-ops over its time without them."""

    @property
    def disturbed(self) -> bool:
        return (self.interference or 0) > MOST_INTERFERENCE

    @property
    def failures(self) -> dict[str, Outcome]:
        return {name: each for name, each in self.outcomes.items() if each.passed is False}

    @property
    def ratios(self) -> dict[str, float]:
        ratios = {name: each.ratio.median for name, each in self.outcomes.items() if each.ratio}
        rivals = [ratio for name, ratio in ratios.items() if is_rival(name)]
        return ratios | {FASTEST: min(rivals)} if rivals else ratios

    def speed(self, library: str) -> float | None:
        """In the unit of the result's suite."""
        outcome = self.outcomes.get(library)
        if not outcome or not outcome.seconds:
            return None
        return (self.problem.flops or self.problem.nbytes) / outcome.seconds / 1e9


@dataclass(frozen=True)
class Figure:
    """A suite's ratio to one peer."""

    geometric_mean: float
    count: int
    worst: Result


@dataclass
class Suite:
    """The results that may be averaged together."""

    threads: int
    layout: str
    dtype: str
    results: list[Result]

    @property
    def title(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.results[0].problem.driver}, {self.dtype}, layout {self.layout}, {threads}"

    @property
    def unit(self) -> str:
        return "GFLOP/s" if any(result.problem.flops for result in self.results) else "GB/s"

    def label(self, result: Result) -> str:
        """A short name that tells the result from the others in the suite, and marks a busy run."""
        problem = result.problem
        words = [problem.name or problem.text]
        for name, value in problem.settings.with_values().items():
            varies = any(getattr(each.problem.settings, name) != value for each in self.results)
            if name == "dir" and name in problem.options:
                words.append(value)
            elif name == "mb" and problem.name:
                words.append(f"mb{value}")
            elif name != "mb" and varies:
                words.append(f"{name}={value}")
        return " ".join(words) + ("*" if result.disturbed else "")

    def figures(self) -> dict[str, Figure]:
        figures = {}
        names = dict.fromkeys(name for result in self.results for name in result.ratios)
        for name in sorted(names, key=lambda name: name == FASTEST):
            compared = [result for result in self.results if name in result.ratios]
            ratios = [result.ratios[name] for result in compared]
            worst = compared[ratios.index(min(ratios))]
            figures[name] = Figure(statistics.geometric_mean(ratios), len(ratios), worst)
        return figures


@dataclass
class Report:
    peers: dict[str, str]
    """Each peer's version."""
    results: list[Result]
    skipped: list[tuple[Problem, str]] = field(default_factory=list)
    """The problems that jitdnn could not run, each with the reason."""

    @property
    def versions(self) -> dict[str, str]:
        return {"jitdnn": jitdnn.__version__} | self.peers

    @property
    def title(self) -> str:
        versions = ", ".join(
            f"{name} {version}"
            for name, version in self.versions.items()
            if name != "f32" and "jitdnn:" not in name
        )
        return f"{cpu_model()} ({host_target().isa}); {versions}"

    def suites(self) -> list[Suite]:
        groups: dict[tuple[str, int, str, str], list[Result]] = {}
        for result in self.results:
            settings = result.problem.settings
            key = result.problem.driver, result.threads, settings.layout, settings.dtype
            groups.setdefault(key, []).append(result)
        return [Suite(*key[1:], results) for key, results in groups.items()]

    def skipped_by_reason(self) -> dict[str, list[Problem]]:
        """The commonest reason first. Refusals that differ only in what they got are merged."""
        groups: dict[str, list[Problem]] = {}
        for problem, reason in self.skipped:
            groups.setdefault(re.sub("got .*?, but ", "", reason), []).append(problem)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))
