"""The native check on frozen tensors sees all that PyTorch's own counters and addresses show."""

import pytest

torch = pytest.importorskip("torch")

from jitdnn.torch import private  # noqa: E402
from jitdnn.torch.backend import unchanged  # noqa: E402


@pytest.fixture
def weights():
    with torch.inference_mode():
        unversioned = torch.ones(4)
    return torch.nn.Parameter(torch.ones(4), False), unversioned, torch.ones(8)[2:6]


def give_other_memory(x):
    x.data = torch.ones(4)


def move_in_its_storage(x):
    x.data = x.as_strided((4,), (1,), 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.add_(1),
        lambda x: x[:1].zero_(),
        lambda x: x.untyped_storage().resize_(0),
        lambda x: x.share_memory_(),
        give_other_memory,
        move_in_its_storage,
    ],
)
def test_a_change_is_seen(weights, change):
    check = unchanged.check_for(weights)
    assert check(weights)
    change(weights[-1])
    assert not check(weights)


def test_an_alias_is_another_tensor(weights):
    assert not unchanged.check_for(weights)((weights[0].detach(), *weights[1:]))


@pytest.mark.parametrize("name", ["_IMPL", "_STORAGE", "_COUNTER"])
def test_fields_that_lie_elsewhere_are_not_followed(monkeypatch, name):
    monkeypatch.setattr(private, name, getattr(private, name) + 8)
    assert unchanged._same.__wrapped__() is None
