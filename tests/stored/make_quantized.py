"""Makes the files of one version of the quantized format: `python make_quantized.py FOLDER`."""

import pickle
import sys
from pathlib import Path

import numpy as np

from jitdnn import ops

SETTINGS = (
    {"bits": 8},
    {"bits": 4, "group_size": 10, "zero_points": True},
    {"bits": 4, "group_size": 16, "quantize_activations": True},
)


def model(seed):
    import torch

    from jitdnn.torch import quantize

    torch.manual_seed(seed)
    return torch.nn.ModuleList(quantize(torch.nn.Linear(80, 18), **each) for each in SETTINGS)


if __name__ == "__main__":
    import torch

    folder, layers = Path(sys.argv[1]), model(seed=0)
    values = np.random.default_rng(0).standard_normal((18, 80), np.float32)
    weights = [ops.quantize(values, **each) for each in SETTINGS]
    stored = [(each, each.dequantize()) for each in weights]
    (folder / "weights.pickle").write_bytes(pickle.dumps(stored))
    torch.save(layers, folder / "model.pt")
    torch.save((layers.state_dict(), [each.weight for each in layers]), folder / "state.pt")
