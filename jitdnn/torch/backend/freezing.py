"""Says which tensors to freeze, and keeps what was made from them while they stay unchanged."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from jitdnn.torch import private
from jitdnn.torch.backend.unchanged import Check, check_for
from jitdnn.torch.tensors import check_storages

Made = TypeVar("Made")


def unversioned_state(inputs: Sequence[Any]) -> set[int]:
    """The numbers of Dynamo's inputs, such as caches, to which a write would leave no trace."""
    return {
        number
        for number, x in enumerate(inputs)
        if isinstance(x, Tensor) and x.is_inference() and not isinstance(x, nn.Parameter)
    }


class _Entry(NamedTuple, Generic[Made]):
    made: Made
    stamp: list[int]
    watchers: list[object]
    is_current: Check


class ByWeights(Generic[Made]):
    """One graph may serve several instances of a class, each with its own weights."""

    def __init__(self, new: Callable[[], Made]) -> None:
        self._new = new
        self._entries: dict[Hashable, _Entry[Made]] = {}
        self._latest: _Entry[Made] | None = None

    def find(self, weights: Sequence[Tensor]) -> Made:
        entry = self._latest
        if entry is not None and entry.is_current(tuple(weights)):
            return entry.made
        identity = tuple(map(id, weights))
        stamp, entry = _stamp(weights), self._entries.get(identity)
        if entry is None or entry.stamp != stamp:
            check_storages(*weights)
            forget = partial(self._forget, identity)
            # Once `data` is replaced, a later storage may get the address of the one that died.
            watched = [*weights, *(each.untyped_storage() for each in weights)]
            watchers: list[object] = [weakref.ref(each, forget) for each in watched]
            entry = _Entry(self._new(), stamp, watchers, check_for(weights))
        self._latest = self._entries[identity] = entry
        return entry.made

    def _forget(self, identity: Hashable, watcher: object) -> None:
        self._entries.pop(identity, None)
        self._latest = None


def _stamp(weights: Sequence[Tensor]) -> list[int]:
    """It changes when PyTorch writes to any of them, or gives one other memory."""
    addresses = [*map(Tensor.data_ptr, weights)]
    try:
        return [*addresses, *map(private.version, weights)]
    except RuntimeError:  # Tensors that were made in inference mode have no version.
        return [*addresses, *(private.version(x) for x in weights if not x.is_inference())]
