"""Times the suite of layers against oneDNN, or against what tuning finds, and sums each part up.

A ratio is the peer's time over jitdnn's. In a mean it counts as 4 at most, so that a peer's
fallback to slow code cannot carry the mean. A problem that comes out behind is timed again for
longer, and the second figure stands, whichever way it goes.
"""

import os
import statistics
from collections.abc import Callable
from functools import partial

import click
import suite

import jitdnn
from jitdnn.cli.bench import PEERS
from jitdnn.cli.errors import PeerError
from jitdnn.cli.measure.results import FASTEST
from jitdnn.cli.measure.run import Benchmark
from jitdnn.cli.peers.onednn_library import NeedsPreloadError
from jitdnn.cli.problems.plans import DEFAULT_PLAN
from jitdnn.cli.problems.problem import Problem

# The most that a ratio counts for in a mean.
_CAP = 4
# A ratio under this is behind by more than noise, and is timed again for so many times as long.
_NOISE, _LONGER = 0.95, 4


def load_peers(layout: str) -> list:
    """PyTorch has no layouts of its own choosing, so it competes only on C-ordered arrays."""
    try:
        return [
            PEERS[name]() for name in (["onednn", "torch"] if layout == "plain" else ["onednn"])
        ]
    except NeedsPreloadError as need:
        need.restart()
    except PeerError as error:
        raise click.ClickException(str(error)) from None


def against_peers(peers: list, check: bool, problem: Problem, seconds: float) -> float:
    benchmark = Benchmark([jitdnn.get_num_threads()], [DEFAULT_PLAN], peers, seconds, check)
    [result] = benchmark.measure(problem)
    if result.failures:
        raise click.ClickException(f"{suite.label(problem)}: wrong in {', '.join(result.failures)}")
    if FASTEST not in result.ratios:
        raise click.ClickException(f"{suite.label(problem)}: no peer can run it")
    return result.ratios[FASTEST]


def against_tuning(problem: Problem, seconds: float) -> float:
    return 1 / jitdnn.tune(problem.primitive_desc(jitdnn.engine()), seconds).speedup


def summary(ratios: dict[str, float]) -> str:
    mean = statistics.geometric_mean(min(ratio, _CAP) for ratio in ratios.values())
    worst = min(ratios, key=ratios.__getitem__)
    behind, lost = (sum(ratio < limit for ratio in ratios.values()) for limit in (1, _NOISE))
    return (
        f"{len(ratios)} problems, {mean:.2f} in the mean, {behind} under 1 and {lost} under "
        f"{_NOISE}; the worst is {worst} at {ratios[worst]:.2f}"
    )


@click.command(help=f"{__doc__}\nThe parts are {', '.join(suite.PARTS)}; by default all.")
@click.argument("parts", nargs=-1, type=click.Choice(list(suite.PARTS)), metavar="[PART]...")
@click.option("--layout", default="any", type=click.Choice(["any", "plain"]), show_default=True)
@click.option("--alg", default="auto", type=click.Choice(["auto", "direct"]), show_default=True)
@click.option("--match", default="", help="A regular expression that picks problems.")
@click.option("--seed", default=suite.SEED, show_default=True, help="Of the held-back sample.")
@click.option(
    "--seconds",
    default=0.4,
    type=click.FloatRange(0, 3600, min_open=True),
    show_default=True,
    help="For each problem.",
)
@click.option("--check", is_flag=True, help="Compare every side with the float64 reference.")
@click.option("--tuning", is_flag=True, help="Compare with the best plan found in that time.")
def main(parts, layout, alg, match, seed, seconds, check, tuning) -> None:
    if check and tuning:
        raise click.UsageError("--check compares the peers' results, and --tuning has no peers")
    problems = suite.selected(parts, match, seed, layout=[layout], alg=[alg])
    ratio_of: Callable[[Problem, float], float] = against_tuning
    if tuning:
        os.environ["JITDNN_CACHE_DIR"] = ""  # So that no record is read or left behind.
    else:
        ratio_of = partial(against_peers, load_peers(layout), check)
    found: dict[str, dict[str, float]] = {}
    for part, problem in problems:
        ratio = ratio_of(problem, seconds)
        if ratio < _NOISE and not tuning:
            ratio = ratio_of(problem, _LONGER * seconds)
        click.echo(f"{ratio:5.2f}  {suite.label(problem)}")
        for group in part, problem.driver, "all":
            found.setdefault(group, {})[f"{suite.label(problem)} ({part})"] = ratio
    for group in sorted(found, key=lambda group: (group == "all", group not in suite.PARTS)):
        click.echo(f"{group}: {summary(found[group])}")


if __name__ == "__main__":
    main()
