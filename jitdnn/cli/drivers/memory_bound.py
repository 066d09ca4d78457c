"""What the primitives without weights share: data in one layout, and one or two passes."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import jitdnn
from jitdnn import algorithm, prop_kind
from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.notation import Dims, parse_dims
from jitdnn.cli.problems.problem import Call, Problem
from jitdnn.cli.problems.tensor import Arrays, Tensor
from jitdnn.runtime.host import host_target

Descs = dict[str, Any]
"""One library's memory descriptors, by tensor name."""

PASSES = {
    "fwd": prop_kind.forward_training,
    "FWD_D": prop_kind.forward_training,
    "FWD_I": prop_kind.forward_inference,
    "bwd": prop_kind.backward,
    "BWD_DW": prop_kind.backward,
    "bwd_d": prop_kind.backward_data,
    "BWD_D": prop_kind.backward_data,
}


class MemoryBound(Problem):
    options = frozenset({"mb", "layout", "tag", "dtype"})
    lacking_algorithms: ClassVar[tuple[str, ...]] = ()
    algorithms: ClassVar[Mapping[str, algorithm]]
    """By the names that `--alg` takes. `auto` is the first."""
    onednn_likes_blocks: ClassVar[bool] = False
    """Whether oneDNN may be faster on blocked channels, even with reorders."""

    @property
    def algorithm(self) -> algorithm:
        if self.settings.alg in self.lacking_algorithms:
            self.lacks(f"the {self.driver} algorithm {self.settings.alg}")
        else:
            self.require("alg", ["auto", *self.algorithms])
        return self.algorithms.get(self.settings.alg, next(iter(self.algorithms.values())))

    def batch_dims(self, sizes: str) -> Dims:
        batch, *others = parse_dims(sizes)
        return (self.settings.mb or batch, *others)

    def data(self, dims: Dims, tag: str = "", dtype: str = "") -> Tensor:
        """These primitives work on the layout that they are given, so `any` is C order."""
        settings = self.settings
        layout = tag or settings.tag or settings.layout
        return Tensor(dims, dtype or settings.dtype, "plain" if layout == "any" else layout)

    def free_descs(self, library: Library) -> dict[str, Handle]:
        """oneDNN takes no `any` here, so this names the layout that it was tuned for."""
        block = 16 if host_target().vector_bytes == 64 else 8
        descs = {}
        for name, tensor in self.tensors.items():
            if self.onednn_likes_blocks and 3 <= len(tensor.dims) <= 5:
                tensor = replace(tensor, layout=f"{'aBcde'[: len(tensor.dims)]}{block}b")
            descs[name] = tensor.onednn_desc(library)
        return descs


class Differentiable(MemoryBound):
    """A primitive from src to dst that has a backward pass."""

    options = MemoryBound.options | {"dir"}
    type_counts = (1, 2)
    kind: ClassVar[str]
    """How the primitives' names begin, in jitdnn and in oneDNN."""
    backward_reads: ClassVar[tuple[str, ...]] = ()
    """Which tensors of the forward pass the backward pass takes."""

    @property
    def prop(self) -> prop_kind:
        self.require("dir", PASSES)
        return PASSES[self.settings.dir]

    @property
    def is_backward(self) -> bool:
        return self.prop in (prop_kind.backward, prop_kind.backward_data)

    def src_and_dst(self, src_dims: Dims, dst_dims: Dims) -> tuple[Tensor, Tensor]:
        """dst has src's layout unless it is given one."""
        settings = self.settings
        (sdt, ddt), (stag, dtag) = self.each("dtype", 2), self.each("tag", 2)
        src = self.data(src_dims, settings.stag or stag, settings.sdt or sdt)
        dtag = settings.dtag or dtag
        layout = src.layout if dtag in ("", "any") else dtag
        return src, self.data(dst_dims, layout, settings.ddt or ddt)

    def shared_data(self, dims: Dims) -> Tensor:
        """For a primitive that has one descriptor for src and dst."""
        src, dst = self.src_and_dst(dims, dims)
        if (src.dtype, src.tag) != (dst.dtype, dst.tag):
            self.lacks(f"a {self.driver} whose dst has another type or layout than its src")
        return src

    def set_tensors(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        """State the tensors of the forward pass, once `text` is set."""
        self.inputs, self.outputs = inputs, outputs
        if self.is_backward:
            self.forward_pass = type(self)(self.text, replace(self.settings, dir="fwd", inplace=""))
            read = {name: t for name, t in self.tensors.items() if name in self.backward_reads}
            self.inputs = read | {"diff_dst": outputs["dst"]}
            self.outputs = {"diff_src": inputs["src"]}

    def ends(self, descs: Descs) -> list[Any]:
        """The descriptors of src and dst, or of their gradients."""
        prefix = "diff_" if self.is_backward else ""
        return [descs[f"{prefix}src"], descs[f"{prefix}dst"]]

    def data_descs(self, descs: Descs) -> list[Any]:
        """DNNL's `data`, with `diff_data` before it in a backward pass."""
        return [self.ends(descs)[0], *self._saved(descs)]

    def onednn_data_descs(self, descs: Descs) -> list[Any]:
        """Version 3 names each tensor where `data_descs` has one for two."""
        return [*self.ends(descs), *self._saved(descs)]

    @abstractmethod
    def desc_arguments(self, descs: Descs) -> list[Any]:
        """What follows the prop kind in jitdnn's descriptor."""

    def desc_keywords(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def onednn_arguments(self, descs: Descs) -> list[Any]:
        """What lies between the prop kind and the hint in oneDNN's."""

    def torch_forward(self, torch: Any, src: Any) -> Any:
        raise PeerError("it has no such operation")

    @property
    def primitive(self) -> Any:
        return getattr(jitdnn, self._name(self.kind))

    def describe(self, attr: jitdnn.primitive_attr, engine: jitdnn.engine) -> Any:
        arguments = self.desc_arguments(self.descs)
        desc = self.primitive.desc(*self._head, *arguments, **self.desc_keywords())
        hint = [self.forward_pass.primitive_desc(engine)] if self.forward_pass else []
        return self.primitive.primitive_desc(desc, attr, engine, *hint)

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        hint = [self.onednn_forward(library, descs)] if self.is_backward else []
        arguments = self.onednn_arguments(descs)
        name, attr = self._name(self.kind), self.attributes.onednn(library)
        return library.primitive_desc(name, *self._head, *arguments, *hint, attr=attr)

    def onednn_forward(self, library: Library, descs: dict[str, Handle]) -> Handle:
        assert self.forward_pass
        src, dst = self.ends(descs)
        return self.forward_pass.onednn(library, {"src": src, "dst": dst})

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        src = torch.from_numpy(arrays["src"]).requires_grad_(self.is_backward)
        try:
            dst = self.torch_forward(torch, src)
        except (RuntimeError, ValueError) as error:
            raise PeerError(str(error)) from None
        if not self.is_backward:
            return lambda: {"dst": self.torch_forward(torch, src)}
        diff_dst = torch.from_numpy(arrays["diff_dst"])
        return lambda: {"diff_src": torch.autograd.grad(dst, src, diff_dst, retain_graph=True)[0]}

    @property
    def _head(self) -> list[prop_kind]:
        return [] if self.is_backward else [self.prop]

    def _name(self, kind: str) -> str:
        return f"{kind}_{'backward' if self.is_backward else 'forward'}"

    def _saved(self, descs: Descs) -> list[Any]:
        return [descs[name] for name in self.backward_reads[:1] if self.is_backward]
