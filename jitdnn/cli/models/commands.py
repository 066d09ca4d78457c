"""The commands' options, and what each prints."""

import json
import math
from pathlib import Path

import click

import jitdnn
from jitdnn.cli.dump import EMITTERS, takes_output
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.measure import plot
from jitdnn.cli.models import comparison
from jitdnn.cli.models.inputs import Subject, takes_model
from jitdnn.cli.models.peers import PEERS
from jitdnn.cli.problems.options import one_of
from jitdnn.cli.selection.arguments import comma_list, takes_threads


@click.command()
@takes_model
@comma_list("--vs", parse=one_of(*PEERS), help=f"Peers to compare with: {', '.join(PEERS)}.")
@takes_threads
@click.option(
    "--check", is_flag=True, help="Compare the outputs with each peer's, or else with ONNX's own."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    default=1e-3,
    help="The largest relative error that passes.  [default: 0.001]",
)
@click.option(
    "--time",
    "seconds",
    type=click.FloatRange(min=0),
    default=3.0,
    metavar="SECONDS",
    help="Time to spend measuring; 0 measures nothing.  [default: 3]",
)
@click.option("--profile", is_flag=True, help="Also give the time of each kernel.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option(
    "--plot",
    "plot_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also draw the times in a .png, .svg or .pdf file.",
)
def bench(
    subject: Subject,
    vs: tuple[str, ...],
    threads: tuple[int, ...],
    check: bool,
    tolerance: float,
    seconds: float,
    profile: bool,
    as_json: bool,
    plot_file: Path | None,
) -> int:
    """Time and check an ONNX model, side by side with other runtimes.

    \b
    jitdnn bench resnet.onnx --vs onnxruntime,openvino --check
    jitdnn bench bert.onnx --size batch=8,sequence=128 --profile
    """
    if not math.isfinite(seconds):
        raise BadInputError(f"--time: expected a number of seconds, got {seconds}")
    if plot_file:
        plot.check_possible(plot_file)
    if as_json:
        jitdnn.set_verbose(0)  # Its lines would go into the same stream.
    rows = []
    for count in threads or [jitdnn.get_num_threads()]:
        rows += comparison.compare(subject, vs, count, seconds, check)
    kernels = subject.session.profile(subject.feed) if profile or plot_file else None
    if as_json:
        print(json.dumps(comparison.as_json(subject, rows, tolerance, kernels), indent=2))
    else:
        comparison.show(subject, rows, tolerance)
        if profile:
            print(f"\n{kernels}")
    if plot_file and kernels:
        comparison.draw(subject, rows, kernels, plot_file)
    return int(any(row.fails(tolerance) for row in rows))


@click.command()
@takes_model
@click.option(
    "--emit",
    type=click.Choice(["graph", *EMITTERS]),
    default="graph",
    help="What to print.  [default: graph]",
)
def dump(subject: Subject, emit: str) -> None:
    """Print an ONNX model's graph after fusion, or the plan or the code of each kernel."""
    if emit == "graph":
        print(*subject.session.graphs(subject.feed), sep="\n\n")
        return
    for number, kernel in enumerate(dict.fromkeys(subject.session.kernels(subject.feed))):
        print(f"==> {number}: {kernel.label.name} {kernel.label.problem} <==")
        print(EMITTERS[emit](kernel))


@click.command()
@takes_model
@takes_output
def export(subject: Subject, output: Path, name: str | None) -> None:
    """Write an ONNX model as an object file, its weights and a C header."""
    print(*jitdnn.export(subject.session, output, name, example=subject.feed), sep="\n")
