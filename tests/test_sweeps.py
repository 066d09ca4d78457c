from itertools import combinations, product

import pytest

from tests.sweeps import covering


@pytest.mark.parametrize(("strength", "most"), [(1, 6), (2, 22)])
def test_a_few_cases_cover_a_sweep(strength, most):
    cases = list(product(range(3), range(2), range(3), range(6)))
    kept = [cases[place] for place in covering(cases, strength)]
    assert len(kept) <= most
    for parameters in combinations(range(4), strength):
        met, possible = ({tuple(case[i] for i in parameters) for case in x} for x in (kept, cases))
        assert met == possible
