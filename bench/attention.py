"""Time attention beside PyTorch's, forward and forward with backward, and check the results.

Queries, keys and values are slices of one array, as a transformer's projection leaves them. One
query reads a cache whose heads each lie in one piece.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import jitdnn
from jitdnn import ops
from jitdnn.tuning.timing import wait_for_idle_workers

HEADS, FEATURES = 12, 64
LENGTHS = 128, 256, 512, 1024, 2048
CACHED_KEYS = 1024
TURN_SECONDS = 0.05

Array = np.ndarray[Any, Any]


class Case(NamedTuple):
    queries: int
    keys: int
    is_causal: bool


def cases(lengths: list[int]) -> Iterator[Case]:
    for length in lengths:
        if length == 1:
            yield Case(1, CACHED_KEYS, False)
        else:
            yield from (Case(length, length, is_causal) for is_causal in (False, True))


def arrays(case: Case, batch: int, is_contiguous: bool) -> list[Array]:
    """Queries, keys, values, and the gradient of the result."""
    random = np.random.default_rng(0)
    projected = random.standard_normal((batch, case.keys, 3, HEADS, FEATURES), np.float32)
    query, key, value = projected.transpose(2, 0, 3, 1, 4)
    gradient = random.standard_normal((batch, case.queries, HEADS, FEATURES), np.float32)
    found = [query[:, :, : case.queries], key, value, gradient.swapaxes(1, 2)]
    return [each.copy() for each in found] if is_contiguous or case.queries == 1 else found


def contestants(case: Case, given: list[Array], trains: bool) -> list[Callable[[], Any]]:
    """Ours and PyTorch's. Each gives the result, and then any gradients."""
    *inputs, gradient = given
    tensors = [torch.from_numpy(each).requires_grad_(trains) for each in inputs]
    their_gradient, function = torch.from_numpy(gradient), ops.scaled_dot_product_attention

    def ours() -> list[Array]:
        if not trains:
            return [function(*inputs, is_causal=case.is_causal)]
        result, pullback = ops.vjp(function, *inputs, is_causal=case.is_causal)
        return [result, *pullback(gradient)]

    def theirs() -> list[torch.Tensor]:
        result = torch.nn.functional.scaled_dot_product_attention(
            *tensors, is_causal=case.is_causal
        )
        return (
            [result, *torch.autograd.grad(result, tensors, their_gradient)] if trains else [result]
        )

    return [ours, theirs]


def turn(function: Callable[[], Any]) -> float:
    """The median time of a few calls in a row."""
    wait_for_idle_workers()
    function()
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, help="1 is one query against a cache")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=jitdnn.get_num_threads())
    parser.add_argument("--turns", type=int, default=7, help="how often each takes a turn")
    parser.add_argument("--contiguous", action="store_true", help="give each head its own rows")
    options = parser.parse_args()
    jitdnn.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    print(f"Batch {options.batch}, {HEADS} heads of {FEATURES}, f32, {options.threads} threads")
    print("pass              queries  keys  causal  jitdnn ms  PyTorch ms  ratio")
    for name, trains in ("forward", False), ("forward+backward", True):
        ratios = []
        for case in cases(options.lengths or [*LENGTHS, 1]):
            jitdnn.cache_clear()  # Each case is then a layer's first, whatever came before it.
            both = contestants(case, arrays(case, options.batch, options.contiguous), trains)
            for found, expected in zip(*(function() for function in both), strict=True):
                np.testing.assert_allclose(found, expected.detach(), rtol=1e-4, atol=2e-5)
            turns = [[turn(function) for function in both] for _ in range(options.turns)]
            own, other = map(statistics.median, zip(*turns, strict=True))
            ratios.append(other / own)
            print(
                f"{name:17} {case.queries:7} {case.keys:5}  {'yes' if case.is_causal else 'no':6} "
                f"{own * 1e3:10.3f} {other * 1e3:11.3f} {ratios[-1]:6.2f}",
                flush=True,
            )
        mean = statistics.geometric_mean(ratios)
        print(f"{name}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
