"""What `make_layouts.py` stored. If this fails, mend the code, not the files."""

import gzip
import pickle
from pathlib import Path

import pytest

from tests.stored.make_layouts import layouts

FILES = sorted(Path(__file__).parent.glob("*/layouts.pickle.gz"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.parent.name)
def test_a_pickled_descriptor_still_takes_the_tensors_that_were_stored_with_it(path):
    stored = pickle.loads(gzip.decompress(path.read_bytes()))
    assert len(stored) == 136
    assert [(pd, chosen) for pd, chosen in stored if layouts(pd) != chosen] == []
