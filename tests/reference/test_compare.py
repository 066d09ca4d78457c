import pytest
from numpy import inf, nan

from jitdnn.reference.compare import relative_error


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([2, -8], [1, -8], 1 / 8),
        ([], [], 0),
        ([0], [0], 0),
        ([1], [0], inf),
        ([nan, 1], [1, 1], inf),
        ([1, 1], [nan, 1], inf),
        ([inf], [-inf], inf),
        ([nan, inf, 3], [nan, inf, 2], 1 / 2),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(actual, expected) == error


def test_shapes_do_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        relative_error([1], [1, 1])
