"""What `make_interfaces.py` listed. If these fail, mend the code, not the files."""

import json
from pathlib import Path

import pytest

from jitdnn.runtime import plan_revision
from tests.stored import make_interfaces

LISTS = [json.loads(path.read_text()) for path in Path(__file__).parent.glob("*/interfaces.json")]


@pytest.fixture(autouse=True)
def _in_a_folder_with_its_own_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path / "cache"))
    plan_revision.advance()


def promises(name):
    found = [each[name] for each in LISTS if name in each]
    assert found
    return found


@pytest.mark.parametrize("command", ["bench", "tune", "bench_model"])
def test_json_keeps_its_version_and_its_fields(command):
    if command == "bench_model":
        pytest.importorskip("onnx")
    assert set().union(*promises(command)) <= set(getattr(make_interfaces, command)())


@pytest.mark.parametrize("export", ["exported_kernel", "exported_program"])
def test_c_programs_call_a_new_export_as_they_did_an_old_one(export):
    declarations = getattr(make_interfaces, export)()
    for promised in promises(export):
        assert declarations == promised
