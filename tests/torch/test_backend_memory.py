"""What a training step saves, and how large passes use memory again."""

import copy

import pytest

from jitdnn.core import heap, system

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close
ROWS, WIDTH, LAYERS = 1 << 15, 16, 6
LAYER_BYTES = 4 * ROWS * WIDTH


@pytest.fixture(scope="module")
def models():
    torch._dynamo.reset()
    torch.manual_seed(0)
    layers = [each for _ in range(LAYERS) for each in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    stock = nn.Sequential(nn.Embedding(ROWS, WIDTH), *layers)
    return torch.compile(copy.deepcopy(stock), backend="jitdnn", options={"fallback": False}), stock


def test_overlapping_steps_and_a_retained_graph_share_no_memory(models):
    first, second = torch.randint(ROWS, (2, ROWS))

    def results(model):
        losses = [model(x).square().mean() for x in (first, second, first, second, first)]
        parameters = [*model.parameters()]
        order = 0, 1, 0, 4, 3, 2, 1
        return [torch.autograd.grad(losses[n], parameters, retain_graph=True) for n in order]

    assert_close(*map(results, models))


def test_outputs_can_be_resized_and_indices_are_checked(models):
    fast, x = models[0], torch.arange(ROWS)
    assert fast(x).detach().untyped_storage().resizable()
    with pytest.raises(IndexError, match=f"index {ROWS} is out of range"):
        fast(x + 1)


@pytest.mark.skipif(system.reserved_pages() is None, reason="there is no heap here")
def test_a_backward_pass_frees_what_was_saved_as_it_goes(models, monkeypatch):
    take, used = heap._Heap.take, []

    def watched(self, *request):
        block = take(self, *request)
        used.append(self._used)
        return block

    loss = models[0](torch.arange(ROWS)).square().mean()
    monkeypatch.setattr(heap._Heap, "take", watched)
    loss.backward()
    assert used[0] - used[-1] >= (LAYERS - 2) * LAYER_BYTES


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(8), nn.LayerNorm(20)], ids=["batch", "layer"])
def test_a_norm_and_its_activation_save_one_tensor(norm):
    torch._dynamo.reset()
    for each in norm.parameters():
        nn.init.normal_(each)
    stock = nn.Sequential(norm, nn.GELU(), nn.Linear(20, 3))
    model, x = copy.deepcopy(stock), torch.randn(4, 8, 20, requires_grad=True)
    fast = torch.compile(model, backend="jitdnn", options={"fallback": False})

    def results(run, model):
        y = run(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    assert_close(results(fast, model), results(stock, stock), atol=1e-4, rtol=1e-4)
    assert_close(model.state_dict(), stock.state_dict())
    y = fast(x)
    saved = y.grad_fn.saved_tensors
    assert [each.data_ptr() for each in saved if each.numel() == x.numel()] == [x.data_ptr()]
