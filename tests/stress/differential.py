"""Random problems against the reference: `python -m tests.stress.differential --help`."""

import faulthandler
import multiprocessing
import os
import random
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

import click

from tests.stress.differential_case import draw_case, fault_of, with_random_plan
from tests.stress.differential_problems import KINDS, draw_kind

HANG_SECONDS = 180


@dataclass(frozen=True)
class Trial:
    number: int
    kind: str
    line: str = "(not drawn yet)"
    fault: str | None = None
    """None while it runs, and empty if it passed."""
    seconds: float = 0.0


def _work(pipe, seed, examine):
    """Tries each problem that it is sent, and sends the line before anything that might crash."""
    os.environ["JITDNN_CACHE_DIR"] = ""
    faulthandler.enable()
    while trial := pipe.recv():
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        rng, start = random.Random(f"{seed} {trial.number}"), time.process_time()
        try:
            case = draw_case(trial.kind, rng)
            pipe.send(trial := replace(trial, line=str(case)))
            case = with_random_plan(case, rng)
            pipe.send(trial := replace(trial, line=str(case)))
            fault = examine(case)
        except Exception:
            fault = traceback.format_exc(limit=-2).strip()
        pipe.send(replace(trial, fault=fault, seconds=time.process_time() - start))


def run(kinds, seed, jobs, examine=fault_of):
    """Yields a finished trial for each of `kinds`. A worker that dies is replaced."""
    context = multiprocessing.get_context("spawn")
    waiting = [Trial(number, kind) for number, kind in enumerate(kinds)][::-1]
    workers, running = {}, {}
    while waiting or running:
        while waiting and len(workers) < jobs:
            pipe, far_end = context.Pipe()
            workers[pipe] = context.Process(
                target=_work, args=(far_end, seed, examine), daemon=True
            )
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


@click.command()
@click.option("--count", type=click.IntRange(1), default=5000, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count(), help="Worker processes.")
@click.option("--kind", "only", type=click.Choice(KINDS), multiple=True, help="Only this driver.")
def main(count, seed, jobs, only):
    """Check random problems against the reference, between guard pages.

    Each failure prints a command that repeats it. That command has no guard pages and gives a
    small problem one thread, so a stray access or a race may need this run, with the same seed.
    """
    rng, start = random.Random(seed), time.monotonic()
    kinds = [rng.choice(only) if only else draw_kind(rng) for _ in range(count)]
    tried, failed, seconds = Counter(), Counter(), Counter()
    for done, trial in enumerate(run(kinds, seed, jobs), 1):
        tried[trial.kind] += 1
        seconds[trial.kind] += trial.seconds
        if trial.fault:
            failed[trial.kind] += 1
            click.echo(f"FAILED problem {trial.number}: {trial.fault}\n  {trial.line}")
        if done % 100 == 0:
            elapsed = time.monotonic() - start
            click.echo(f"{done}/{count}, {failed.total()} failed, {elapsed:.0f} s", err=True)
    click.echo(f"{'kind':<12}{'problems':>9}{'failed':>8}{'CPU s':>8}")
    rows = [(kind, tried[kind], failed[kind], seconds[kind]) for kind in sorted(tried)]
    for row in *rows, ("all", count, failed.total(), seconds.total()):
        click.echo("{:<12}{:>9}{:>8}{:>8.1f}".format(*row))
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
