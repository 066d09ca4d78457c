"""Compares the cold compile time of every listed shape with that of another checkout.

    python bench/compile_time.py ../old [--match REGEX] [--rounds 2]

A compile is planning, writing IR, LLVM and loading, with every cache empty. The checkouts take
turns, each in a process of its own, and a shape counts with its least CPU time. It prints a
Markdown table.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def use_checkout(root):
    """Runs first in each child, which has not imported jitdnn yet."""
    os.environ["JITDNN_CACHE_DIR"] = ""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads would count as CPU time.
    sys.path.insert(0, str(root))


def compile_seconds(driver, text, settings):
    """Here jitdnn may be an older checkout, so this uses little of it."""
    import jitdnn
    from jitdnn.cli.drivers import DRIVERS
    from jitdnn.cli.problems.options import Settings

    problem, engine = DRIVERS[driver](text, Settings(**settings)), jitdnn.engine()
    jitdnn.cache_clear()
    start = time.process_time()
    problem.primitive(problem.primitive_desc(engine))
    return time.process_time() - start


def child_for(root):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_checkout, (root,))


def one_round(roots, problems):
    """For each problem, its seconds in each checkout. New processes remember no earlier plan."""
    with child_for(roots[0]) as here, child_for(roots[1]) as other:

        def both(driver, text, settings):
            stated = driver, text, settings
            return [child.submit(compile_seconds, *stated).result() for child in (here, other)]

        both("ip", "mb3ic5oc7", {})  # LLVM starts up in a process's first compile.
        return [both(each.driver, each.text, each.settings.changed()) for each in problems]


def print_row(name, pairs):
    here, other = (statistics.median(seconds) for seconds in zip(*pairs, strict=True))
    print(f"| {name} | {len(pairs)} | {1e3 * here:.0f} | {1e3 * other:.0f} | {here / other:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--match", default="", help="keep only the shapes whose label matches")
    parser.add_argument("--rounds", type=int, default=2, help="compiles of each shape on each side")
    arguments = parser.parse_args()
    if not (arguments.other / "jitdnn" / "__init__.py").is_file():
        parser.error(f"{arguments.other} is no checkout of jitdnn: it has no jitdnn package")

    from test_shapes import listed_problems

    cases = [case for case in listed_problems() if re.search(arguments.match, case.id)]
    if not cases:
        parser.error(f"no shape's label matches {arguments.match!r}")
    roots = Path(__file__).resolve().parents[1], arguments.other.resolve()
    problems = [case.values[0] for case in cases]
    rounds = [one_round(roots, problems) for _ in range(arguments.rounds)]
    groups = defaultdict(list)
    for case, problem, *turns in zip(cases, problems, *rounds, strict=True):
        least = [min(seconds) for seconds in zip(*turns, strict=True)]
        groups[f"{case.id.partition('-')[0]} {problem.settings.dir}"].append(least)

    print("| Shapes | Kernels | Median ms, here | Median ms, other | Ratio |")
    print("|---|---|---|---|---|")
    for group, pairs in groups.items():
        print_row(group, pairs)
    print_row("All", [pair for pairs in groups.values() for pair in pairs])


if __name__ == "__main__":
    main()
