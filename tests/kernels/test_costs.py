"""Planners only count, so every estimate and every choice follows the Target's rates."""

from dataclasses import asdict, replace
from functools import partial

import pytest

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.target import TARGETS, Rates
from jitdnn.codegen.view import scratch
from jitdnn.core.choices import Choices
from jitdnn.core.data_types import data_type
from jitdnn.core.enums import algorithm, rnn_direction
from jitdnn.kernels.convolution.direct_planner import plan_direct
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.weight_gradient_planner import plan_weight_gradient
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.convolution.winograd.planner import plan_winograd
from jitdnn.kernels.product.planner import plan_product
from jitdnn.kernels.recurrence.cells import Cell
from jitdnn.kernels.recurrence.network import Network
from jitdnn.kernels.recurrence.step_planner import plan_recurrence
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.stencil import planner as stencil
from jitdnn.kernels.stencil.step import Combine
from jitdnn.kernels.stencil.window import Window as PoolWindow

AVX2, F32, BF16 = TARGETS["avx2"], data_type.f32, data_type.bf16


def product(schedule, m=24, dtype=F32):
    a, b = scratch("a", dtype, {"m": m, "k": 4096}), scratch("b", dtype, {"n": 40, "k": 4096})
    plan_product(schedule, a, b, scratch("c", F32, {"m": m, "n": 40}), Epilogue(), axes="mnk")


def convolution(schedule, planner, stride=1, channels=(2, 24, 40)):
    """A 3 x 3 layer with channels first. With a stride it is transposed."""
    groups, inputs, outputs = channels
    windows = [Window(name, 28, 28 // stride, 3, stride, 1, 1) for name in "hw"]
    if stride > 1:
        windows = [w.transpose() for w in windows]
    side, images = windows[0].inputs, {"batch": 4, "group": groups}
    src = scratch("src", F32, {**images, "input": inputs, "h": side, "w": side})
    dst = scratch("dst", F32, {**images, "output": outputs, "h": 28, "w": 28})
    sizes = {"group": groups, "output": outputs, "input": inputs, "h_tap": 3, "w_tap": 3}
    weights = scratch("weights", F32, sizes)
    planner(schedule, Layer(tuple(windows), src, weights, dst, None, Epilogue()))


def recurrence(schedule):
    network = Network(Cell(algorithm.vanilla_lstm), rnn_direction.unidirectional, 1, 64, 64)
    sizes = {"direction": 1, "time": 5, "batch": 2, "slot": 6, "unit": 64}
    weights = scratch("weights", BF16, {"direction": 1, "term": 64, "gate": 4, "unit": 64})
    plan_recurrence(schedule, network, scratch("records", F32, sizes), weights, None)


def pooling(schedule):
    source = scratch("source", F32, {"batch": 2, "channel": 16, "w": 8})
    result = scratch("result", F32, {"batch": 2, "channel": 16, "w": 4})
    reads = PoolWindow("w", 8, 4, 2, 2, 1, 0, 1)
    stencil.plan(schedule, Combine.MAX, source, result, [reads])


PROBLEMS = {
    "product": product,
    "narrow_product": partial(product, dtype=BF16),
    "direct": partial(convolution, planner=plan_direct),
    "transposed": partial(convolution, planner=plan_direct, stride=2),
    "weight_gradient": partial(convolution, planner=plan_weight_gradient),
    "winograd": partial(convolution, planner=partial(plan_winograd, is_gradient=False)),
    "winograd_gradient": partial(convolution, planner=partial(plan_winograd, is_gradient=True)),
    "recurrence": recurrence,
    "pooling": pooling,
}


def planned(problem, rates=AVX2.rates, **forced):
    schedule = Schedule(replace(AVX2, rates=rates), Choices(forced))
    problem(schedule)
    return schedule


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_a_core_twice_as_fast_halves_the_estimate_of_every_form(problem):
    """A price that a planner held for itself would stay the same."""
    rates = asdict(AVX2.rates).items()
    faster = Rates(**{name: n / 2 if name.endswith("latency") else n * 2 for name, n in rates})
    plans = [{}]
    for field, choice in planned(problem).choose.made.items():
        if field in ("form", "shares"):
            plans += [{field: other} for other in choice.alternatives]
    for plan in plans:
        slow, fast = planned(problem, **plan), planned(problem, faster, **plan)
        assert slow.cycles == 2 * fast.cycles > 0
        assert slow.choose.made == fast.choose.made


def test_slow_shuffles_make_a_convolution_avoid_transposing_its_channels():
    problem = partial(convolution, planner=plan_direct, channels=(1, 64, 64))
    assert planned(problem).choose.made["form"].value.startswith("outputs")
    slow = replace(AVX2.rates, shuffles=1 / 16)
    assert planned(problem, slow).choose.made["form"].value.startswith("pixels")


def test_rates_are_no_part_of_a_kernels_key():
    assert repr(replace(AVX2, rates=replace(AVX2.rates, loads=3))) == repr(AVX2)
