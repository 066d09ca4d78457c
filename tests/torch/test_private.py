"""When PyTorch drops a private name, what needs it says so, and nothing else is lost."""

import copy
import re
import runpy
import warnings
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from tests.sweeps import slow
from tests.test_structure import PATHS, PYTORCHS, defined_in, folder_of, is_private
from tests.torch.backend import compiled, fresh_compiler, trains_as_eager  # noqa: F401
from tests.torch.test_import import run

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close

import jitdnn.torch  # noqa: E402
from jitdnn.torch import private  # noqa: E402


def message_for(name):
    parts = f"PyTorch {torch.__version__}", name, f"pip install '{private.TESTED}'"
    return ".*".join(map(re.escape, parts))


def remove(patch, path):
    owner, _, name = path.rpartition(".")
    patch.delattr(resolve_name(owner), name)
    return name


@pytest.fixture
def load_without(monkeypatch):
    """Gives `private` what it would have bound without a name. PyTorch keeps it for its own use."""

    def load(path, bound):
        with pytest.MonkeyPatch.context() as patch:
            name = remove(patch, path)
            monkeypatch.setattr(private, bound, runpy.run_path(private.__file__)[bound])
        return name

    return load


@pytest.fixture(autouse=True)
def _warn_anew():
    private._warn_once.cache_clear()


def test_this_pytorch_has_every_function_and_operator():
    operators = [private.aten(name[1:].partition(".")[0]) for name in private.OPERATORS]
    found = [*vars(private).values(), *operators, *map(private.stock_convolution, (1, 2, 3))]
    assert [each for each in found if getattr(each, "__name__", "") == "stand_in"] == []


def test_no_other_file_overrides_or_sets_a_private_name():
    ours = defined_in(m for m in PATHS if folder_of(m) == "torch" and m != PYTORCHS)
    layers = nn.Linear(1, 1), nn.ConvTranspose1d(1, 1, 1), nn.LSTM(1, 1), nn.InstanceNorm1d(1)
    theirs = {name for each in (*layers, torch.ones(1), torch.fx.Graph()) for name in dir(each)}
    assert set(filter(is_private, ours & theirs)) == set()


def test_a_call_names_what_is_gone(load_without):
    name = load_without("torch._C._has_storage", "has_storage")
    with pytest.raises(ImportError, match=message_for(name)):
        jitdnn.torch.convert(nn.Linear(2, 2))(torch.ones(2))


def test_a_variable_that_is_gone_is_named(monkeypatch):
    name = remove(monkeypatch, "torch.autograd.forward_ad._current_level")
    with pytest.raises(ImportError, match=message_for(name)):
        jitdnn.torch.convert(nn.Linear(2, 2))(torch.ones(2))


def test_what_one_kind_of_layer_needs_costs_only_that(load_without):
    name = load_without("torch._C._select_conv_backend", "select_convolution")
    stock, x = nn.Conv2d(2, 2, 1), torch.randn(1, 2, 3, 3)
    layer = jitdnn.torch.convert(copy.deepcopy(stock))
    assert_close(layer(x), stock(x))
    with pytest.raises(ImportError, match=f"channels-last convolutions.*{name}"):
        layer(x.contiguous(memory_format=torch.channels_last))


def test_quantize_refuses_if_its_overrides_would_go_uncalled(monkeypatch):
    name, layer = remove(monkeypatch, "torch.nn.Module._load_from_state_dict"), nn.Linear(32, 2)
    with pytest.raises(ImportError, match=message_for(name)):
        jitdnn.torch.quantize(layer)
    assert type(layer) is nn.Linear


@pytest.mark.parametrize(
    ("path", "bound"),
    [
        ("torch._C._any_requires_grad", "any_requires_grad"),
        ("torch._C._get_mkldnn_enabled", "uses_onednn"),
        ("torch._C._get_tracing_state", "is_jit_tracing"),
        ("torch._C._dynamo.eval_frame.set_eval_frame", "set_frame_callback"),
    ],
)
def test_layers_warn_once_and_work_without_a_speed_up(load_without, path, bound):
    name, stock, x = load_without(path, bound), nn.RNN(2, 2), torch.randn(3, 2)
    layer = jitdnn.torch.convert(copy.deepcopy(stock))
    with pytest.warns(RuntimeWarning, match=message_for(name)) as warned:
        results = [layer(x)[0] for _ in range(2)]
    assert len(warned) == 1
    assert_close(results[1], stock(x)[0])
    assert results[1].requires_grad
    assert jitdnn.torch.report(layer).ran == ("",)


@pytest.mark.parametrize(
    "path",
    [
        "torch._dynamo.backends.common.aot_autograd",
        "torch._functorch.partitioners.min_cut_rematerialization_partition",
        "torch._functorch._aot_autograd.descriptors.InputMutationAOTOutput",
    ],
)
def test_the_backend_names_what_is_gone(monkeypatch, path):
    x = torch.ones(2, requires_grad=True)
    compiled(torch.sin)(x)  # PyTorch imports parts of itself now.
    torch._dynamo.reset()
    name = remove(monkeypatch, path)
    with pytest.raises(Exception, match=message_for(name)):
        compiled(torch.sin)(x)


def test_a_joint_graph_must_say_which_pass_its_nodes_came_from():
    with pytest.raises(ImportError, match=message_for("partitioner_tag")):
        private.check_sides(torch.fx.symbolic_trace(lambda x: x + 1).graph)


def test_without_the_facts_of_a_graph_only_freezing_is_refused(monkeypatch):
    monkeypatch.setattr(private, "_facts", SimpleNamespace)
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    with torch.no_grad():
        with pytest.warns(RuntimeWarning, match=message_for("input_info")):
            assert_close(compiled(model)(x), model(x))
        with pytest.raises(Exception, match=r"for freeze: .*static_input_indices"):
            compiled(model, freeze=True)(x)


def test_the_backend_works_without_its_speed_ups(monkeypatch, load_without):
    trains_as_eager(torch.sin, torch.ones(2))
    torch._dynamo.reset()
    names = [load_without("torch._C._dynamo.guards._empty_strided_cpu", "empty_strided")]
    for path in "torch._C._dynamo.guards.TensorGuards", "torch.fx.graph._BoxedCodeGen":
        names.append(remove(monkeypatch, path))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(3):
            trains_as_eager(torch.sin, torch.ones(2))
    assert [sum(name in str(each.message) for each in warned) for name in names] == [1, 1, 1]


def test_converted_layers_need_nothing_of_the_compiler():
    program = """if True:
        import sys, torch
        del torch._C._dynamo.guards._empty_strided_cpu, torch._prims_common.suggest_memory_format
        import jitdnn.torch
        layer = jitdnn.torch.convert(torch.nn.RNN(2, 2))
        layer(torch.ones(20, 2))[0].sum().backward()
        print(jitdnn.torch.report(layer).ran, "torch._dynamo" in sys.modules)
    """
    done = run(program)
    assert (done.stdout, done.stderr) == ("('',) False\n", "")


@slow
def test_operators_that_were_renamed_fall_back():
    program = """if True:
        import torch
        from jitdnn.torch import explain, private
        private.OPERATORS = [name.partition(".")[0] + ".gone" for name in private.OPERATORS]
        def f(x):
            return (x @ x).softmax(0).sin()
        x = torch.randn(3, 3, requires_grad=True)
        results = torch.compile(f, backend="jitdnn")(x), f(x)
        torch.testing.assert_close(*[(y, torch.autograd.grad(y[0, 0], x)) for y in results])
        print(*[work.operations[0] for work in explain(f, x).fallbacks])
        torch.compile(torch.bernoulli, backend="jitdnn")(torch.rand(2))
    """
    done = run(program)
    assert done.stdout == "aten._softmax.default\n"
    assert re.search(message_for("_assert_async"), done.stderr)
