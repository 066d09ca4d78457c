"""What a benchmark found, as JSON."""

import json
import math
from dataclasses import asdict
from typing import Any

from jitdnn.cli.measure.results import Report, Result, Suite
from jitdnn.cli.problems.problem import Problem
from jitdnn.core.system import cpu_model
from jitdnn.runtime.host import host_target

JSON_VERSION = 1
"""Fields may be added under one version, but never removed or changed."""


def report_json(report: Report) -> str:
    document = json_header() | {
        "libraries": report.versions,
        "results": [_result_json(result) for result in report.results],
        "suites": [_suite_json(suite) for suite in report.suites()],
        "skipped": [
            {"reason": reason, "count": len(problems), "problems": list(map(str, problems))}
            for reason, problems in report.skipped_by_reason().items()
        ],
    }
    return json.dumps(document, indent=2, allow_nan=False)


def json_header() -> dict[str, Any]:
    """How the documents of `bench` and `tune` begin."""
    return {"version": JSON_VERSION, "cpu": cpu_model(), "isa": host_target().isa}


def problem_json(problem: Problem) -> dict[str, Any]:
    stated = problem.settings.with_values()
    return {
        "driver": problem.driver,
        "problem": problem.text,
        "name": problem.name,
        "arguments": str(problem),
        "options": {name: value for name, value in stated.items() if name in problem.options},
    }


def _result_json(result: Result) -> dict[str, Any]:
    problem = result.problem
    outcomes = {name: asdict(outcome) for name, outcome in result.outcomes.items()}
    for outcome in outcomes.values():
        if outcome["error"] == math.inf:  # JSON has no infinity; `passed` tells the story.
            outcome["error"] = None
    return problem_json(problem) | {
        "threads": result.threads,
        "flops": problem.flops,
        "bytes": problem.nbytes,
        "creation": asdict(result.creation),
        "peak_share": result.peak_share,
        "copy_seconds": result.copy_seconds,
        "fusion": result.fusion and asdict(result.fusion),
        "interference": result.interference,
        "libraries": outcomes,
        "skipped": result.skipped,
    }


def _suite_json(suite: Suite) -> dict[str, Any]:
    ratios = {
        name: {
            "geometric_mean": figure.geometric_mean,
            "count": figure.count,
            "worst": figure.worst.ratios[name],
            "worst_problem": str(figure.worst.problem),
        }
        for name, figure in suite.figures().items()
    }
    return {
        "driver": suite.results[0].problem.driver,
        "threads": suite.threads,
        "layout": suite.layout,
        "dtype": suite.dtype,
        "ratios": ratios,
    }
