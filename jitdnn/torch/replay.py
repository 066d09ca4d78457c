"""Remembers what a call allocated and ran, so that the next one like it needs no other Python."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitdnn.core.buffers import address_of
from jitdnn.core.layout import Ints
from jitdnn.operators import eager
from jitdnn.operators.operator import Names, Operator, first_equal
from jitdnn.runtime import cache, plan_revision, settings
from jitdnn.runtime.launch import Executable
from jitdnn.runtime.openmp import borrowed
from jitdnn.torch import private
from jitdnn.torch.tensors import as_array


class _Replay(NamedTuple):
    # The shape, the strides and the type of each result.
    results: list[tuple[Ints, Ints, torch.dtype]]
    # Each kernel, and the numbers of its tensors among the call's arguments and then its results.
    launches: list[tuple[Executable, list[int]]]

    def run(self, addresses: list[int]) -> Any:
        results = []
        for shape, strides, dtype in self.results:
            results.append(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
            addresses.append(results[-1].data_ptr())
        for executable, numbers in self.launches:
            executable([addresses[number] for number in numbers])
        return results[0] if len(results) == 1 else tuple(results)


def replayed(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(fill, *arguments)`, which may read no tensor's values but through `fill`."""
    threads, addresses = torch.get_num_threads(), []
    # PyTorch's choice of a kernel, whose memory format we follow, depends on the last two.
    key: list[Hashable] = [function, plan_revision.current, settings.convolution_algorithm()]
    key += threads, private.uses_onednn()
    for each in arguments:
        if isinstance(each, Tensor):
            key.append((each.shape, each.stride(), each.dtype, each.is_neg()))
            addresses.append(each.data_ptr())
        else:
            key.append(tuple(each) if type(each) is list else each)
    is_watched = settings.verbose_level() or eager.watcher.get() is not None
    with borrowed(threads):
        if not is_watched and (replay := cache.primitives.find(tuple(key))):
            return replay.run(addresses)
        recording = _Recording()
        results = function(recording.fill, *arguments)
    if replay := recording.replay(addresses, results if type(results) is tuple else [results]):
        cache.primitives.add(tuple(key), replay)
    return results


class _Recording:
    def __init__(self) -> None:
        # It holds the arrays, so that no address can come to mean another.
        self._calls: list[tuple[Executable, list[eager.Array]]] = []

    def fill(self, work: Operator | Callable[..., None], **tensors: Tensor | None) -> None:
        """The tensors go by the operator's names. An empty one stands for one that is absent."""
        arrays = {}
        for name, tensor in tensors.items():
            if tensor is not None and (array := as_array(tensor)).shape != (0,):
                arrays[name] = array
        if not isinstance(work, Operator):
            work(**arrays)
            return
        operator = first_equal(work)
        results = tuple([name for name in operator.results + operator.saved if name in arrays])
        if operator.results[0] in results:
            self._launch(operator, arrays, results)
        else:
            operator.gradient(self._launch, arrays, arrays)

    def _launch(self, operator: Operator, tensors: Any, results: Names = ("dst",)) -> Any:
        call = eager.prepare(operator, tensors, results)
        found = call.run(tensors)
        self._calls.append((call.executable, [*call.in_order({**tensors, **found})]))
        return found

    def replay(self, arguments: list[int], results: Sequence[Tensor]) -> _Replay | None:
        """None if some kernel's tensor was a copy, or might be either of two arguments."""
        addresses = [*arguments, *(each.data_ptr() for each in results)]
        launches = []
        for executable, arrays in self._calls:
            used = [address_of(array) for array in arrays]
            if any(addresses.count(address) != 1 for address in used):
                return None
            launches.append((executable, [addresses.index(address) for address in used]))
        layouts = [(tuple(each.shape), each.stride(), each.dtype) for each in results]
        return _Replay(layouts, launches) if launches else None
