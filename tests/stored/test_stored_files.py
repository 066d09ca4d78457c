"""What a release stored, by `make.py` and `make_version_2.py`.

If these fail, mend the code, not the files.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from jitdnn import InvalidArgumentsError, engine, ops
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.problems.options import Settings
from tests.stored import make, make_version_2

FOLDER = Path(__file__).with_name("615b373")
VERSION_2 = Path(__file__).with_name("version_2")


@pytest.mark.parametrize(("folder", "count"), [(FOLDER, 40), (VERSION_2, 8)])
def test_every_kind_of_primitive_keeps_its_key_and_its_values(folder, count):
    stored = pickle.loads((folder / "primitives.pickle").read_bytes())
    assert len(stored) == count
    for primitive, cache_key, outputs in stored:
        assert primitive.get_primitive_desc().cache_key == cache_key, primitive
        found = make.outputs(primitive)
        assert list(found) == list(outputs)
        for key, expected in outputs.items():
            np.testing.assert_allclose(found[key], expected, 1e-4, 1e-5, err_msg=repr(primitive))


def test_a_matmul_with_run_time_rows_and_its_weights_of_four_bits():
    primitive, arguments, expected = pickle.loads((VERSION_2 / "matmul.pickle").read_bytes())
    np.testing.assert_allclose(make_version_2.product(primitive, arguments), expected, 1e-4, 1e-4)


def test_a_later_version_is_refused():
    pd = next(make_version_2.primitives()).get_primitive_desc()
    later = pd.__getstate__() | {"version": 3}
    with pytest.raises(InvalidArgumentsError, match="later release"):
        object.__new__(type(pd)).__setstate__(later)


def test_packed_weights_and_a_function():
    packed, function = pickle.loads((FOLDER / "ops.pickle").read_bytes())
    x = make.numbers(2, 6)
    np.testing.assert_allclose(ops.linear(x, packed), x @ make.numbers(3, 6).T, 1e-5)
    assert function is ops.elu


@pytest.mark.parametrize("folder", [FOLDER, VERSION_2])
def test_every_function_is_found_where_it_was(folder):
    stored = pickle.loads((folder / "functions.pickle").read_bytes())
    assert stored.items() <= make.functions().items()


def test_ops_look_for_the_same_tuning_records():
    assert set(make.record_keys()) >= set(json.loads((FOLDER / "record_keys.json").read_text()))


def test_a_converted_model():
    torch = pytest.importorskip("torch")
    model, expected = torch.load(FOLDER / "model.pt", weights_only=False)
    assert [type(layer) for layer in model] == [type(layer) for layer in make.model()]
    torch.testing.assert_close(model(torch.from_numpy(make.numbers(2, 4, 6)))[0], expected)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_converted_layer_of_each_class():
    torch = pytest.importorskip("torch")
    layers, shapes, results = torch.load(VERSION_2 / "layers.pt", weights_only=False)
    assert list(map(type, layers)) == list(map(type, make_version_2.layers()[0]))
    for layer, shape, expected in zip(layers, shapes, results, strict=True):
        np.testing.assert_allclose(make_version_2.first_result(layer, shape), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("folder", [FOLDER, VERSION_2])
def test_saved_graphs_find_their_operators(folder):
    torch = pytest.importorskip("torch")
    make.model()
    for line in (folder / "schemas.txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        schema = getattr(torch.ops.jitdnn, old.name.partition("::")[2]).default._schema
        assert schema.is_backward_compatible_with(old)


@pytest.mark.parametrize(
    ("driver", "sizes", "dtype", "key"),
    [
        ("ip", "mb5ic70oc9", "u8", "7904001449b20083"),
        ("conv", "g2mb2ic10oc14ih7kh3ph1", "u8:s8:f32", "05a79367fd53f69d"),
        ("deconv", "mb2ic10oc1ih7kh3ph1", "s8", "52c5d11f90836f5c"),
        ("matmul", "3x5x16:1x16x7", "u8", "b7ed0fc3bddc814b"),
    ],
)
def test_the_command_line_looks_for_the_same_int8_records(driver, sizes, dtype, key):
    problem = DRIVERS[driver](sizes, Settings(dtype=dtype))
    assert problem.primitive_desc(engine()).cache_key.startswith(key)
