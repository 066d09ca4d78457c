"""A server that starts on a warmed-up folder compiles nothing."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jitdnn
from jitdnn import InvalidArgumentsError, memory, ops
from jitdnn.runtime import disk_cache, host, llvm, threads, warming
from jitdnn.tuning import warm_up
from tests.stress.service import check_copy, needs_linux, run
from tests.targets import CPUS, planning_for

NOBODY = 65534
WEIGHTS = np.arange(16 * 8, dtype=np.float32).reshape(16, 8) % 5


def model(length):
    x = np.arange(length * 8, dtype=np.float32).reshape(length, 8) % 7
    y = ops.linear(x, WEIGHTS)
    assert np.array_equal(y, x @ WEIGHTS.T)
    assert np.array_equal(ops.linear(WEIGHTS, WEIGHTS[:3]), WEIGHTS @ WEIGHTS[:3].T)


def build():
    check_copy(2)
    return jitdnn.warm_up(model, range(20, 61))


def serve(lengths, user=None):
    """Fails at any compile, that of the runtime's own code included."""
    if user is not None:
        os.seteuid(user)
    with mock.patch.object(llvm, "object_code", side_effect=AssertionError("it compiled")):
        check_copy(2)
        for length in lengths:
            model(length)
        threads.with_workers(2)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    result = run(build, JITDNN_CACHE_DIR=str(folder), JITDNN_CPU="generic")
    assert result.folder == folder
    return result


@pytest.fixture
def shipped(built):
    """A read-only copy under another path, which any user can reach."""
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(shutil.copytree(built.folder, Path(parent, "shipped")))
        for path in *folder.iterdir(), folder, folder.parent:
            path.chmod(0o555)
        yield {"JITDNN_CACHE_DIR": str(folder), "JITDNN_CPU": "generic"}
        assert files(folder) == files(built.folder)


@needs_linux
@pytest.mark.parametrize("first", [20, 33, 47])
def test_a_server_compiles_nothing_whichever_size_comes_first(shipped, first):
    run(serve, [first, *range(60, 19, -1)], **shipped)


@needs_linux
@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root")
def test_an_ordinary_user_serves_from_the_folder_of_root(shipped):
    run(serve, [41, 22], NOBODY, **shipped)


def serve_on_another_model():
    other = llvm.host()._replace(cpu="another", features=llvm.host().features | {"more"})
    with (
        mock.patch.object(llvm, "host", return_value=other),
        mock.patch.object(host.system, "cache_sizes", return_value=(16 << 10, 128 << 10)),
    ):
        serve([41, 22])


@needs_linux
def test_generic_code_serves_another_cpu_model(shipped):
    run(serve_on_another_model, **shipped)


def fixed_and_varying():
    return [list(kernel.sizes.values()) for kernel in ops.kernels(model, 41)]


@needs_linux
def test_a_layer_whose_sizes_never_changed_is_specialised(shipped):
    assert run(fixed_and_varying, **shipped) == [[41], []]


@needs_linux
def test_the_result_counts_the_work(built):
    again = run(build, JITDNN_CACHE_DIR=str(built.folder), JITDNN_CPU="generic")
    assert (again.calls, again.kernels, again.compiles) == (built.calls, built.compiles, 0)
    assert 2 < built.calls < 12


def zeros(*shape):
    return np.zeros(shape, np.float32)


def network(height, width=None):
    x = zeros(1, 3, height, width or height)
    for inputs, padding in (3, 1), (8, 0), (8, 1):
        x = ops.conv(x, zeros(8, inputs, 3, 3), stride=2, padding=padding)


def one_layer(side):
    ops.conv(zeros(1, 8, side, side), zeros(8, 8, 3, 3), padding=1)


def attention(length, batch=1):
    keys = zeros(batch, 4, 64, 16)[:, :, :length]
    ops.matmul(ops.softmax(ops.matmul(keys, keys.swapaxes(-1, -2)), -1), keys)


def classes_met(function, inputs):
    """The size classes that a warm-up meets, and its number of calls. Nothing is compiled."""
    calls = []
    with (
        planning_for(CPUS["sse2"]),
        mock.patch.object(warm_up, "_store"),
        mock.patch.object(warming, "_note", wraps=warming._note) as note,
    ):
        jitdnn.warm_up(function, inputs, calls.append)
    return {call.args[1] for call in note.call_args_list}, len(calls)


@pytest.mark.parametrize(
    ("function", "ranges"),
    [
        (network, [range(20, 140)]),
        (network, [range(60, 70), range(20, 80, 5)]),
        (one_layer, [range(9, 17)]),  # One class has both ends, and another lies between them.
        (attention, [range(64, 0, -1)]),
        (attention, [range(5, 40), range(1, 5)]),
    ],
)
def test_a_range_meets_all_that_its_sizes_do_in_fewer_calls(function, ranges):
    classes, calls = classes_met(function, [tuple(ranges)])
    expected, all_calls = classes_met(function, itertools.product(*ranges))
    assert classes == expected
    assert calls < all_calls


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (range(3, 4), [(3,)]),
        (range(3, 90), [(3,), (89,)]),
        ([5, "a", (), (1, 2)], [(5,), ("a",), (), (1, 2)]),
        ([(1, range(2, 9, 2)), range(7, 9)], [(1, 2), (1, 8), (7,), (8,)]),
    ],
)
def test_the_forms_of_inputs(inputs, expected):
    calls = []
    result = jitdnn.warm_up(lambda *arguments: calls.append(arguments), inputs)
    assert (calls, result.calls, result.kernels) == (expected, len(expected), 0)


def test_code_that_was_only_in_memory_reaches_the_folder(tmp_path, monkeypatch):
    jitdnn.warm_up(model, range(20, 22))
    before = disk_cache.usage()
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path / "second"))
    assert jitdnn.warm_up(model, range(20, 22)).compiles == 0
    assert disk_cache.usage() == before


def test_descriptors_that_were_only_planned_are_compiled():
    def plan(width, isa=None):
        src, dst = memory.desc((3, width), "f64", "ba"), memory.desc((3, width), "f16", "ab")
        engine = jitdnn.engine(isa=isa)
        return jitdnn.reorder.primitive_desc(engine, src, engine, dst)

    foreign = "sse2" if "neon" in host.runnable_isas() else "neon"
    jitdnn.warm_up(plan, [(9,), (40,), (9, foreign)])
    jitdnn.cache_clear()
    for width in 39, 10:
        jitdnn.reorder(plan(width))
    assert jitdnn.cache_info().compiles == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, [1]), "function must be callable"),
        ((print, 3), "inputs must be a range, or a list"),
        ((print, zeros(2, 2)), "but got ndarray"),
        ((print, []), "inputs is empty"),
        ((print, [(1, range(9, 5))]), r"range\(9, 5\) is empty"),
        ((print, [1], True), "progress must be a function"),
        ((lambda: jitdnn.warm_up(print, [1]), [()]), "another warm-up is running"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InvalidArgumentsError, match=message):
        jitdnn.warm_up(*arguments)
    assert not warming.is_recording()


@needs_linux
@pytest.mark.parametrize(
    ("name", "message"),
    [("", "is off"), ("file/cache", "Not a directory"), ("shared", "others can write it")],
)
def test_an_unusable_folder_is_refused_before_any_call(name, message, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)
    monkeypatch.setenv("JITDNN_CACHE_DIR", name and str(tmp_path / name))
    with pytest.raises(InvalidArgumentsError, match=message):
        jitdnn.warm_up(pytest.fail, ["it was called"])


def test_a_folder_that_is_too_small_is_an_error(monkeypatch):
    monkeypatch.setattr(disk_cache, "cache_limit", lambda: 1000)
    with pytest.raises(jitdnn.error, match="JITDNN_CACHE_MEGABYTES"):
        jitdnn.warm_up(check_copy, [2])


def test_the_functions_own_error_says_which_call_it_was():
    with pytest.raises(ZeroDivisionError) as caught:
        jitdnn.warm_up(lambda x, n: 1 // n, [(zeros(2, 3), range(4))])
    assert caught.value.__notes__ == ["warm_up was calling it with (ndarray[2, 3], 0)"]
    assert not warming.is_recording()
