"""`jitdnn dump` and `jitdnn export`, which hand out a problem's kernel."""

import itertools
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import jitdnn
from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.flags import takes_output
from jitdnn.cli.problems.plans import PlanRequest, takes_plans
from jitdnn.cli.selection.arguments import Selection, selects_problems


def _hot_loops(pd: Any) -> str:
    lines = []
    for loop in pd.hot_loops():
        counts = asdict(loop)
        place = f"{counts.pop('function')} {counts.pop('label')}"
        lines.append(f"{place}: " + ", ".join(f"{n} {name}" for name, n in counts.items()))
    return "\n".join(lines)


EMITTERS: dict[str, Callable[[Any], str]] = {
    "plan": lambda pd: pd.explain(),
    "ir": lambda pd: pd.llvm_ir(),
    "opt-ir": lambda pd: pd.llvm_ir(optimized=True),
    "asm": lambda pd: pd.assembly(),
    "loops": _hot_loops,
}


@click.command()
@selects_problems
@takes_plans
@click.option(
    "--emit", type=click.Choice(EMITTERS), default="plan", help="What to print.  [default: plan]"
)
@click.option(
    "--isa", metavar="ISA", help="Emit for sse2, avx2, avx512_vnni, neon or another, on any host."
)
def dump(selection: Selection, plans: list[PlanRequest], emit: str, isa: str | None) -> None:
    """Print the plan or the code of each problem's kernel."""
    engine = jitdnn.engine(isa=isa) if isa else jitdnn.engine()
    cases = list(itertools.product(selection.read(), selection.threads, plans))
    is_any_shown = False
    for problem, threads, plan in cases:
        jitdnn.set_num_threads(threads)
        if len(cases) > 1:
            plan_flag = f"--plan={plan} " if len(plans) > 1 else ""
            print(f"==> --threads={threads} {plan_flag}{problem} <==")
        with blaming(problem):
            try:
                print(EMITTERS[emit](plan.primitive_desc(problem, engine)))
                is_any_shown = True
            except jitdnn.UnimplementedError as refusal:
                if (problem, threads, plan) == cases[-1] and not is_any_shown:
                    raise
                print(f"skipped: {refusal}")


@click.command()
@selects_problems
@takes_plans
@takes_output
@click.option("--isa", metavar="ISA", help="Emit for another instruction set, such as neon.")
def export(
    selection: Selection, plans: list[PlanRequest], output: Path, name: str | None, isa: str | None
) -> None:
    """Write one problem's kernel as an object file with a C header."""
    problems = list(selection.read())
    if (count := len(problems) * len(plans)) != 1:
        raise BadInputError(f"export takes one problem and one plan, but these make {count}")
    with blaming(problems[0]):
        pd = plans[0].primitive_desc(problems[0], jitdnn.engine(isa=isa))
    print(*jitdnn.export(pd, output, name), sep="\n")
