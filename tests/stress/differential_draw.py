"""From a seed and a number to a problem of the differential run, with its plan."""

import random
from contextlib import suppress
from dataclasses import replace

import jitdnn
from jitdnn.cli.errors import PlanError
from tests.check import general_kernels, threads
from tests.stress.differential_case import Case
from tests.stress.differential_isa import draw_isa, using
from tests.stress.differential_operators import AttentionCase, QuantizedCase
from tests.stress.differential_problems import KINDS
from tests.stress.differential_runs import THREADS

OPERATORS = {"attention": AttentionCase, "quantized_linear": QuantizedCase}
SHARES = {kind: share for kind, (_, share) in KINDS.items()} | dict.fromkeys(OPERATORS, 3)
# A small problem is cut into several blocks only by values far below the planner's.
SMALL_VALUES = {"room": (1, 2, 4, 8), "depth": (16, 32, 64)}


class Draw:
    def __init__(self, seed, number):
        self.seed, self.number, self._rng = seed, number, random.Random(f"{seed} {number}")
        [self.kind] = self._rng.choices(list(SHARES), list(SHARES.values()))
        self.isa = draw_isa(self._rng)

    def case(self):
        return OPERATORS.get(self.kind, Case).draw(self.kind, self.isa, self._rng)

    def with_random_plan(self, case):
        """Forces up to four fields, each to a value that the planner allows given the others."""
        rng = self._rng
        with using(case.isa):
            lowered = case.lowered()
            for _ in range(rng.choice((0, 0, 1, 2, 3, 4)) if case.takes_plan else 0):
                offers = {field: _offers(field, each) for field, each in lowered.choices.items()}
                if fields := [
                    field for field in offers if offers[field] and field not in case.plan
                ]:
                    [field] = rng.choices(fields, [len(offers[each]) for each in fields])
                    wish = replace(case, plan=case.plan | {field: rng.choice(offers[field])})
                    with suppress(PlanError, jitdnn.error):
                        lowered, case = wish.lowered(), wish
        return case


def _offers(field, choice):
    return SMALL_VALUES.get(field.rstrip("0123456789"), ()) * 2 + choice.alternatives


def features_of(case):
    with using(case.isa):
        found = case.features() | {"negative strides": case.steps, "forced plan": case.plan}
        with general_kernels():
            found["general kernel"] = not case.plan and case.lowered().sizes
    return tuple(feature for feature, is_present in found.items() if is_present)


def fault_of(case):
    """What is wrong with the results, or nothing."""
    with using(case.isa), threads(THREADS):
        return case.fault()
