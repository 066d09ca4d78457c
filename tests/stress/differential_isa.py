"""The instruction sets of the differential run, and `jitdnn` under those that only tests have.

python -m tests.stress.differential_isa wide bench --check ip mb3ic20oc5
"""

import os
import sys
from unittest import mock

from jitdnn import cli
from jitdnn.runtime import host
from tests import check

ISAS = tuple(dict.fromkeys((*check.DOT_ISAS, *check.ISAS)))


def using(isa):
    """A context in which `jitdnn.engine()` has this instruction set."""
    if isa in host.runnable_isas():
        return mock.patch.dict(os.environ, JITDNN_MAX_ISA=isa)
    return check.engine_for(isa)


def command_for(isa):
    """How a shell starts `jitdnn` with this instruction set."""
    if isa in host.runnable_isas():
        return f"JITDNN_MAX_ISA={isa} jitdnn"
    return f"python -m tests.stress.differential_isa {isa}"


def draw_isa(rng):
    """The sets that users run come twice as often as the imitations of AVX-512."""
    return rng.choice(ISAS + host.runnable_isas())


if __name__ == "__main__":
    with using(sys.argv[1]):
        sys.exit(cli.main(sys.argv[2:]))
