"""`softmax`: problems such as `8x12x128x128`."""

from typing import Any

import jitdnn
from jitdnn.cli.drivers.memory_bound import Descs, Differentiable
from jitdnn.cli.peers.onednn_library import SOFTMAX_ACCURATE, SOFTMAX_LOG
from jitdnn.cli.problems.notation import format_dims
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.reference import softmax


class Softmax(Differentiable):
    driver = kind = "softmax"
    options = Differentiable.options | {"alg", "axis", "stag", "dtag", "sdt", "ddt", "inplace"}
    backward_reads = ("dst",)

    def parse(self, sizes: str) -> None:
        if self.settings.alg == "softmax_inf_as_zero":
            self.lacks("the softmax algorithm softmax_inf_as_zero")
        else:
            self.require("alg", ["auto", "softmax", "logsoftmax"])
        self.is_log = self.settings.alg == "logsoftmax"
        data = self.shared_data(self.batch_dims(sizes))
        self.text = format_dims(data.dims)
        self.set_tensors({"src": data}, {"dst": data})

    @property
    def primitive(self) -> Any:
        return getattr(jitdnn, self._name("logsoftmax" if self.is_log else "softmax"))

    def desc_arguments(self, descs: Descs) -> list[Any]:
        return [*self.data_descs(descs), self.settings.axis]

    def onednn_arguments(self, descs: Descs) -> list[Any]:
        kind = SOFTMAX_LOG if self.is_log else SOFTMAX_ACCURATE
        return [kind, *self.onednn_data_descs(descs), self.settings.axis]

    def reference(self, inputs: Arrays) -> Arrays:
        axis, is_log = self.settings.axis, self.is_log
        dst = softmax.forward(inputs["src"], axis=axis, is_log=is_log)
        if self.is_backward:
            return {"diff_src": softmax.backward(dst, inputs["diff_dst"], axis=axis, is_log=is_log)}
        return {"dst": self.attributes.epilogue(dst)}

    def torch_forward(self, torch: Any, src: Any) -> Any:
        return (torch.log_softmax if self.is_log else torch.softmax)(src, self.settings.axis)
