"""Another checkout of jitdnn, kept warm in a child process."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from jitdnn.cli.errors import BadInputError, PeerError
from jitdnn.cli.peers.peer import Side
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.tuning import timing

PREFIX = "jitdnn="


class Checkout:
    """It holds one problem at a time, so a side is good until the next is made."""

    def __init__(self, name: str, uses_tuned: bool) -> None:
        self.name, self._uses_tuned = name, uses_tuned
        root = Path(os.path.expanduser(name.removeprefix(PREFIX))).resolve()
        if not (root / "jitdnn" / "__init__.py").is_file():
            raise BadInputError(f"--vs: {root} is no checkout of jitdnn: it has no jitdnn package")
        script = Path(__file__).with_name("checkout_child.py")
        self._child = subprocess.Popen(
            [sys.executable, "-P", script, root, timing.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        try:
            self.version = self._ask("version")
        except (PeerError, BadInputError) as failure:
            self.close()
            raise BadInputError(f"--vs: cannot load {root}: {failure}") from None

    def sides(self, problem: Problem, inputs: Arrays, threads: int) -> list[Side]:
        stated = problem.driver, problem.text, problem.settings.changed()
        implementation, plan, origin = self._ask(
            "prepare", *stated, inputs, threads, self._uses_tuned
        )
        has_sum = any(tensor.start for tensor in problem.outputs.values())
        side = Side(
            self.name,
            implementation,
            call=lambda: self._ask("outputs"),
            outputs=lambda: self._ask("outputs"),
            own_turn=lambda: self._ask("turn"),
            cpu_seconds=lambda: self._ask("cpu_seconds"),
            plan=plan,
            plan_origin=origin,
            is_checked=not has_sum or self._ask("varies_dst"),
        )
        return [side]

    def close(self) -> None:
        self._child.kill()
        with suppress(OSError), self._child:  # Leaving closes the pipes and waits.
            pass

    def _ask(self, *request: object) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        try:
            pickle.dump(request, self._child.stdin)
            self._child.stdin.flush()
            failure, answer = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise BadInputError(f"the process that runs {self.name} has ended") from None
        if failure:
            raise (PeerError if request[0] == "prepare" else BadInputError)(failure)
        return answer
