"""A server that starts on a warmed-up folder compiles nothing under torch.compile."""

import os
import subprocess
import sys

import pytest

from tests.sweeps import slow

pytestmark = slow
pytest.importorskip("torch")
pytest.importorskip("transformers")

SETUP = """
import torch, transformers, jitdnn

torch.manual_seed(0)
config = transformers.BertConfig(
    hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=99
)
model = transformers.BertModel(config).train({trains})
fast = torch.compile(model, backend="jitdnn", dynamic=True, options=dict(freeze=not {trains}))
torch.set_grad_enabled({trains})

def call(length):
    result = fast(torch.randint(99, (1, length)))[0]
    if {trains}:
        result.square().sum().backward()
"""
WARM_UP = "jitdnn.warm_up(call, range(9, 33))"
SERVE = """
for length in 20, 9, 32, 17, 23, 12:
    call(length)
assert jitdnn.cache_info().compiles == 0, jitdnn.cache_info()
"""


@pytest.mark.parametrize("trains", [False, True])
def test_the_second_process_compiles_nothing(tmp_path, trains):
    environment = {**os.environ, "JITDNN_CACHE_DIR": str(tmp_path / "cache")}
    for script in WARM_UP, SERVE:
        command = [sys.executable, "-c", SETUP.format(trains=trains) + script]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
