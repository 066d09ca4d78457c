import sys

import numpy as np
import pytest

import jitdnn
from jitdnn.graph.tracer import active


def test_an_interrupt_as_a_trace_begins_leaves_none_active():
    def profiler(frame, event, function):
        if (event, frame.f_code.co_name) == ("c_return", "running") and function.__name__ == "set":
            raise KeyboardInterrupt

    double, x = jitdnn.jit(lambda x: x + x), np.ones(3, np.float32)
    sys.setprofile(profiler)
    try:
        with pytest.raises(KeyboardInterrupt):
            double(x)
    finally:
        sys.setprofile(None)
    assert double(x).tolist() == [2, 2, 2]
    assert active.get() is None


class TimeLimitError(Exception):
    pass


@pytest.mark.parametrize("timeout", [TimeoutError, TimeLimitError])
def test_a_timeout_while_tracing_with_symbols_reaches_the_caller(timeout):
    alarms = []

    @jitdnn.jit
    def double(x):
        if alarms:
            raise alarms.pop()
        return x + x

    double(np.ones(3, np.float32))
    alarms.append(timeout)
    with pytest.raises(timeout):
        double(np.ones(4, np.float32))
    assert double(np.ones(4, np.float32)).tolist() == [2, 2, 2, 2]
