"""What the examples on pretrained models share: a stopwatch, and the check against PyTorch."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


def timed(work: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """Its result, and the seconds that it took."""
    started = time.perf_counter()
    result = work(*arguments)
    return result, time.perf_counter() - started


def race(work: Callable[..., T], stock: object, compiled: object, turns: int = 3) -> tuple[T, T]:
    """Does the work with each model in turn, and prints the best times. Gives both results."""
    print(f"The first run, which compiles, takes {timed(work, compiled)[1]:.1f} s")
    eager_seconds = own_seconds = float("inf")
    for _ in range(turns):
        expected, seconds = timed(work, stock)
        eager_seconds = min(eager_seconds, seconds)
        result, seconds = timed(work, compiled)
        own_seconds = min(own_seconds, seconds)
    print_times(eager_seconds, own_seconds)
    return expected, result


def print_times(eager: float, own: float) -> None:
    print(
        f"PyTorch {1e3 * eager:.0f} ms, jitdnn {1e3 * own:.0f} ms: {eager / own:.2f} times as fast"
    )


def check(name: str, expected: Tensor, result: Tensor, tolerance: float = 1e-3) -> None:
    """Ends the program if they differ by more than the tolerance."""
    if result.shape != expected.shape:
        sys.exit(f"The {name} have shape {[*result.shape]}, and PyTorch's {[*expected.shape]}")
    difference = (result - expected).abs().max().item()
    print(f"The {name} differ from PyTorch's by at most {difference:.2g}")
    if not difference <= tolerance:
        sys.exit("That is too much.")
