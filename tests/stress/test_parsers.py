"""Seeded fuzzing: any text is either understood, and can be written again, or refused clearly."""

import json
import random
import re
from pathlib import Path

import pytest

import jitdnn
from jitdnn import memory
from jitdnn.cli import main
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.options import SPELLINGS
from jitdnn.cli.selection.batch import Reader
from jitdnn.core.tags import parse_tag, spell_tag

SHAPES = Path(__file__).parents[2] / "bench" / "shapes"
PIECES = [
    *[
        "0",
        "1",
        "2",
        "16",
        "-1",
        ".5",
        "1e999",
        "x",
        ":",
        "_",
        "n",
        '"',
        ",",
        "=",
        "+",
        "*",
        "\\",
        "#",
        "(",
        "a",
        "B",
        "c",
        "mb",
        "ic",
        "oc",
        "g",
        "ih",
        "oh",
        "kh",
        "sh",
        "ph",
        "dh",
        "t",
        "l",
    ],
    *("9" * 18, "9" * 5000, "\0", "\n", " ", "é", "\N{ARABIC-INDIC DIGIT THREE}", "\udcff"),
]
VALUES = [
    "0",
    "1",
    "3",
    "BWD_D",
    "BWD_DW",
    "bwd",
    "any",
    "last",
    "nchw",
    "aBcd16b",
    "f64",
    "u8",
    "u8:s8:f32",
    "sum+relu",
    "max",
    "1:2",
    "GS",
]
UNLISTED = {"matmul": ["2x3x4:1x4x5", "m3n4k5"], "reorder": ["2x3x4x5"]}


def mutated(text, rng):
    parts = re.findall(r"[0-9]+|.", text)
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        place = rng.randrange(len(parts) + 1)
        new = rng.choice([[], [rng.choice(PIECES)], parts[place - 2 : place], [rng.choice("013")]])
        parts[place : place + rng.randrange(2)] = new
    return "".join(parts)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_tags(stress):
    rng, understood = random.Random(0), 0
    tags = ["a", "nhwc", "aBcd16b", "OIhw4i16o4i", "gOIdhw8i8o", "ldgoi", "lkjihgfedcba"]
    for _ in range(50_000 if stress else 3000):
        text = mutated(rng.choice(tags), rng)
        try:
            order, blocks = parse_tag(text)
            desc = memory.desc([3] * len(order), "f32", text)
        except jitdnn.InvalidArgumentsError:
            continue
        understood += 1
        assert sorted(order) == list(range(len(order))), text
        assert parse_tag(spell_tag(order, blocks)) == (order, blocks), text
        assert desc.get_size() >= 4 * 3 ** len(order), text
    assert understood > 500


def problems_in(driver, text):
    Path("top").write_text(text, "utf-8", "surrogateescape")
    reader = Reader(DRIVERS[driver], {})
    reader.add_file("top")
    return reader.problems


@pytest.mark.parametrize("driver", DRIVERS)
def test_problems_and_options(driver, stress):
    rng, understood = random.Random(driver), 0
    samples = UNLISTED.get(driver) or re.findall(
        r"(\S+)_n\"", (SHAPES / f"{driver}.txt").read_text()
    )
    flags = [flag for flag, name in SPELLINGS.items() if name in DRIVERS[driver].options]
    for _ in range(500 if stress else 60):
        options = [
            f"--{rng.choice([*flags, 'match', 'batch'])}={mutated(rng.choice(VALUES), rng)}"
            for _ in range(rng.choice([0, 0, 1, 2]))
        ]
        text = " ".join([*options, mutated(rng.choice(samples) + rng.choice(["", "_nfc"]), rng)])
        try:
            problems = problems_in(driver, text)
        except BadInputError as refusal:
            assert re.match(r"top:\d+: \S", str(refusal)), text  # noqa: PT017
            continue
        for problem in problems:
            understood += 1
            assert list(map(str, problems_in(driver, str(problem)))) == [str(problem)], text
    assert understood


@pytest.mark.parametrize("word", ["--batch=" + "a" * 5000, "--match=a{99999999999}", "--batch=\0"])
def test_what_the_system_refuses_has_a_file_and_line(word):
    with pytest.raises(BadInputError, match=r"^top:2: "):
        problems_in("ip", f"\n{word}")


NAME = r"[/b][red]:smile:$\frac$<i>&%s{0}*/../up"


def test_a_name_stays_text(capsys, monkeypatch, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    monkeypatch.setenv("JITDNN_DUMP", "dump")
    problem = ["eltwise", f'2x8_n"{NAME}"', "--alg=relu", f"--threads={jitdnn.get_num_threads()}"]

    def output(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    timed = ["bench", *problem, "--time=0.01"]
    assert NAME in output(*timed, "--plot=chart.svg")
    assert NAME.replace("&", "&amp;").replace("<i>", "&lt;i&gt;") in Path("chart.svg").read_text()
    assert json.loads(output(*timed, "--json"))["results"][0]["name"] == NAME
    output("export", *problem, "--output=layer.o")
    assert "smile" not in Path("layer.h").read_text()
    written = [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")]
    assert all(re.fullmatch(r"chart\.svg|layer\.[oh]|dump/\w+\.(ll|s)", name) for name in written)
