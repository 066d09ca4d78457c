"""The script at the far end of a `Checkout`: `checkout_child.py ROOT TIMING_FILE`.

Here `jitdnn` is the other checkout, which may be older, so this uses little of it. The timing code
is the parent's, so that both sides are measured alike.
"""

import os
import pickle
import runpy
import signal
import sys
import time
from contextlib import suppress
from typing import Any


class Server:
    def __init__(self, timing_file: str) -> None:
        self._timing = runpy.run_path(timing_file)

    def version(self) -> str:
        import jitdnn

        return jitdnn.__version__

    def prepare(
        self, driver: str, text: str, settings: Any, values: Any, threads: int, uses_tuned: bool
    ) -> tuple[str, Any, Any]:
        import jitdnn
        from jitdnn.cli.drivers import DRIVERS
        from jitdnn.cli.measure.own_side import own_side
        from jitdnn.cli.problems.options import Settings

        jitdnn.set_num_threads(threads)
        problem = DRIVERS[driver](text, Settings(**settings))
        pd, plan, origin = problem.primitive_desc(jitdnn.engine()), None, None
        if hasattr(pd, "plan"):
            from jitdnn.cli.problems.plans import origin_of

            pd = pd if uses_tuned else type(pd)(pd, plan={})
            plan, origin = dict(pd.plan), origin_of(pd)
        inputs = {
            name: tensor.array(values[name])
            for reader in filter(None, (problem.forward_pass, problem))
            for name, tensor in reader.inputs.items()
        }
        self._side = own_side(problem, problem.primitive(pd), inputs)
        return self._side.implementation, plan, origin

    def varies_dst(self) -> bool:
        """An older checkout starts a sum post-op from a constant, so its results are others."""
        from jitdnn.cli.problems.tensor import Tensor

        return hasattr(Tensor, "initial_values")

    def outputs(self) -> Any:
        return self._side.outputs()

    def cpu_seconds(self) -> float:
        return time.process_time()

    def turn(self) -> Any:
        seconds = self._timing["turn_of"](self._side.call)()
        self._timing["wait_for_idle_workers"]()  # The parent cannot see ours spin.
        return seconds


def serve(root: str, timing_file: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    sys.path.insert(0, root)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the checkout prints must stay out of the answers.
    server = Server(timing_file)
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, *arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = "", getattr(server, method)(*arguments)
            except Exception as failure:
                answer = f"{type(failure).__name__}: {failure}", None
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
