import pytest


@pytest.fixture(autouse=True)
def kernels_for_small_tensors(monkeypatch):
    """Layers leave small tensors to PyTorch, and these tests use no others.

    Nor may it matter where PyTorch is faster, or whether the host has AMX.
    """
    layer = pytest.importorskip("jitdnn.torch.layer", exc_type=ImportError)
    for kind in layer.LEAST_WORK:
        monkeypatch.setitem(layer.LEAST_WORK, kind, 0)
    for kind in layer.SLOWER:
        monkeypatch.setitem(layer.SLOWER, kind, None)
    monkeypatch.setattr(layer, "AMX_TYPES", ())
