"""The commands' options, and what each prints."""

import json
from pathlib import Path

import click

import jitdnn
from jitdnn.cli.dump import EMITTERS
from jitdnn.cli.flags import (
    comma_list,
    takes_json,
    takes_output,
    takes_plot,
    takes_threads,
    takes_time,
)
from jitdnn.cli.measure import plot
from jitdnn.cli.models import comparison, report
from jitdnn.cli.models.inputs import Subject, takes_model
from jitdnn.cli.models.peers import PEERS
from jitdnn.cli.problems.options import one_of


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
@takes_time(3.0, "each thread count")
@click.option("--profile", is_flag=True, help="Also give the time of each kernel.")
@takes_json
@takes_plot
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
    if plot_file:
        plot.check_possible(plot_file)
    rows = []
    for count in threads or [jitdnn.get_num_threads()]:
        rows += comparison.compare(subject, vs, count, seconds, check)
    kernels = subject.session.profile(subject.feed) if profile or plot_file else None
    if as_json:
        print(json.dumps(report.as_json(subject, rows, tolerance, kernels), indent=2))
    else:
        report.show(subject, rows, tolerance)
        if profile:
            print(f"\n{kernels}")
    if plot_file and kernels:
        report.draw(subject, rows, kernels, plot_file)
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
