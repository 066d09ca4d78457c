"""`jitdnn bench`"""

import json
from collections.abc import Callable
from pathlib import Path

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import jitdnn
from jitdnn.cli.errors import BadInputError, PeerError, PlanError, blaming
from jitdnn.cli.flags import comma_list, takes_json, takes_plot, takes_time
from jitdnn.cli.measure import plot, tables
from jitdnn.cli.measure.json_form import report_json
from jitdnn.cli.measure.results import Report, Result
from jitdnn.cli.measure.run import Benchmark, side_name
from jitdnn.cli.measure.yardsticks import OwnF32
from jitdnn.cli.peers.array_libraries import NumPy
from jitdnn.cli.peers.checkout import PREFIX, Checkout
from jitdnn.cli.peers.onednn import OneDNN
from jitdnn.cli.peers.peer import Peer
from jitdnn.cli.problems.options import one_of
from jitdnn.cli.problems.plans import TUNED_PLAN, PlanRequest, takes_plans
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.selection.arguments import Selection, selects_problems
from jitdnn.cli.terminal import console


def _load_torch() -> Peer:
    try:
        from jitdnn.cli.peers.pytorch import Torch
    except ImportError as error:
        raise PeerError(f"{error}; install it with `pip install torch`") from None
    return Torch()


# They load in this order, so that oneDNN runs on the OpenMP runtime that it was built for.
PEERS: dict[str, Callable[[], Peer]] = {"onednn": OneDNN, "torch": _load_torch, "numpy": NumPy}


def _peer_name(text: str) -> str:
    return text if text.startswith(PREFIX) else one_of(*PEERS, OwnF32.name, f"{PREFIX}PATH")(text)


@click.command()
@selects_problems
@takes_plans
@comma_list(
    "--vs",
    parse=_peer_name,
    help=f"Peers to compare with: {', '.join(PEERS)}, f32 for jitdnn's own f32, "
    f"or {PREFIX}PATH for another checkout.",
)
@click.option("--check", is_flag=True, help="Compare every side with the float64 reference.")
@takes_time(1.0, "each row")
@click.option("--list", "only_list", is_flag=True, help="Only parse and print the problems.")
@takes_json
@takes_plot
def bench(
    selection: Selection,
    plans: list[PlanRequest],
    vs: tuple[str, ...],
    check: bool,
    seconds: float,
    only_list: bool,
    as_json: bool,
    plot_file: Path | None,
) -> int:
    """Time and check problems, side by side with other libraries.

    \b
    jitdnn bench ip mb512ic768oc3072 --dir fwd,bwd_d,bwd_w --vs onednn,torch --check
    jitdnn bench conv mb8ic64ih56oc64kh3ph1 --layout any,plain
    jitdnn bench --batch onednn_verbose.log --vs onednn
    jitdnn bench ip mb512ic768oc3072 --plan default --plan depth=256 --vs jitdnn=../old
    jitdnn bench ip mb512ic768oc3072 --dtype bf16,int8,u8:s8:f32 --vs onednn,f32
    jitdnn bench matmul 8x128x64:8x64x128 --threads 1,2
    jitdnn bench rnn t25mb32sic512 --alg vanilla_lstm --dir fwd,bwd
    jitdnn bench reorder 32x64x56x56 --stag nchw --dtag nChw16c
    jitdnn bench model.onnx --help
    """
    if only_list:
        listed = [str(problem) for problem in selection.read()]
        print(json.dumps(listed, indent=2) if as_json else "\n".join(listed))
        return 0
    if plot_file and not seconds:
        raise BadInputError("--plot has nothing to draw with --time 0")
    if plot_file:
        plot.check_possible(plot_file)

    # Loading oneDNN may restart the command, so it comes before reading a batch from a pipe.
    peers = _load_peers(vs)
    problems = selection.read()
    if OwnF32.name in vs:
        peers.append(OwnF32(uses_tuned=TUNED_PLAN in plans))
    for name in vs:
        if name.startswith(PREFIX):
            checkout = Checkout(name, uses_tuned=TUNED_PLAN in plans)
            click.get_current_context().call_on_close(checkout.close)
            peers.append(checkout)
    benchmark = Benchmark(selection.threads, plans, peers, seconds, check)
    results, skipped = _measure_all(benchmark, problems, is_batch=bool(selection.files))
    other_plans = dict.fromkeys(map(side_name, plans[1:]), jitdnn.__version__)
    report = Report(other_plans | {peer.name: peer.version for peer in peers}, results, skipped)
    if as_json:
        print(report_json(report))
    else:
        tables.show(report)
    if plot_file and results:
        plot.draw(report, plot_file)
    return 1 if any(result.failures for result in results) else 0


def _load_peers(names: tuple[str, ...]) -> list[Peer]:
    peers: list[Peer] = []
    for name, load in PEERS.items():
        try:
            if name in names:
                peers.append(load())
        except PeerError as error:
            click.echo(f"jitdnn: going on without {name}: {error}", err=True)
    return peers


def _measure_all(
    benchmark: Benchmark, problems: list[Problem], is_batch: bool
) -> tuple[list[Result], list[tuple[Problem, str]]]:
    """The results, and each problem that was skipped, with the reason."""
    stderr = console(stderr=True)
    progress = Progress(
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=stderr,
        auto_refresh=False,  # A drawing thread would disturb the timing.
        transient=True,
        redirect_stdout=False,
        disable=not stderr.is_terminal,
    )
    task = progress.add_task("", total=len(problems))
    results: list[Result] = []
    skipped = []
    with progress:
        for done, problem in enumerate(problems):
            progress.update(task, completed=done, description=str(problem), refresh=True)
            if progress.disable and len(problems) > 1:
                stderr.print(f"{done + 1}/{len(problems)} {problem}")
            with blaming(problem):
                try:
                    results += benchmark.measure(problem)
                except (PlanError, jitdnn.UnimplementedError) as refusal:
                    # It is bad input if nothing ran, but a batch file may need only what we lack.
                    is_excused = is_batch and not isinstance(refusal, PlanError)
                    if problem is problems[-1] and not results and not is_excused:
                        raise
                    skipped.append((problem, str(refusal)))
                    stderr.print(f"skipped {problem}: {refusal}")
    return results, skipped
