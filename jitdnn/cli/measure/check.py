"""What `--check` does: give every side the same inputs, and judge its outputs."""

import numpy as np

from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.reference.compare import error_of, is_rounded_to_nearest
from jitdnn.tuning.trial import allowance


def random_inputs(problem: Problem) -> Arrays:
    """A backward pass also gets the inputs of its forward pass."""
    rng, inputs = np.random.default_rng(0), {}
    forward = problem.forward_pass or problem
    for name, tensor in (forward.inputs | problem.inputs).items():
        reader = problem if name in problem.inputs else forward
        inputs[name] = tensor.array(reader.random_values(name, rng))
    return inputs


def judge(
    problem: Problem, implementation: str, actual: Arrays, expected: Arrays
) -> tuple[float, float]:
    """The largest error among the outputs, and its limit."""
    error = max(error_of(actual[name], expected[name]) for name in problem.outputs)
    limit = allowance(implementation, problem.result_type, problem.tolerance)
    # An integer's one step is for rounding at a half. It must not hide a zero point of 1.
    if all(is_rounded_to_nearest(actual[name], expected[name]) for name in problem.outputs):
        return error, limit
    return error, 0.0
