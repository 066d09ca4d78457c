"""The manual's snippets run, its commands work, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest
from markdown_it import MarkdownIt

import jitdnn
from jitdnn import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LOG = (
    "onednn_verbose,v1,primitive,exec,cpu,convolution,jit,forward_inference,"
    "src:f32:a:blocked:acb::f0 wei:f32:a:blocked:abc::f0 dst:f32:a:blocked:acb::f0,,"
    "alg:convolution_direct,mb2_ic4oc4_iw6ow4kw3sw1dw0pw0,0.01\n"
)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline(page, *kinds):
    return [part for token in tokens(page) for part in token.children or () if part.type in kinds]


def snippets(page, language):
    """Each fenced block, after as many empty lines as make its line numbers the page's."""
    fences = (token for token in tokens(page) if token.type == "fence" and token.info == language)
    return ["\n" * (fence.map[0] + 1) + fence.content for fence in fences]


def commands(page, program):
    """The words after `program`, for each shell line that runs it."""
    return [words[1:] for words in shell_lines(page) if words[0] == program]


def shell_lines(page):
    lines = "".join(snippets(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def links(page):
    found = inline(page, "link_open", "image")
    return [token.attrGet("href") or token.attrGet("src") for token in found]


def anchors(page):
    """As GitHub derives them from the headings."""
    parsed = tokens(page)
    titles = (parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def for_pages(wanted=bool):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=name_of)


@pytest.fixture
def _scratch_checkout(tmp_path, monkeypatch):
    """A working folder with the shape lists and a log, a checkout beside it, and its own cache."""
    shutil.copytree(ROOT / "bench/shapes", tmp_path / "work/bench/shapes")
    (tmp_path / "work/model.log").write_text(LOG)
    if find_spec("onnx"):
        from tests.onnx.models import mlp

        (tmp_path / "work/model.onnx").write_bytes(mlp().SerializeToString())
    (tmp_path / "before").symlink_to(ROOT)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path / "cache"))
    threads = jitdnn.get_num_threads()
    yield
    jitdnn.set_num_threads(threads)


@pytest.mark.usefixtures("_scratch_checkout")
@for_pages(lambda page: snippets(page, "python"))
def test_the_snippets_run(page, monkeypatch):
    module, missing = ModuleType("snippets"), set()
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dataclasses look it up.
    for code in snippets(page, "python"):
        if "torch" in code and not find_spec("torch"):
            missing.add("PyTorch")
        else:
            exec(compile(code, page, "exec"), vars(module))
    for code in snippets(page, "c"):
        if shutil.which("cc"):
            Path("snippet.c").write_text(code)
            subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", "-c", "snippet.c"], check=True)
        else:
            missing.add("cc")
    if missing:
        pytest.skip(f"some snippets need {' and '.join(missing)}; the others ran")


@pytest.mark.usefixtures("_scratch_checkout")
@for_pages(lambda page: commands(page, "jitdnn"))
def test_the_commands_run(page, stress):
    """Layers of real sizes take minutes, so the short form only reads their options and sizes."""
    for command, *arguments in commands(page, "jitdnn"):
        if "--plot" in arguments and not find_spec("matplotlib"):
            continue
        if command in ("bench", "tune") and (stress or "model.onnx" in arguments):
            arguments += ["--time", "0.01"]
        elif command in ("bench", "tune"):
            cli.commands.commands[command].make_context(command, list(arguments))
            command, arguments = "bench", [*arguments, "--list"]
        assert cli.main([command, *arguments]) == 0, arguments


@pytest.mark.usefixtures("_scratch_checkout")
@for_pages(lambda page: snippets(page, "benchdnn"))
def test_the_batch_files_are_read(page, capsys):
    for text in snippets(page, "benchdnn"):
        Path("layers.txt").write_text(text)
        assert cli.main(["bench", "ip", "--batch", "layers.txt", "--list"]) == 0
        assert capsys.readouterr().out


@for_pages(lambda page: snippets(page, "dockerfile"))
def test_the_settings_for_an_image_are_accepted(page, tmp_path):
    for text in snippets(page, "dockerfile"):
        keyword, *pairs = text.split()
        assert keyword == "ENV"
        settings = dict(pair.split("=") for pair in pairs)
        assert all(name in (ROOT / "docs/runtime.md").read_text("utf-8") for name in settings)
        environment = os.environ | settings | {"JITDNN_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-m", "jitdnn", "info"], env=environment, check=True)


@for_pages(lambda page: commands(page, "python"))
def test_the_scripts_exist_and_have_those_options(page):
    for script, *arguments in commands(page, "python"):
        if script == "-m":
            script = arguments.pop(0).replace(".", "/") + ".py"
        assert (ROOT / script).is_file()
        if options := [word for word in arguments if word.startswith("--")]:
            pytest.importorskip("transformers")
            usage = subprocess.check_output([sys.executable, ROOT / script, "--help"], text=True)
            assert set(options) <= set(re.findall(r"--[\w-]+", usage))


@for_pages(shell_lines)
def test_the_extras_targets_and_tests_exist(page):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for arguments in commands(page, "pip"):
        for extras in re.findall(r"\[(.+?)\]", " ".join(arguments)):
            assert set(extras.split(",")) <= set(project["optional-dependencies"])
    for arguments in commands(page, "make"):
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
    for arguments in commands(page, "pytest"):
        assert all((ROOT / word).exists() for word in arguments if not word.startswith("-"))


@for_pages()
def test_no_code_block_escapes_these_tests(page):
    """`text` is for output, formulas and diagrams."""
    kinds = {token.info for token in tokens(page) if token.type in ("fence", "code_block")}
    assert kinds <= {"python", "c", "sh", "benchdnn", "dockerfile", "text"}
    programs = {words[0] for words in shell_lines(page)}
    assert programs <= {"jitdnn", "python", "pip", "make", "pytest"}


@for_pages()
def test_the_links_resolve(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_source_files_that_are_named_exist():
    folders = "jitdnn", "tests", "examples", "bench"
    paths = [*ROOT.iterdir(), *(path for name in folders for path in (ROOT / name).rglob("*"))]
    names = {token.content for page in PAGES for token in inline(page, "code_inline")}
    names = {name for name in names if re.fullmatch(r"[\w/]+(\.py|/)", name)}
    made_at_run_time = {"tuned/"}
    assert {name for name in names if not any(p.match(name) for p in paths)} <= made_at_run_time


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.name for page in PAGES} - {index.name} <= set(links(index))
