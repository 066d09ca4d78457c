"""Today's public surface has all of each release's. If these fail, mend the code, not the lists."""

import re
from pathlib import Path

import pytest

from tests.test_public_api import surface


def name_of(line):
    return re.split(r"[(:]| = ", line)[0]


def parameters(line):
    return re.split(r", (?=[\w*\[/])", line[line.index("(") + 1 : -1])


def takes_the_same_calls(old, new):
    if any(each.startswith("[") for each in new):
        # Such a `desc` shows no defaults, and finds out which parameters a call leaves out.
        old = [f"[{each.partition('=')[0]}]" if "=" in each else each for each in old]
        return [each for each in new if each in old or not each.startswith("[")] == old
    names = [each.partition("=")[0] for each in new]
    kept = [each if each in old else name for each, name in zip(new, names, strict=True)]
    positional = old.index("*") if "*" in old else len(old)
    added = [each for each, name in zip(new, kept, strict=True) if name not in old]
    return (
        kept[:positional] == old[:positional]
        and set(old) <= set(kept)
        and all("=" in each or each.startswith("*") for each in added)
    )


def broken(promised, offered):
    """The promised lines that no offered one keeps, even with more words or parameters."""
    by_name = {}
    for line in offered:
        by_name.setdefault(name_of(line), []).append(line)

    def keeps(new, old):
        if re.match(r"[^:=]*\(", old):
            return "(" in new and takes_the_same_calls(parameters(old), parameters(new))
        return set(old.split()) <= set(new.split())

    return [
        old for old in promised if not any(keeps(new, old) for new in by_name.get(name_of(old), []))
    ]


@pytest.mark.parametrize("release", ["615b373"])
def test_all_that_a_release_made_public_is_still_there(release):
    pytest.importorskip("torch")
    pytest.importorskip("onnx")
    promised = (Path(__file__).with_name(release) / "public_api.txt").read_text().splitlines()
    assert broken(promised, surface(repeats_inherited=True)) == []


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("f(a, b=1)", "f(a, b=1, c=2, *, d=3)", True),
        ("f(a, b)", "f(a, b=None)", True),
        ("f(a, *, c=1)", "f(a, b=0, *, c=1)", True),
        ("f(a, b)", "f(a, [c], b)", True),
        ("f: a=1", "f: a=1 b=2", True),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, b)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a, b)", "f(b, a)", False),
        ("f(a)", "f(x)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a, [b], c)", "f(a, c, [b])", False),
        ("f(a)", "g(a)", False),
        ("f: a=1", "f: a=2", False),
        ("f = 1", "f = 2", False),
    ],
)
def test_an_addition_is_told_from_a_change(old, new, is_kept):
    assert broken([old], [new]) == ([] if is_kept else [old])
