from pathlib import Path

import pytest

SHAPES = Path(__file__).parents[2] / "bench" / "shapes"
LIST = "bench ip --list --batch top"


@pytest.mark.parametrize("path", sorted(SHAPES.iterdir()), ids=lambda path: path.name)
def test_our_shape_lists_parse(cli, path):
    Path("top").write_bytes(path.read_bytes())
    driver = "rnn" if path.stem == "gru" else path.stem.partition("_")[0]
    assert cli(f"bench {driver} --list --batch top").lines


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them(cli, encoding, newline):
    text = '# café\n--ip\n\n\tic1oc2_n"a#b" # ic9oc9\nic3\\\n  oc4 ic5\\ \noc6'
    Path("top").write_text(text, encoding, newline=newline)
    assert cli(LIST).lines == ['mb2ic1oc2_n"a#b"', "mb2ic3oc4", "mb2ic5oc6"]


def test_options_persist_across_files_until_reset(cli):
    Path("nets").mkdir()
    Path("top").write_text("--mb=5 --batch=nets/outer ic3oc3 --reset ic4oc4")
    Path("nets/outer").write_text("ic1oc1 --batch inner")
    Path("nets/inner").write_text("--dir=BWD_D ic2oc2")
    assert cli(f"{LIST} --mb=9").lines == [
        "mb5ic1oc1",
        "--dir=BWD_D mb5ic2oc2",
        "--dir=BWD_D mb5ic3oc3",
        "mb9ic4oc4",
    ]


def test_a_file_may_be_included_twice(cli):
    Path("top").write_text("--mb=1 --batch=layer --mb=3 --batch=layer")
    Path("layer").write_text("ic1oc1")
    assert cli(LIST).lines == ["mb1ic1oc1", "mb3ic1oc1"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"ic3", "oc must be given"),
        (b"ic3\\\noc4x", "'ic3oc4x'"),
        (b"--colour=red", "'--colour' is not an option"),
        (b"--dir=UP", "--dir: got 'UP'"),
        (b"--mb", "--mb needs a value"),
        (b"--batch=absent", "no batch file 'absent'"),
        (b"--batch=.", "cannot read"),
        (b"--batch=./top", "includes itself"),
        (b'ic3oc4_n"two words"', "cannot hold spaces"),
        (b"ic3oc4_n\xff\x1b", "printable"),
    ],
)
def test_errors_give_file_line_and_cause(cli, content, cause):
    Path("top").write_text("ic1oc1\n--batch=inner\n")
    Path("inner").write_bytes(b"# one\r\n\r\n" + content)
    complaint = cli(LIST).complaint
    assert complaint.startswith("jitdnn: top:2: inner:3: ")
    assert cause in complaint


def test_nesting_is_bounded(cli):
    for level in range(50):
        Path(str(level)).write_text(f"--batch={level + 1}")
    assert "nest more than" in cli("bench ip --batch 0").complaint
