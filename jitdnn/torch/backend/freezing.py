"""Keeps what was made from frozen tensors for as long as those live and stay unchanged."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from jitdnn.torch.tensors import check_storages

Made = TypeVar("Made")
_version = attrgetter("_version")


class _Entry(NamedTuple, Generic[Made]):
    made: Made
    stamp: list[int]
    watchers: list[object]


class ByWeights(Generic[Made]):
    """One graph may serve several instances of a class, each with its own weights."""

    def __init__(self, new: Callable[[], Made]) -> None:
        self._new = new
        self._entries: dict[Hashable, _Entry[Made]] = {}

    def find(self, weights: Sequence[Tensor]) -> Made:
        identity = tuple(map(id, weights))
        stamp, entry = _stamp(weights), self._entries.get(identity)
        if entry is None or entry.stamp != stamp:
            check_storages(*weights)
            forget = partial(self._entries.pop, identity)
            watchers: list[object] = [weakref.ref(each, forget) for each in weights]
            entry = self._entries[identity] = _Entry(self._new(), stamp, watchers)
        return entry.made


def _stamp(weights: Sequence[Tensor]) -> list[int]:
    """It changes when PyTorch writes to any of them, or gives one other memory."""
    addresses = [*map(Tensor.data_ptr, weights)]
    try:
        return [*addresses, *map(_version, weights)]
    except RuntimeError:  # Tensors that were made in inference mode have no version.
        return [*addresses, *(each._version for each in weights if not each.is_inference())]
