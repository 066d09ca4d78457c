"""Each limit of docs/runtime.md admits its value and refuses the next."""

from pathlib import Path
from unittest import mock

import pytest

import jitdnn
from jitdnn import memory
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.selection import batch
from jitdnn.core.post_ops import MOST_POST_OPS
from jitdnn.core.tags import MAX_RANK
from jitdnn.core.tracing import MOST_OPERATIONS
from jitdnn.runtime.settings import MAX_THREADS
from tests.check import threads


def chain_of(length):
    chain = jitdnn.post_ops()
    for _ in range(length):
        chain.append_sum()


def formula_of(length):
    def negations(x):
        for _ in range(length - 1):
            x = -x
        return x

    jitdnn.post_ops().append_function(negations)


def use_threads(count):
    with threads(count):
        assert jitdnn.get_num_threads() == count


def read(top, **others):
    """Reads batch files for a driver that fails if any problem is made."""
    for name, text in {"top": top, **others}.items():
        Path(name).write_text(text)
    batch.Reader(mock.Mock(side_effect=AssertionError), {}).add_file("top")


def nest(depth):
    files = {f"f{level}": f"--batch=f{level + 1}" for level in range(2, depth)}
    read("--batch=f2", **files, **{f"f{depth}": ""})


def expand_to(count):
    values = ",".join(map(str, range(500)))
    many, few = divmod(count, 500)
    read(f"--mb={values} {'ic1oc1 ' * many} --reset {'ic1oc1 ' * few}")


LIMITS = {
    "Rank": (MAX_RANK, lambda rank: memory.desc([1] * rank, "f32")),
    "Post-ops in a chain": (MOST_POST_OPS, chain_of),
    "Operations in an elementwise function": (MOST_OPERATIONS, formula_of),
    "Threads": (MAX_THREADS, use_threads),
    "Bytes of batch files": (batch.MAX_BYTES, lambda size: read("#" * size)),
    "Characters in a word": (batch.MAX_WORD, lambda size: read("a\\\n" * size)),
    "Nesting of batch files": (batch.MAX_NESTING, nest),
    "Batch files read": (batch.MAX_FILES, lambda count: read("--batch=a " * (count - 1), a="")),
    "Problems": (batch.MAX_PROBLEMS, expand_to),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_exact_and_stated(name):
    limit, attempt = LIMITS[name]
    attempt(limit)
    with pytest.raises(
        (jitdnn.InvalidArgumentsError, BadInputError), match=f"{limit}|{limit:,}|MB"
    ):
        attempt(limit + 1)
    manual = (Path(__file__).parents[2] / "docs" / "runtime.md").read_text()
    [row] = [line for line in manual.splitlines() if line.startswith(f"| {name}")]
    assert f"| {limit:,} " in row


@pytest.mark.parametrize(("dtype", "bits"), [("u8", 56), ("f64", 53)])
def test_the_size_of_a_tensor_is_limited(dtype, bits):
    assert memory.desc([2**bits - 1], dtype).get_size() < 2**56
    for dims in [2**bits], [2**40] * MAX_RANK:
        with pytest.raises(jitdnn.InvalidArgumentsError, match=r"2\*\*56"):
            memory.desc(dims, dtype)


def test_files_that_each_include_the_next_twice_are_refused(monkeypatch):
    monkeypatch.setattr(batch, "MAX_FILES", 300)
    files = {f"f{level}": f"--batch=f{level + 1} " * 2 for level in range(30)}
    with pytest.raises(BadInputError, match="included more than"):
        read("--batch=f0", **files, f30="")


@pytest.mark.skipif(not Path("/dev/zero").exists(), reason="needs /dev/zero")
def test_a_file_without_end_is_refused():
    with pytest.raises(BadInputError, match=r"top:1: .* past 4 MB"):
        read("--batch=/dev/zero")


def test_a_chain_of_long_functions_is_refused():
    def long(x):
        for _ in range(1500):
            x = x * x
        return x

    ops = jitdnn.post_ops()
    ops.append_function(long)
    ops.append_function(long)
    with pytest.raises(jitdnn.InvalidArgumentsError, match="at most 4000 operations in all"):
        ops.append_function(long)
    assert len(ops) == 2
