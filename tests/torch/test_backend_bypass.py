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
    assert made[0].__module__.startswith("jitdnn") == is_bypassed
