"""`jitdnn export`"""

from pathlib import Path

import click

import jitdnn
from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.problems.plans import PlanRequest, takes_plans
from jitdnn.cli.selection.arguments import Selection, selects_problems


@click.command()
@selects_problems
@takes_plans
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(path_type=Path),
    help="The object file, such as layer.o. The header goes beside it.",
)
@click.option("--name", help="The C function's name.  [default: that of the file]")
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
