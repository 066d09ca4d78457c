"""`eltwise`: problems such as `32x64x56x56`."""

from typing import Any

import numpy as np

from jitdnn.cli.drivers.memory_bound import Descs, Differentiable
from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.onednn_library import eltwise_arguments
from jitdnn.cli.problems.notation import format_dims
from jitdnn.cli.problems.post_ops import ELTWISE, LACKING_ELTWISE, SAME_FORWARD
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference import eltwise


class Eltwise(Differentiable):
    driver = kind = "eltwise"
    options = Differentiable.options | {"alg", "alpha", "beta", "inplace"}
    algorithms = ELTWISE | SAME_FORWARD
    lacking_algorithms = LACKING_ELTWISE
    backward_reads = ("src",)

    def parse(self, sizes: str) -> None:
        self.function = self.algorithm.name.removeprefix("eltwise_")
        self.parameters = self.settings.alpha, self.settings.beta
        if self.is_backward and self.settings.alg in SAME_FORWARD:
            self.lacks("the backward passes of clip_v2 and of the algorithms that end in _dst")
        if self.function == "clip" and self.settings.beta < self.settings.alpha:
            self.skip("clip needs a --beta that is not below --alpha")
        data = self.shared_data(self.batch_dims(sizes))
        self.text = format_dims(data.dims)
        self.set_tensors({"src": data}, {"dst": data})

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """Wide enough to reach every branch."""
        width = 8.0
        if self.function in ("clip", "bounded_relu") and name == "src":
            width = max(width, min(3 * max(map(abs, self.parameters)), 1000))
        values = width * super().random_values(name, rng)
        return values + 4.5 if self.function in ("sqrt", "log") else values

    def desc_arguments(self, descs: Descs) -> list[Any]:
        return [self.algorithm, *self.data_descs(descs), *self.parameters]

    def onednn_arguments(self, descs: Descs) -> list[Any]:
        kind, *parameters = eltwise_arguments(self.algorithm, *self.parameters)
        return [kind, *self.onednn_data_descs(descs), *parameters]

    def reference(self, inputs: Arrays) -> Arrays:
        name, src = self.function, inputs["src"]
        if self.is_backward:
            return {"diff_src": eltwise.backward(name, src, inputs["diff_dst"], *self.parameters)}
        return {"dst": self.attributes.epilogue(eltwise.forward(name, src, *self.parameters))}

    def torch_forward(self, torch: Any, src: Any) -> Any:
        functional = torch.nn.functional
        alpha, beta = eltwise.parameters(self.function, *self.parameters)
        match self.function:
            case "tanh" | "square" | "abs" | "exp" | "sqrt" | "log":
                return getattr(torch, self.function)(src)
            case "mish":
                return functional.mish(src)
            case "hardswish" if np.allclose((alpha, beta), (1 / 6, 0.5)):
                return functional.hardswish(src)
            case "relu":
                return functional.leaky_relu(src, alpha) if alpha else src.relu()
            case "gelu" | "gelu_erf":
                return functional.gelu(
                    src, approximate="tanh" if self.function == "gelu" else "none"
                )
            case "elu":
                return functional.elu(src, alpha)
            case "logistic":
                return src.sigmoid()
            case "soft_relu":
                return functional.softplus(src, alpha)
            case "swish" if alpha == 1:
                return functional.silu(src)
            case "clip":
                return src.clamp(alpha, beta)
            case "bounded_relu":
                return src.clamp(0, alpha)
        raise PeerError(f"it has no {self.function} with alpha {alpha:g} and beta {beta:g}")
