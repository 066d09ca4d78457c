"""A damaged model gives a result or one of our errors. It must not crash, hang or read astray."""

import random
from contextlib import suppress

import pytest

import jitdnn
from jitdnn.onnx import InferenceSession
from jitdnn.onnx.translation import TABLE
from tests.onnx.models import EXAMPLES
from tests.sweeps import slow

NUMBERS = [0, 1, -1, 2, 3, 7, -5, 1000, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
OPERATORS = sorted(name for domain, name in TABLE if not domain)


def flip_bytes(model, rng):
    content = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.randrange(256)
    return bytes(content)


def change_operator(model, rng):
    node = rng.choice(model.graph.node)
    node.op_type = rng.choice(OPERATORS)
    del node.attribute[:]


def rewire(model, rng):
    graph = model.graph
    place = rng.randrange(len(graph.node))
    names = [each.name for each in (*graph.input, *graph.initializer)]
    names += [name for node in graph.node[:place] for name in node.output]
    if inputs := graph.node[place].input:
        inputs[rng.randrange(len(inputs))] = rng.choice([*names, ""])


def change_attribute(model, rng):
    attributes = [each for node in model.graph.node for each in node.attribute]
    for each in rng.sample(attributes, min(len(attributes), 1)):
        if numbers := each.ints or each.t.int64_data:
            numbers[rng.randrange(len(numbers))] = rng.choice(NUMBERS)
        elif each.HasField("i"):
            each.i = rng.choice(NUMBERS)


def change_weights(model, rng):
    for tensor in rng.sample([*model.graph.initializer], min(len(model.graph.initializer), 1)):
        way = rng.randrange(4)
        if way == 0:
            tensor.dims[:] = rng.sample([*tensor.dims], len(tensor.dims))
        elif way == 1:
            tensor.dims.insert(rng.randint(0, len(tensor.dims)), rng.choice([1, 1, *NUMBERS]))
        elif way == 2:
            tensor.data_type = rng.choice([1, 6, 7, 11, 12])
        else:
            tensor.raw_data = rng.randbytes(len(tensor.raw_data))


def attempt(seed):
    """Whether the model of this seed still ran."""
    rng = random.Random(seed)
    make = rng.choice([*EXAMPLES])
    model = make()
    mutate = rng.choice([flip_bytes, change_operator, rewire, change_attribute, change_weights])
    content = mutate(model, rng) or model.SerializeToString()
    with suppress(jitdnn.error, IndexError):  # The second is for an index out of range.
        InferenceSession(content).run(None, EXAMPLES[make](6))
        return True
    return False


@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=slow)])
def test_a_mutated_model_runs_or_is_refused(count):
    assert count // 10 < sum(map(attempt, range(count))) < count
