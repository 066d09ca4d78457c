"""`jitdnn tune`"""

import json
import math
from dataclasses import asdict

import click

import jitdnn
from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.flags import takes_json
from jitdnn.cli.measure.interference import BUSY_NOTE, MOST_INTERFERENCE, Interference
from jitdnn.cli.measure.json_form import json_header, problem_json
from jitdnn.cli.measure.results import Report
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.selection.arguments import Selection, selects_problems
from jitdnn.cli.terminal import console, duration, table_of
from jitdnn.core.choices import spelled
from jitdnn.runtime.settings import cache_directory
from jitdnn.tuning.tuner import DEFAULT_SECONDS, TuningResult

Results = list[tuple[Problem, TuningResult, float]]
"""The last item is the share of the CPUs that other processes took during the tuning."""


@click.command()
@selects_problems
@click.option(
    "--time",
    "seconds",
    type=float,
    default=DEFAULT_SECONDS,
    metavar="SECONDS",
    help=f"Time to spend on each problem, compiles included.  [default: {DEFAULT_SECONDS:g}]",
)
@takes_json
def tune(selection: Selection, seconds: float, as_json: bool) -> int:
    """Find each problem's fastest plan, and keep it for later.

    \b
    jitdnn tune ip mb512ic768oc3072 --dir fwd,bwd_d,bwd_w
    jitdnn tune conv --batch layers.txt --layout plain --time 30
    """
    if not 0 < seconds < math.inf:
        raise BadInputError(f"--time: expected a positive number of seconds, got {seconds:g}")
    if len(selection.threads) > 1:
        raise BadInputError("--threads: one plan serves every thread count, so name only one")
    jitdnn.set_num_threads(selection.threads[0])

    results = _tune_all(selection.read(), seconds)
    if as_json:
        print(_to_json(results))
    else:
        _show(results)
    return 1 if any(result.rejected for _, result, _ in results) else 0


def _tune_all(problems: list[Problem], seconds: float) -> Results:
    stderr, pds, results = console(stderr=True), [], []
    for problem in problems:  # First, so that a bad last problem does not end a long run.
        with blaming(problem):
            try:
                pds.append((problem, problem.primitive_desc(jitdnn.engine())))
            except jitdnn.UnimplementedError as refusal:
                if problem is problems[-1] and not pds:
                    raise
                stderr.print(f"skipped {problem}: {refusal}")
    for number, (problem, pd) in enumerate(pds, 1):
        stderr.print(f"{number}/{len(pds)} {problem}")
        interference = Interference()
        with blaming(problem):
            result = jitdnn.tune(pd, seconds, lambda line: stderr.print(f"  {line}", style="dim"))
        if (taken := interference.share()) > MOST_INTERFERENCE:
            stderr.print(f"  The machine was busy: others took {taken:.0%} of the CPUs.")
        results.append((problem, result, taken))
    return results


def _show(results: Results) -> None:
    rows = [
        {
            "problem": f"{problem}*" if taken > MOST_INTERFERENCE else str(problem),
            "default": duration(result.default_seconds),
            "tuned": duration(result.seconds),
            "speed-up": f"{result.speedup:.2f}",
            "tried": str(result.tried),
            "plan": spelled(result.plan) or "has no fields",
        }
        for problem, result, taken in results
    ]
    out = console()
    out.print(f"{Report({}, []).title}; threads: {jitdnn.get_num_threads()}\n")
    out.print(table_of(rows))
    if paths := {result.path for _, result, _ in results if result.path}:
        out.print(f"\nRecords kept in {min(paths).parent}: {len(paths)}")
    elif cache_directory() is None:
        out.print("\nNothing was kept, because JITDNN_CACHE_DIR is empty.")
    else:
        out.print("\nNothing was kept, because no other plan was tried.")
    if any(taken > MOST_INTERFERENCE for _, _, taken in results):
        out.print(BUSY_NOTE)
    for problem, result, _ in results:
        for fields in result.rejected:
            out.print(f"FAILED: --plan {spelled(fields)} differs from the default on {problem}")


def _to_json(results: Results) -> str:
    document = json_header() | {
        "threads": jitdnn.get_num_threads(),
        "results": [
            problem_json(problem) | asdict(result) | {"interference": taken}
            for problem, result, taken in results
        ],
    }
    return json.dumps(document, indent=2, default=str)
