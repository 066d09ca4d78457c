"""Train a converted model in two processes under DistributedDataParallel.

Each process takes half of every batch, and checks the averaged gradients against those of a stock
model that takes all of it.
"""

import argparse
import copy
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import extras  # noqa: F401
import torch
from torch import distributed, nn
from torch.nn.functional import cross_entropy

import jitdnn.torch

PROCESSES, BATCH = 2, 32


def train(rank: int, rendezvous: str, steps: int) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // PROCESSES))
    distributed.init_process_group(
        "gloo", rendezvous, timedelta(minutes=2), world_size=PROCESSES, rank=rank
    )
    torch.manual_seed(0)
    single = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 6 * 6, 4))
    model = nn.parallel.DistributedDataParallel(jitdnn.torch.convert(copy.deepcopy(single)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    patterns = torch.randn(4, 16, 8, 8)

    for step in range(steps):
        labels = torch.randint(len(patterns), (BATCH,))
        images = patterns[labels] + torch.randn(BATCH, 16, 8, 8)
        optimizer.zero_grad()
        cross_entropy(
            model(images.chunk(PROCESSES)[rank]), labels.chunk(PROCESSES)[rank]
        ).backward()

        single.load_state_dict(model.module.state_dict())
        loss = cross_entropy(single(images), labels)
        expected = torch.autograd.grad(loss, list(single.parameters()))
        found = tuple(parameter.grad for parameter in model.parameters())
        torch.testing.assert_close(found, expected)
        optimizer.step()
        if rank == 0:
            difference = max((a - b).abs().max() for a, b in zip(found, expected, strict=True))
            print(f"step {step}: loss {loss.item():.3f}, gradients differ by {difference:.1e}")
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    steps = parser.parse_args().steps

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"  # loopback
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder, "rendezvous").as_uri(), steps), PROCESSES)


if __name__ == "__main__":
    main()
