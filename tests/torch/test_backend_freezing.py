"""Frozen weights under `torch.compile`: which changes are seen, and when they are freed."""

import gc
import weakref

import numpy as np
import pytest

import jitdnn
from jitdnn.graph import constants
from tests.sweeps import slow
from tests.torch.backend import compiled, fresh_compiler  # noqa: F401
from tests.torch.test_backend_semantics import assert_close, nn, small, torch

freezing = pytest.importorskip("jitdnn.torch.backend.freezing")
unchanged = pytest.importorskip("jitdnn.torch.backend.unchanged")


@torch.no_grad()
def test_freezing_sees_replaced_and_updated_parameters():
    model, x = small().eval(), torch.randn(4, 6)
    fast = compiled(model, freeze=True)
    changes = (
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(6, 6))),
        lambda: setattr(model[0].bias, "data", torch.randn(6)),
        lambda: model[0].weight[2].mul_(3),
        lambda: model[1].running_mean.add_(1),
        lambda: model.load_state_dict(small().state_dict(), assign=True),
    )
    for change in changes:
        fast(x)
        change()
        assert_close(fast(x), model(x))


@torch.no_grad()
def test_freezing_sees_new_data_at_an_old_address():
    """An allocator brings that about when a model goes to another type and back."""
    model, x, memory = nn.Linear(2, 2), torch.ones(1, 2), np.ones((2, 2), np.float32)
    fast = compiled(model, freeze=True)
    for _ in range(2):
        model.weight.data = torch.from_numpy(memory)
        assert_close(fast(x), model(x))
        model.weight.data = model.weight.double()
        memory += 1


@torch.no_grad()
def test_weights_are_checked_natively_though_the_first_call_ran_under_a_mode(monkeypatch):
    model, x = nn.Linear(2, 2), torch.ones(3, 2)
    fast = compiled(model, freeze=True, dynamic=True)
    unchanged._same.cache_clear()
    fast(x)
    monkeypatch.delattr(freezing, "_stamp")
    assert_close(fast(x), model(x))


@pytest.mark.parametrize("fused", [False, True])
@slow
def test_freezing_sees_training_in_between(fused):
    model, x = small(), torch.randn(4, 6)
    fast, optimizer = (
        compiled(model, freeze=True),
        torch.optim.Adam(model.parameters(), 0.1, fused=fused),
    )
    for change in [lambda: fast.train()(x).square().sum().backward(), optimizer.step] * 2:
        change()
        with torch.no_grad():
            assert_close(fast.eval()(x), model(x))


@torch.no_grad()
@slow
def test_without_freezing_every_write_is_seen():
    model, x = small().eval(), torch.randn(4, 6)
    fast = compiled(model)
    fast(x)
    model[0].weight.detach().numpy()[...] = 1
    model[1].running_var.data.fill_(3)
    assert_close(fast(x), model(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(2, 3))

    def forward(self, x):
        self.total[1] += x
        return self.total * 2


@torch.no_grad()
@slow
def test_a_buffer_that_the_model_updates_is_not_frozen():
    fast, stock, x = compiled(Counting(), freeze=True), Counting(), torch.randn(3)
    assert_close(fast(x), stock(x))
    compiles = jitdnn.cache_info().compiles
    assert_close([fast(x), fast(x)], [stock(x), stock(x)])
    assert jitdnn.cache_info().compiles == compiles


@torch.inference_mode()
def test_a_buffer_with_no_version_counter_is_not_frozen():
    model = nn.BatchNorm1d(2, eps=1).eval()
    fast, x = compiled(model, freeze=True), torch.zeros(1, 2)
    for mean in 2, 4:
        model.running_mean.fill_(mean)
        model.running_var.fill_(3)
        assert_close(fast(x), x - mean / 2)


@torch.no_grad()
def test_frozen_weights_are_released_with_their_model():
    def living():
        gc.collect()
        return set(constants._living)

    before, model = living(), nn.Sequential(nn.Linear(40, 40))
    compiled(model, freeze=True)(torch.randn(4, 40))
    weight, first = weakref.ref(model[0].weight), living() - before
    model[0].weight.mul_(2)
    model[0].bias.mul_(2)
    compiled(model, freeze=True)(torch.randn(4, 40))
    assert first
    assert not first & living()
    del model
    assert living() <= before
    assert weight() is None
