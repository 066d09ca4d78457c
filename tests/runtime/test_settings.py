import pytest

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.system import usable_cpus
from jitdnn.runtime import settings


@pytest.fixture(autouse=True)
def untouched_settings(monkeypatch):
    monkeypatch.setattr(settings, "_num_threads", None)
    monkeypatch.setattr(settings, "_verbose_level", None)
    for name in ("NUM_THREADS", "VERBOSE", "MAX_ISA", "DUMP", "CACHE_DIR"):
        monkeypatch.delenv(f"JITDNN_{name}", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def test_defaults():
    assert settings.get_num_threads() == usable_cpus()
    assert settings.verbose_level() == 0
    assert settings.max_isa() is settings.dump_directory() is None
    assert "jitdnn" in settings.cache_directory().parts


def test_calls_override_the_environment(monkeypatch):
    monkeypatch.setenv("JITDNN_NUM_THREADS", "7")
    monkeypatch.setenv("JITDNN_VERBOSE", "2")
    assert (settings.get_num_threads(), settings.verbose_level()) == (7, 2)
    settings.set_num_threads(3)
    settings.set_verbose(0)
    assert (settings.get_num_threads(), settings.verbose_level()) == (3, 0)


@pytest.mark.parametrize(
    ("text", "count"),
    [("1", 1), (" 37,2", 37), ("5000", 1024), ("", None), ("0", None), ("-1", None), ("x", None)],
)
def test_openmps_thread_count_is_the_default(monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert settings.get_num_threads() == (count or usable_cpus())


def test_our_thread_count_comes_before_openmps(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("JITDNN_NUM_THREADS", "7")
    assert settings.get_num_threads() == 7


def test_isa_and_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("JITDNN_MAX_ISA", "AVX2")
    monkeypatch.setenv("JITDNN_DUMP", str(tmp_path))
    monkeypatch.setenv("JITDNN_CACHE_DIR", "")
    assert settings.max_isa() == "avx2"
    assert settings.dump_directory() == tmp_path
    assert settings.cache_directory() is None


@pytest.mark.parametrize(
    ("name", "value", "read"),
    [
        ("JITDNN_NUM_THREADS", "two", settings.get_num_threads),
        ("JITDNN_NUM_THREADS", "0", settings.get_num_threads),
        ("JITDNN_NUM_THREADS", "1025", settings.get_num_threads),
        ("JITDNN_VERBOSE", "3", settings.verbose_level),
        ("JITDNN_MAX_ISA", "mmx", settings.max_isa),
        ("JITDNN_CPU", "zen", settings.wants_generic_cpu),
        ("JITDNN_COMPILE_JOBS", "0", settings.compile_jobs),
        ("JITDNN_DUMP", __file__, settings.dump_directory),
    ],
)
def test_malformed_variables_are_named(monkeypatch, name, value, read):
    monkeypatch.setenv(name, value)
    for action in (read, settings.check_environment):
        with pytest.raises(InvalidArgumentsError, match=name) as refusal:
            action()
        assert value in refusal.value.message


@pytest.mark.parametrize("value", [-1, 1025, 2.0, "2", None])
@pytest.mark.parametrize("control", [settings.set_num_threads, settings.set_verbose])
def test_bad_values_are_refused(control, value):
    with pytest.raises(InvalidArgumentsError, match=control.__name__):
        control(value)
