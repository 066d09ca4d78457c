"""`resampling`: problems such as `mb8ic256_ih28oh56`."""

from typing import Any, ClassVar

from jitdnn import algorithm
from jitdnn.cli.drivers.memory_bound import Descs, Differentiable
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import parse_image, spatial_sizes
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.reference import resampling


class Resampling(Differentiable):
    driver = kind = "resampling"
    options = Differentiable.options | {"alg", "sdt", "ddt"}
    algorithms: ClassVar = {
        "nearest": algorithm.resampling_nearest,
        "linear": algorithm.resampling_linear,
    }
    onednn_likes_blocks = True

    def parse(self, sizes: str) -> None:
        self.is_linear = self.algorithm is algorithm.resampling_linear
        image, given = parse_image(sizes, self.settings.mb, others=("od", "oh", "ow"))
        mb, ic = image["mb"], image["ic"]
        before, after = spatial_sizes(given, "i"), spatial_sizes(given, "o")
        if not before or len(before) != len(after):
            raise BadInputError("the outermost axis needs both its sizes, such as ih and oh")
        axes = (f"{i}{before[i]}{o}{after[o]}" for i, o in zip(before, after, strict=True))
        self.text = "_".join([f"mb{mb}ic{ic}", *axes])
        self.src, self.dst = self.src_and_dst((mb, ic, *before.values()), (mb, ic, *after.values()))
        self.set_tensors({"src": self.src}, {"dst": self.dst})

    def desc_arguments(self, descs: Descs) -> list[Any]:
        return [self.algorithm, *self.ends(descs)]

    def onednn_arguments(self, descs: Descs) -> list[Any]:
        return [self.algorithm, None, *self.ends(descs)]  # No factors.

    def reference(self, inputs: Arrays) -> Arrays:
        name = self.algorithm.name
        if self.is_backward:
            diff_dst, dims = inputs["diff_dst"], self.src.dims
            return {"diff_src": resampling.backward(diff_dst, algorithm=name, src_dims=dims)}
        dst = resampling.forward(inputs["src"], algorithm=name, dst_dims=self.dst.dims)
        return {"dst": self.attributes.epilogue(dst)}

    def torch_forward(self, torch: Any, src: Any) -> Any:
        linear = ("linear", "bilinear", "trilinear")[src.ndim - 3]
        mode = linear if self.is_linear else "nearest-exact"
        return torch.nn.functional.interpolate(src, self.dst.dims[2:], mode=mode)
