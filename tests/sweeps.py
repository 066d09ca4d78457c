"""Marks for tests that are slow or have many cases. Only `--stress` runs them all."""

import random
from itertools import combinations

import pytest
from hypothesis import settings

# Every two values of two parameters meet in some case.
pairwise = pytest.mark.sweep(2)
# Every value of every parameter is in some case.
each_value = pytest.mark.sweep(1)
# No case runs without `--stress`.
slow = pytest.mark.skipif("not config.getoption('--stress')", reason="runs with --stress")


def examples(count):
    """So many random cases, where the profile's default is 100. `--stress` raises both."""
    return settings(max_examples=count * settings.default.max_examples // 100)


def covering(cases, strength):
    """The places of a few of these tuples, in which any `strength` values meet that do in any."""
    unmet = {
        place: set(combinations(enumerate(case), strength)) for place, case in enumerate(cases)
    }
    # Taken in order, ties would favour the first value of each parameter.
    order, chosen = random.Random(0).sample(list(unmet), len(unmet)), set()
    while any(unmet.values()):
        chosen.add(best := max(order, key=lambda place: len(unmet[place])))
        unmet = {place: own - unmet[best] for place, own in unmet.items()}
    return chosen


def spare_cases(items):
    """Those of the marked tests that a run without `--stress` leaves out."""
    sweeps, spare = {}, set()
    for item in items:
        if mark := item.get_closest_marker("sweep"):
            sweeps.setdefault((item.function, *mark.args), []).append(item)
    for (_, strength), cases in sweeps.items():
        kept = covering(
            [tuple(map(repr, case.callspec.params.values())) for case in cases], strength
        )
        spare.update(case for place, case in enumerate(cases) if place not in kept)
    return spare
