"""Random problems against the reference: `python -m tests.stress.differential --help`."""

import faulthandler
import json
import multiprocessing
import os
import time
import traceback
from collections import defaultdict
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path

import click

import jitdnn
from tests.stress.differential_draw import SHARES, Draw, fault_of, features_of

HANG_SECONDS = 600


@dataclass(frozen=True)
class Trial:
    seed: int
    number: int
    kind: str
    isa: str
    line: str = "(not drawn yet)"
    features: tuple[str, ...] = ()
    fault: str | None = None
    """None while it runs, and empty if it passed or was refused."""
    refusal: str = ""
    seconds: float = 0.0


def _work(pipe, examine):
    """Tries each problem that it is sent, and sends the line before anything that might crash."""
    os.environ["JITDNN_CACHE_DIR"] = ""
    faulthandler.enable()
    while trial := pipe.recv():
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        draw, start = Draw(trial.seed, trial.number), time.process_time()
        try:
            case = draw.case()
            pipe.send(trial := replace(trial, line=str(case)))
            case = draw.with_random_plan(case)
            pipe.send(trial := replace(trial, line=str(case), features=features_of(case)))
            trial = replace(trial, fault=examine(case))
        except jitdnn.UnimplementedError as refusal:
            trial = replace(trial, fault="", refusal=str(refusal))
        except Exception:
            trial = replace(trial, fault=traceback.format_exc(limit=-2).strip())
        pipe.send(replace(trial, seconds=time.process_time() - start))


def run(draws, jobs, examine=fault_of):
    """Yields a finished trial for each draw. A worker that dies is replaced."""
    context = multiprocessing.get_context("spawn")
    waiting = [Trial(draw.seed, draw.number, draw.kind, draw.isa) for draw in draws][::-1]
    workers, running = {}, {}
    while waiting or running:
        while waiting and len(workers) < jobs:
            pipe, far_end = context.Pipe()
            workers[pipe] = context.Process(target=_work, args=(far_end, examine), daemon=True)
            workers[pipe].start()
            far_end.close()
        for pipe in workers:
            if waiting and pipe not in running:
                running[pipe] = waiting.pop()
                pipe.send(running[pipe])
        for pipe in wait(running):
            try:
                running[pipe] = pipe.recv()
            except (EOFError, ConnectionError):
                worker = workers.pop(pipe)
                worker.join()
                pipe.close()
                fault = f"the process died with status {worker.exitcode}"
                running[pipe] = replace(running[pipe], fault=fault)
            if running[pipe].fault is not None:
                yield running.pop(pipe)
    for pipe, worker in workers.items():
        pipe.send(None)
        worker.join()
        pipe.close()


def _logged(log, seed):
    """The latest trial of each number."""
    lines = log.read_text().splitlines() if log and log.exists() else []
    trials = [Trial(**json.loads(line)) for line in lines]
    return {trial.number: trial for trial in trials if trial.seed == seed}


def _report(trial):
    if trial.fault or trial.refusal:
        verdict = f"FAILED: {trial.fault}" if trial.fault else f"REFUSED: {trial.refusal}"
        repeat = f"--seed {trial.seed} --first {trial.number} --count 1"
        click.echo(f"{verdict}\n  {trial.line}\n  python -m tests.stress.differential {repeat}")


def _print_table(title, trials, rows_of):
    rows = defaultdict(list)
    for trial in trials:
        for row in rows_of(trial):
            rows[row].append(trial)
    click.echo(f"\n{title:<30}{'problems':>9}{'refused':>9}{'failed':>8}{'CPU s':>8}")
    for row, own in sorted(rows.items()):
        refused, failed = sum(bool(x.refusal) for x in own), sum(bool(x.fault) for x in own)
        seconds = sum(x.seconds for x in own)
        click.echo(f"{row:<30}{len(own):>9}{refused:>9}{failed:>8}{seconds:>8.1f}")


@click.command()
@click.option("--count", type=click.IntRange(1), default=20_000, show_default=True)
@click.option("--first", type=click.IntRange(0), default=0, help="The first problem's number.")
@click.option("--seed", default=0, show_default=True)
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count(), help="Worker processes.")
@click.option("--kind", "only", type=click.Choice(SHARES), multiple=True, help="Skip other kinds.")
@click.option(
    "--log",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Add each result to this file. Problems that it shows as passed are not run again.",
)
def main(count, first, seed, jobs, only, log):
    """Check random problems against the reference, between guard pages.

    A problem follows from the seed, its number and the CPU's instruction sets. Each failure prints
    the nearest `jitdnn bench` command, which has no guard pages, and one that repeats it exactly.
    """
    draws = [Draw(seed, number) for number in range(first, first + count)]
    draws = [draw for draw in draws if not only or draw.kind in only]
    logged = _logged(log, seed)
    passed = {number for number, trial in logged.items() if not (trial.fault or trial.refusal)}
    trials = [logged[draw.number] for draw in draws if draw.number in passed]
    for trial in run([draw for draw in draws if draw.number not in passed], jobs):
        trials.append(trial)
        _report(trial)
        if log:
            with log.open("a") as file:
                print(json.dumps(vars(trial)), file=file)
        if len(trials) % 500 == 0:
            click.echo(f"{len(trials)}/{len(draws)}", err=True)
    _print_table("Kind", trials, lambda trial: [trial.kind])
    _print_table("Instruction set", trials, lambda trial: [trial.isa])
    _print_table("Feature", trials, lambda trial: trial.features)
    _print_table("", trials, lambda _: ["All"])
    # Only what the manual promises is drawn, so a refusal is a fault too.
    raise SystemExit(1 if any(trial.fault or trial.refusal for trial in trials) else 0)


if __name__ == "__main__":
    main()
