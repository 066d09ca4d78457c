"""Time each layer's general kernel against its specialised one, after checking for equal bits.

A ratio is the specialised kernel's time over the general one's.
"""

import itertools
import statistics
from collections import defaultdict
from unittest import mock

import click

import jitdnn
from jitdnn.cli.measure.check import random_inputs
from jitdnn.cli.measure.own_side import create, own_side
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.selection.arguments import Selection, selects_problems
from jitdnn.runtime import cache
from jitdnn.tuning.timing import Ratio, alternate, turn_of


def ratio_of(problem: Problem, seconds: float) -> float:
    specialised, _ = create(problem)
    jitdnn.cache_clear()
    with mock.patch.object(cache.first_sizes, "get_or_create"):  # As if other sizes came first.
        general, _ = create(problem)
    inputs = random_inputs(problem)
    sides = [own_side(problem, primitive, inputs) for primitive in (specialised, general)]
    first, second = ([array.tobytes() for array in side.outputs().values()] for side in sides)
    if first != second:
        raise click.ClickException(f"{problem.text}: the two kernels give different bits")
    return Ratio.of(*alternate([turn_of(side.call) for side in sides], seconds, rounds=7)).median


@click.command(help=f"{__doc__}\nIt takes problems as `jitdnn bench` does.")
@selects_problems
@click.option("--seconds", default=0.5, show_default=True, help="For each problem.")
def main(selection: Selection, seconds: float) -> None:
    ratios = defaultdict(list)
    for problem, threads in itertools.product(selection.read(), selection.threads):
        jitdnn.set_num_threads(threads)
        ratio, settings = ratio_of(problem, seconds), problem.settings
        ratios[problem.driver].append(ratio)
        click.echo(f"{ratio:5.2f}  {problem.name or problem.text} {settings.dir} {settings.layout}")
    for driver, found in ratios.items():
        mean = statistics.geometric_mean(found)
        click.echo(f"{driver}: {mean:.2f} in the mean of {len(found)}, {min(found):.2f} at worst")


if __name__ == "__main__":
    main()
