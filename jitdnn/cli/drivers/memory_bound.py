"""What the primitives without weights share: they work on the layout that they are given."""

from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import Dims, format_dims, parse_dims, spatial_sizes
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Tensor


class MemoryBound(Problem):
    options = frozenset({"mb", "layout", "tag", "dtype"})

    def parse_shape(self, sizes: str) -> Dims:
        """Read a problem that is only dims, such as `2x16x7`, and set its `text`."""
        batch, *others = parse_dims(sizes)
        dims = (self.settings.mb or batch, *others)
        self.text = format_dims(dims)
        return dims

    def parse_whole_and_part(self, sizes: str) -> tuple[Dims, Dims]:
        """The same for dims and others that broadcast to them, such as `2x16x7:1x16x1`."""
        if sizes.count(":") != 1:
            raise BadInputError("expected the dims of two tensors, such as 8x16:1x16")
        first, second = sizes.split(":")
        whole, part = self.parse_shape(first), parse_dims(second)
        if self.settings.mb and part[0] != 1:
            part = (self.settings.mb, *part[1:])
        self.text += f":{format_dims(part)}"
        return whole, part

    def data_beside(self, whole: Tensor, dims: Dims, tag: str, dtype: str) -> Tensor:
        """Unless it is given a layout, it has that of `whole`, less any blocks."""
        own = "plain" if whole.is_blocked else whole.layout
        return self.data(dims, own if tag in ("", "any") else tag, dtype)

    def data(self, dims: Dims, tag: str = "", dtype: str = "") -> Tensor:
        """With no layout to choose, `any` means C order."""
        layout = tag or self.settings.tag or self.settings.layout
        return Tensor(dims, dtype or self.settings.dtype, "plain" if layout == "any" else layout)


class Differentiable(MemoryBound):
    """A primitive from src to dst that has a backward pass."""

    options = MemoryBound.options | {"dir"}
    directions = ("fwd", "FWD_D", "FWD_I", "bwd", "BWD_DW", "bwd_d", "BWD_D")
    type_counts = (1, 2)
    backward_reads: tuple[str, ...] = ()
    """Which tensors of the forward pass the backward pass takes."""

    def parse_image(self, text: str, *others: str) -> tuple[dict[str, int], dict[str, int]]:
        """The dims of `mb2ic8ih7` by key, and every size that was given."""
        given = self.parse_sizes(text, ["ic"], "mb", "id", "ih", "iw", *others)
        return {"mb": given["mb"], "ic": given["ic"]} | spatial_sizes(given, "i"), given

    def set_src_and_dst(self, src_dims: Dims, dst_dims: Dims) -> None:
        """dst has src's layout unless it is given one."""
        settings = self.settings
        sdt, ddt = self.per_tensor("dtype", 2)
        stag, dtag = self.per_tensor("tag", 2)
        self.src = self.data(src_dims, settings.stag or stag, settings.sdt or sdt)
        dtag = settings.dtag or dtag
        layout = self.src.layout if dtag in ("", "any") else dtag
        self.dst = self.data(dst_dims, layout, settings.ddt or ddt)
        self.inputs, self.outputs = {"src": self.src}, {"dst": self.dst}

    def set_data(self, dims: Dims) -> None:
        """For a primitive that has one descriptor for src and dst."""
        self.set_src_and_dst(dims, dims)
        if (self.src.dtype, self.src.tag) != (self.dst.dtype, self.dst.tag):
            self.lacks(f"a {self.driver} whose dst has another type or layout than its src")
        self.outputs["dst"] = self.src

    def turn_backward(self) -> None:
        self.forward_pass = self.with_settings(dir="fwd", inplace="")
        self.differentiate(["src"], self.backward_reads)
