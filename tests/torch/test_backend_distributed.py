"""A compiled model under DistributedDataParallel, with its processes on this machine."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import pytest

from tests.sweeps import slow
from tests.torch.backend import compiled, fresh_compiler  # noqa: F401

torch = pytest.importorskip("torch")
nn, distributed = torch.nn, torch.distributed
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def train(rank, rendezvous):
    """The buckets are so small that Dynamo cuts the graph, to overlap the reductions with it."""
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", rendezvous, timedelta(minutes=2), world_size=2, rank=rank
    )
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Flatten(), nn.Linear(256, 1200)
    stock = nn.Sequential(*layers, nn.Tanh(), nn.Linear(1200, 300))

    def parallel(model):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    outside, inside = (copy.deepcopy(stock) for _ in range(2))
    models = parallel(stock), compiled(parallel(outside)), parallel(compiled(inside))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in models]
    torch.manual_seed(rank)
    for x in torch.randn(3, 4, 3, 6, 6):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        for model in outside, inside:
            torch.testing.assert_close(model.state_dict(), stock.state_dict())
            gradients = ([p.grad for p in each.parameters()] for each in (model, stock))
            torch.testing.assert_close(*gradients)
    distributed.destroy_process_group()


@slow
@pytest.mark.skipif(not distributed.is_available(), reason="PyTorch was built without gloo")
def test_two_processes_train_as_eager_ones_do(tmp_path, pytestconfig):
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
    command = [sys.executable, "-m", "tests.torch.test_backend_distributed"]
    rendezvous, root = (tmp_path / "rendezvous").as_uri(), pytestconfig.rootpath
    processes = [
        subprocess.Popen([*command, rank, rendezvous], cwd=root, env=loopback) for rank in "01"
    ]
    assert [each.wait() for each in processes] == [0, 0]


@pytest.mark.skipif(not distributed.is_available(), reason="PyTorch was built without gloo")
def test_converted_layers_are_compiled_as_stock_ones(tmp_path, monkeypatch):
    stock, x = nn.Linear(2, 2), torch.ones(1, 2)
    model = pytest.importorskip("jitdnn.torch").convert(copy.deepcopy(stock))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    distributed.init_process_group("gloo", (tmp_path / "rendezvous").as_uri(), world_size=1, rank=0)
    try:
        torch.testing.assert_close(
            compiled(nn.parallel.DistributedDataParallel(model))(x), stock(x)
        )
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    train(int(sys.argv[1]), sys.argv[2])
