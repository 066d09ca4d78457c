"""jitdnn alone on the listed shapes, to compare one commit with another."""

from pathlib import Path

import pytest

from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.drivers.memory_bound import MemoryBound
from jitdnn.cli.measure.check import judge, random_inputs
from jitdnn.cli.measure.own_side import create, own_side
from jitdnn.cli.selection.batch import Reader
from jitdnn.tuning.timing import wait_for_idle_workers

VARIANTS = {"dir": ("fwd", "bwd_d", "bwd_w"), "layout": ("any", "plain")}
MEMORY_BOUND_VARIANTS = {"dir": ("fwd", "bwd"), "layout": ("plain", "last")}
RNN_VARIANTS = VARIANTS | {"dir": ("fwd", "bwd")}
# Files with these endings would make a run three times as long, so they are left to layers.py.
WIDER_SUITE = "_kinds", "_networks", "_large_batches"


def listed_problems():
    """Each file in shapes/ begins with the name of its driver, but for gru.txt."""
    for path in sorted(Path(__file__).with_name("shapes").glob("*.txt")):
        if path.stem.endswith(WIDER_SUITE):
            continue
        driver = DRIVERS["rnn" if path.stem == "gru" else path.stem.partition("_")[0]]
        variants = RNN_VARIANTS if driver.driver == "rnn" else VARIANTS
        if issubclass(driver, MemoryBound):
            variants = MEMORY_BOUND_VARIANTS
        reader = Reader(driver, {k: v for k, v in variants.items() if k in driver.options})
        reader.add_file(str(path))
        for problem in reader.problems:
            settings = problem.settings
            label = f"{path.stem}-{problem.name or problem.text}-{settings.dir}-{settings.layout}"
            yield pytest.param(problem, id=label)


@pytest.mark.benchmark(max_time=0.3)
@pytest.mark.parametrize("problem", list(listed_problems()))
def test_speed(benchmark, problem):
    primitive, creation = create(problem)
    inputs = random_inputs(problem)
    side = own_side(problem, primitive, inputs)
    error, limit = judge(problem, side.implementation, side.outputs(), problem.reference(inputs))
    assert error <= limit

    wait_for_idle_workers()
    benchmark.group = f"{problem.driver}, layout {problem.settings.layout}"
    benchmark.extra_info.update(
        flops=problem.flops, implementation=side.implementation, creation=creation.seconds
    )
    benchmark(side.call)
