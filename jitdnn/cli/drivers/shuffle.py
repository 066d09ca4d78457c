"""`shuffle`: problems such as `32x240x28x28`."""

from ctypes import c_int64
from typing import Any

from jitdnn.cli.drivers.memory_bound import Descs, Differentiable
from jitdnn.cli.errors import PeerError
from jitdnn.cli.problems.notation import format_dims
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.reference import rearrange


class Shuffle(Differentiable):
    driver = kind = "shuffle"
    options = Differentiable.options | {"axis", "group"}
    tolerance = 0.0

    def parse(self, sizes: str) -> None:
        self.axis, self.group_size = self.settings.axis, self.settings.group
        data = self.shared_data(self.batch_dims(sizes))
        self.text = format_dims(data.dims)
        self.set_tensors({"src": data}, {"dst": data})

    def desc_arguments(self, descs: Descs) -> list[Any]:
        return [*self.data_descs(descs), self.axis, self.group_size]

    def onednn_arguments(self, descs: Descs) -> list[Any]:
        return [*self.ends(descs), self.axis, c_int64(self.group_size)]

    def reference(self, inputs: Arrays) -> Arrays:
        [source], [result] = self.inputs, self.outputs
        shuffled = rearrange.shuffle(
            inputs[source], axis=self.axis, group_size=self.group_size, backward=self.is_backward
        )
        return {result: shuffled}

    def torch_forward(self, torch: Any, src: Any) -> Any:
        if self.axis != 1:
            raise PeerError("it shuffles only channels")
        return torch.channel_shuffle(src, src.shape[1] // self.group_size)
