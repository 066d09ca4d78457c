"""What `make_quantized.py` stored. If these fail, mend the code, not the files."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import jitdnn
from tests.stored import make_quantized

FOLDER = Path(__file__).with_name("quantized_1")


def test_weights_keep_their_values():
    stored = pickle.loads((FOLDER / "weights.pickle").read_bytes())
    assert [(each.bits, each.group_size) for each, _ in stored] == [(8, 80), (4, 10), (4, 16)]
    for weight, real in stored:
        np.testing.assert_array_equal(weight.dequantize(), real)


def test_a_later_version_is_refused():
    restore, (version, *state) = jitdnn.ops.quantize(np.ones((2, 8), np.float32)).__reduce__()
    with pytest.raises(jitdnn.InvalidArgumentsError, match=f"format version {version + 1}"):
        restore(version + 1, *state)


def test_a_model_or_a_state_of_a_later_version_is_refused():
    pytest.importorskip("torch")
    layer = make_quantized.model(seed=0)[0]
    state = layer.state_dict()
    state["format"][0] += 1
    with pytest.raises(jitdnn.InvalidArgumentsError, match="format version 2"):
        layer.load_state_dict(state)
    with pytest.raises(jitdnn.InvalidArgumentsError, match="format version 2"):
        layer.__setstate__(layer.__getstate__() | {"_format_version": 2})


def test_a_model_and_its_state_keep_their_values():
    torch = pytest.importorskip("torch")
    (state, real), other = torch.load(FOLDER / "state.pt"), make_quantized.model(seed=1)
    other.load_state_dict(state)
    for layers in other, torch.load(FOLDER / "model.pt", weights_only=False):
        torch.testing.assert_close([each.weight for each in layers], real, rtol=0, atol=0)
