"""What the wheel holds, and what it says of itself."""

import subprocess
import zipfile
from importlib.metadata import PathDistribution

from packaging.requirements import Requirement

import jitdnn
from tests.installs.environments import EXTRAS, ROOT


def distribution(wheel):
    return PathDistribution(zipfile.Path(wheel, f"jitdnn-{jitdnn.__version__}.dist-info/"))


def test_it_is_pure_python_and_holds_the_package_alone(wheel):
    assert wheel.name == f"jitdnn-{jitdnn.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    tracked = subprocess.check_output(["git", "ls-files", "jitdnn"], cwd=ROOT, text=True)
    assert names == set(tracked.split())
    assert [name for name in names if not name.endswith(".py")] == ["jitdnn/py.typed"]


def test_its_metadata(wheel):
    own = distribution(wheel)
    assert own.version == jitdnn.__version__
    assert own.metadata["Description"].startswith("# jitdnn")
    assert sorted(own.metadata.get_all("Provides-Extra")) == sorted(EXTRAS)
    assert {(each.group, each.name) for each in own.entry_points} == {
        ("console_scripts", "jitdnn"),
        ("torch_dynamo_backends", "jitdnn"),
    }


def test_a_package_has_the_same_bounds_in_every_extra(wheel):
    bounds = {}
    for each in map(Requirement, distribution(wheel).requires):
        assert bounds.setdefault(each.name, each.specifier) == each.specifier, each.name
