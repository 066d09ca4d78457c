import pytest


@pytest.fixture(autouse=True)
def kernels_for_small_tensors(monkeypatch):
    """Norms and pooling leave small tensors to PyTorch, and these tests use no others.

    Nor may it matter whether the host has AMX.
    """
    layer = pytest.importorskip("jitdnn.torch.layer", exc_type=ImportError)
    monkeypatch.setattr(layer, "FEWEST_ELEMENTS", dict.fromkeys(layer.FEWEST_ELEMENTS, (0, 0)))
    monkeypatch.setattr(layer, "AMX_TYPES", ())
