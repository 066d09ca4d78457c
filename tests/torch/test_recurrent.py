"""Converted LSTM, GRU and RNN layers against the stock ones. Tests share sizes, and so kernels."""

import copy
import pickle
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence  # noqa: E402

import jitdnn  # noqa: E402
from jitdnn.operators.recurrent import PARAMETERS, PROJECTIONS, in_layer  # noqa: E402
from jitdnn.torch import convert, report  # noqa: E402
from tests.sweeps import slow  # noqa: E402

STEPS, BATCH, UNITS = 4, 3, 3
# Every layer of a bidirectional stack then has the same kernel.
INPUTS = 2 * UNITS


def pair(kind=nn.LSTM, layers=2, bidirectional=True, **options):
    torch.manual_seed(0)
    stock = kind(INPUTS, UNITS, layers, bidirectional=bidirectional, **options).double()
    ours = convert(copy.deepcopy(stock))
    assert report(ours).converted == ("",)
    return stock, ours


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def states_for(module, *batch):
    shape = module.num_layers * (1 + module.bidirectional), *batch
    sizes = [module.proj_size or UNITS, UNITS] if module.mode == "LSTM" else [UNITS]
    return [random(*shape, size) for size in sizes]


def run(module, x, states=()):
    hx = None if not states else tuple(states) if module.mode == "LSTM" else states[0]
    y, finals = module(x, hx)
    finals = finals if module.mode == "LSTM" else [finals]
    return y.data if isinstance(y, PackedSequence) else y, *finals


def assert_agree(stock, ours, x, states=(), prepare=lambda x: x):
    found = []
    for module in stock, ours:
        torch.manual_seed(1)
        results = run(module, prepare(x), states)
        incoming = [torch.randn(each.shape, dtype=each.dtype) for each in results]
        inputs = [each for each in (x, *states, *module.parameters()) if each.requires_grad]
        found.append((results, torch.autograd.grad(results, inputs, incoming)))
    torch.testing.assert_close(found[1], found[0], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_bidirectional_stack_with_dropout(kind):
    stock, ours = pair(kind, dropout=0.5)
    assert_agree(stock, ours, random(STEPS, BATCH, INPUTS), states_for(stock, BATCH))
    assert_agree(stock.eval(), ours.eval(), random(STEPS, BATCH, INPUTS), states_for(stock, BATCH))


def test_the_kernels_do_the_work():
    y, _ = pair()[1](random(STEPS, BATCH, INPUTS), tuple(states_for(pair()[0], BATCH)))
    assert "jitdnn" in y.grad_fn.name()


@pytest.mark.parametrize("lengths", [[4, 2, 1], [2, 4, 3]], ids=["sorted", "unsorted"])
def test_packed_sequences(lengths):
    def pack(x):
        return pack_padded_sequence(x, lengths, enforce_sorted=lengths[0] == STEPS)

    stock, ours = pair(batch_first=True)
    x, states = random(STEPS, BATCH, INPUTS), states_for(stock, BATCH)
    assert_agree(stock, ours, x, states, pack)
    output, _ = ours(pack(x), tuple(states))
    torch.testing.assert_close(output[1:], pack(x)[1:])


def test_batch_first_without_bias_or_an_input_gradient():
    stock, ours = pair(nn.RNN, 1, False, batch_first=True, bias=False, nonlinearity="relu")
    assert_agree(stock, ours, random(BATCH, STEPS, INPUTS).detach())


def test_unbatched_input_and_frozen_weights():
    stock, ours = (module.requires_grad_(False) for module in pair(nn.RNN, 1, False))
    assert_agree(stock, ours, random(STEPS, INPUTS), states_for(stock))


def test_copies_keep_the_parameters_and_inference_follows_changes_to_them():
    stock, ours = pair(nn.GRU)
    ours, x = pickle.loads(pickle.dumps(ours)), random(STEPS, BATCH, INPUTS)
    assert isinstance(ours, nn.GRU)
    assert list(ours.state_dict()) == list(stock.state_dict())
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(ours(x), stock(x))
            stock.reset_parameters()
            ours.load_state_dict(stock.state_dict())


def test_projections():
    stock, ours = pair(layers=1, proj_size=2)
    x, states = random(STEPS, BATCH, INPUTS), states_for(stock, BATCH)
    assert "projected_lstm_layer" in run(ours, x, states)[0].grad_fn.name()
    assert_agree(stock, ours, x, states)
    with pytest.raises(RuntimeError, match=r"hidden\[0\] size"):
        run(ours, x, [states[1], states[1]])


@slow
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_stack_of_projections_without_bias_on_packed_sequences(bidirectional):
    stock, ours = pair(nn.LSTM, 2, bidirectional, proj_size=2, bias=False)
    pack = partial(pack_padded_sequence, lengths=[2, 4, 3], enforce_sorted=False)
    assert_agree(stock, ours, random(STEPS, BATCH, INPUTS), (), pack)


@slow
def test_opcheck_with_projections():
    _, module = pair(layers=1, proj_size=2)
    parameters = [getattr(module, in_layer(name, 0)) for name in PARAMETERS + PROJECTIONS]
    tensors = [random(STEPS, BATCH, INPUTS), *states_for(module, BATCH), *parameters, None]
    operator = torch.ops.jitdnn.projected_lstm_layer
    results = torch.library.opcheck(operator, ["lstm_projected", True, *tensors])
    assert set(results.values()) == {"SUCCESS"}
    with pytest.raises(jitdnn.InvalidArgumentsError, match="go only together"):
        operator("lstm", True, *tensors)


def test_mistakes_get_pytorchs_errors():
    _, ours = pair()
    with pytest.raises(RuntimeError, match="input_size"):
        ours(random(STEPS, BATCH, INPUTS + 1))
    with pytest.raises(RuntimeError, match=r"hidden\[0\] size"):
        run(ours, random(STEPS, BATCH, INPUTS), states_for(ours, BATCH + 1))


@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {}), (nn.GRU, {}), (nn.LSTM, {"layers": 1, "proj_size": 2})]
)
def test_second_derivatives(kind, options):
    stock, ours = pair(kind, **options)
    x, states, found = random(STEPS, BATCH, INPUTS), states_for(stock, BATCH), []
    for module in stock, ours:
        packed = pack_padded_sequence(x, [2, 4, 3], enforce_sorted=False)
        loss = sum(each.square().sum() for each in run(module, packed, states))
        [slope] = torch.autograd.grad(loss, x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [x, *states, *module.parameters()]))
    torch.testing.assert_close(found[1], found[0])


def operator_arguments(kind):
    _, module = pair(kind, 1)
    h, c = [*states_for(module, BATCH), None][:2]
    x = random(STEPS, BATCH, INPUTS)
    return [module.mode.lower(), True, x, h, c, *module.parameters(), None]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_opcheck(kind):
    results = torch.library.opcheck(torch.ops.jitdnn.recurrent_layer, operator_arguments(kind))
    assert set(results.values()) == {"SUCCESS"}


def test_gradcheck():
    def layer(*arguments):
        y, h, _, _ = torch.ops.jitdnn.recurrent_layer(*arguments)
        return torch.cat([y.flatten(), h.flatten()])

    assert torch.autograd.gradcheck(layer, operator_arguments(nn.GRU), fast_mode=True)


def test_the_operator_refuses_mismatched_tensors():
    arguments = operator_arguments(nn.LSTM)
    arguments[3] = random(2, BATCH - 1, UNITS)
    with pytest.raises(
        jitdnn.InvalidArgumentsError, match=r"other tensors give|but needs|must be dense"
    ):
        torch.ops.jitdnn.recurrent_layer(*arguments)


def test_compile_captures_the_whole_stack():
    stock, ours = pair()
    x, states = random(STEPS, BATCH, INPUTS), states_for(stock, BATCH)
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
        assert_agree(stock, compiled, x, states)
