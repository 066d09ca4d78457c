"""The manual's snippets run, its commands are valid, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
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


def command_lines(page):
    """The words after `jitdnn` on each shell line that has it."""
    lines = "".join(snippets(page, "sh")).replace("\\\n", " ").splitlines()
    split = (shlex.split(line.replace("KIND", "pool"), comments=True) for line in lines)
    return [words[words.index("jitdnn") + 1 :] for words in split if "jitdnn" in words]


def links(page):
    found = inline(page, "link_open", "image")
    return [token.attrGet("href") or token.attrGet("src") for token in found]


def anchors(page):
    """As GitHub derives them from the headings."""
    parsed = tokens(page)
    titles = (parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def for_pages(wanted=bool):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)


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
@for_pages(command_lines)
def test_the_commands_are_valid(page):
    for command, *arguments in command_lines(page):
        if "--plot" in arguments and not find_spec("matplotlib"):
            continue
        if "model.onnx" in arguments:
            arguments += ["--time", "0"] if command == "bench" else []
        elif command in ("bench", "tune"):  # Their options and problems are read, but not timed.
            cli.commands.commands[command].make_context(command, list(arguments))
            command, arguments = "bench", [*arguments, "--list"]
        assert cli.main([command, *arguments]) == 0, arguments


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


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {f"docs/{page.name}" for page in others} <= set(links(readme))
