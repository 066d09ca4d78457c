"""Inference skips AOT autograd's wrappers only where they have nothing to do."""

import pytest

torch = pytest.importorskip("torch")

from jitdnn.torch.backend import compile_graph  # noqa: E402


def changes_its_input(x):
    return x.mul_(2) + 1


def changes_the_mode(x):
    torch.set_grad_enabled(True)
    return x + 1


@pytest.mark.parametrize(
    ("function", "is_bypassed"),
    [
        (lambda x: x + 1, True),
        (changes_its_input, False),
        (lambda x: (x + 1, x[0])[1], False),
        (changes_the_mode, False),
    ],
)
def test_a_call_has_the_effects_of_an_eager_one(function, is_bypassed):
    made = []

    def backend(module, inputs):
        made.append(compile_graph(module, inputs))
        return made[-1]

    def outcome(run):
        with torch.no_grad():
            x = torch.arange(6.0).reshape(2, 3).clone()
            y = run(x)
            return y.tolist(), x.tolist(), x._version > 0, y._base is x, torch.is_grad_enabled()

    assert outcome(torch.compile(function, backend=backend)) == outcome(function)
    assert isinstance(getattr(made[0], "__self__", None), torch.fx.GraphModule) == is_bypassed
    assert torch._dynamo.config.record_runtime_overhead


def repeated(function, x):
    """Without Dynamo's guards, and called often enough to know its layouts again."""
    made = []

    def backend(module, inputs):
        made.append(compile_graph(module, inputs))
        return made[-1]

    with torch.no_grad():
        compiled = torch.compile(function, backend=backend, dynamic=False)
        for _ in range(3):
            compiled(x)
    return made[0]


def test_a_repeated_call_still_sees_how_its_tensors_differ():
    x = torch.arange(9.0).reshape(3, 3)
    for other in x.T, x._neg_view(), torch.arange(12.0)[3:].view(3, 3), x[:1].expand(3, 3):
        assert torch.equal(repeated(lambda x: x + 1, x)(other)[0], other + 1)


def test_calls_may_repeat_with_no_tensor_a_scalar_or_an_empty_one():
    compiled = torch.compile(lambda x: (torch.arange(3) + 1, x), backend=compile_graph)
    for _ in range(4):
        assert compiled(1)[0].tolist() == [1, 2, 3]
    for x in torch.tensor(2.0), torch.ones(0, 3):
        assert torch.equal(repeated(lambda x: x + 1, x)(x)[0], x + 1)


@pytest.mark.parametrize("size", [0, 44])
def test_a_repeated_call_still_refuses_a_shrunk_storage(size):
    x = torch.arange(12.0)[3:].view(3, 3)
    run = repeated(lambda x: x + 1, x)
    x.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        run(x)
