"""Compares a function under `torch.compile(backend="jitdnn")` with eager PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(model, fullgraph=False, dynamic=None, **options):
    options = {"fallback": False, **options}
    return torch.compile(
        model, backend="jitdnn", fullgraph=fullgraph, dynamic=dynamic, options=options
    )


def as_eager(f, *inputs, **options):
    """Equal results and inputs afterwards, with equal strides, which share memory alike."""
    outcomes, owners = [], []
    for each in compiled(f, fullgraph=True, **options), f:
        own = copy.deepcopy(inputs)
        torch.manual_seed(1)
        with torch.no_grad():
            outcomes.append(torch.utils._pytree.tree_leaves([each(*own), own]))
        storages = [x.untyped_storage()._cdata for x in outcomes[-1]]
        owners.append([*map(storages.index, storages)])
    torch.testing.assert_close(*outcomes, check_stride=True, equal_nan=True, atol=1e-5, rtol=1e-4)
    assert owners[0] == owners[1]


def trains_as_eager(f, *inputs, **options):
    """Equal results, and equal gradients of all inputs."""
    outcomes = []
    for each in compiled(f, **options), f:
        own = [x.clone().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        results = torch.utils._pytree.tree_leaves(each(*own))
        sum(y.square().sum() for y in results).backward()
        outcomes.append((results, [x.grad for x in own]))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-3)
