"""The descriptors and primitives of batch, layer and group normalization."""

from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

from jitdnn.core import keys
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import SIZE_LIMIT, MemoryDesc
from jitdnn.core.enums import normalization_flags as Flags
from jitdnn.core.enums import primitive_kind, query
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.layout import Ints
from jitdnn.operators.layouts import channels_last, laid_out, spelled_image
from jitdnn.operators.normalization import STATISTICS, Normalization
from jitdnn.primitives.operation import ABSENT, OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc, tensor_query

_FUSED = Flags.fuse_norm_relu | Flags.fuse_norm_add_relu
_APART = Flags.use_scale | Flags.use_shift
_PARAMETERS = {
    "scale_shift": Flags.use_scale_shift,
    "scale": Flags.use_scale,
    "shift": Flags.use_shift,
}


class _Desc(OperationDesc):
    prop_kind: PropKind
    epsilon: float
    flags: Flags

    _kind: ClassVar[str]
    _optional: ClassVar[tuple[str, ...]] = ()
    _backward_kinds = PropKind.backward, PropKind.backward_data
    _flag_type = Flags

    def _check(self) -> None:
        name = "data" if "data_desc" in vars(self) else "src"
        self._check_rank(name, 2)
        for other in "dst", "diff_src":
            self._expect(other, self._dims(name), f"{name} has")
        if not self.epsilon >= 0:
            self._refuse(f"epsilon must be 0 or more, but got {self.epsilon}")
        if (fused := self.flags & _FUSED) and self._kind != "batch":
            self._refuse(f"{fused.name} is for batch normalization; use post-ops")
        if Flags.rms_norm in self.flags and self._kind != "layer":
            self._refuse("rms_norm is for layer normalization")
        if Flags.use_scale_shift in self.flags and self.flags & _APART:
            self._refuse("use_scale_shift cannot be combined with use_scale or use_shift")

    def _normalization(self, kept: Ints, weighted: Ints, groups: int = 0) -> Normalization:
        return Normalization(
            statistics_dims=kept,
            weights_dims=weighted,
            epsilon=self.epsilon,
            is_given=Flags.use_global_stats in self.flags,
            relu=bool(self.flags & _FUSED),
            groups=groups,
            kind=f"{self._kind}_normalization",
            is_rms=Flags.rms_norm in self.flags,
            adds=Flags.fuse_norm_add_relu in self.flags,
            parameters=("scale", "shift") if self.flags & _APART else ("weights", "bias"),
        )

    def _get(self, name: str) -> MemoryDesc:
        """The flags and the direction say which tensors there are beside the data."""
        own, is_inference = name.removeprefix("diff_"), self.prop_kind is PropKind.forward_inference
        if own in _PARAMETERS and _PARAMETERS[own] in self.flags:
            is_there = name == own or self.prop_kind is PropKind.backward
            return self._derived(own, ()) if is_there else ABSENT
        if name == "workspace" and self.flags & _FUSED and not is_inference:
            # One layout for all data, so that any backward pass takes it.
            dims = self._get("src").dims
            return laid_out(MemoryDesc(dims, data_type.u8, "any"), channels_last(len(dims)))
        if name in STATISTICS and (Flags.use_global_stats in self.flags or not is_inference):
            stat = super()._get("stat")
            layout = () if self._kind == "group" else "any"
            return self._derived(name, layout) if stat.is_zero() else stat
        # A descriptor for dst alone goes before the one for all data.
        tensor: MemoryDesc = vars(self).get(f"{name}_desc", ABSENT)
        return super()._get(name.removesuffix("_1")) if tensor.is_zero() else tensor

    def _derived(self, name: str, layout: str | tuple[()]) -> MemoryDesc:
        src = self._get("src")
        dims = self._forward().shapes({"src": src.dims})[name]
        types = (self._get(each).data_type for each in ("src", "dst"))
        is_double = data_type.f64 in types
        return MemoryDesc(dims, data_type.f64 if is_double else data_type.f32, layout)


class _BatchDesc(_Desc):
    _kind = "batch"

    def _forward(self) -> Normalization:
        return self._normalization((1,), (1,))

    def _notation(self) -> str:
        return spelled_image(self._dims("data"))


class _LayerDesc(_Desc):
    _kind = "layer"
    _optional = "stat_desc", "dst_desc", "diff_dst_desc"

    def _check(self) -> None:
        super()._check()
        self._expect("stat", self._dims("data")[:-1], "needs")

    def _forward(self) -> Normalization:
        last = len(self._dims("data")) - 1
        return self._normalization(tuple(range(last)), (last,))


class _GroupDesc(_Desc):
    _kind = "group"
    groups: int

    def _check(self) -> None:
        super()._check()
        groups, channels = self.groups, self._dims("src")[1]
        if not isinstance(groups, Integral) or not 0 < groups < SIZE_LIMIT or channels % groups:
            self._refuse(f"groups is {groups!r}, but must divide the {channels} channels")
        self._set("groups", int(groups))

    def _forward(self) -> Normalization:
        return self._normalization((0, 1), (1,), self.groups)

    def _notation(self) -> str:
        return f"g{self.groups}{spelled_image(self._dims('src'))}"


class _PrimitiveDesc(PrimitiveDesc):
    _desc: _Desc

    mean_desc = tensor_query(keys.MEAN, "The mean, if a call reads or writes it.")
    variance_desc = tensor_query(keys.VARIANCE, "The variance, if a call reads or writes it.")

    def query_md(self, what: query, idx: int = 0) -> MemoryDesc:
        """As for any primitive. The statistics are sources or destinations 1 and 2.

        The weights are the scale and the shift: either one, or both as two rows.
        """
        found, is_apart = super().query_md(what, idx), self._desc.flags & _APART
        if what is query.weights_md and idx == 0:
            return self._desc._derived("scale" if is_apart else "scale_shift", ())
        if what is query.diff_weights_md and idx == 0 and is_apart:
            is_there = self._desc.prop_kind is PropKind.backward
            return self.weights_desc() if is_there else ABSENT
        if (what is query.src_md or what is query.dst_md) and idx in (1, 2):
            if (what is query.src_md) == (keys.VARIANCE in self.inputs):
                return self.mean_desc() if idx == 1 else self.variance_desc()
            return ABSENT
        return found


class batch_normalization_forward(primitive):
    """dst = gamma * (src - mean) / sqrt(variance + epsilon) + beta, for each channel.

    The statistics are over every dim but dim 1, and the variance is biased. It may work in place.
    """

    kind = primitive_kind.batch_normalization

    @dataclass(frozen=True, init=False)
    class desc(_BatchDesc):
        """Without `use_global_stats`, inference too uses the statistics of the batch."""

        prop_kind: PropKind
        data_desc: MemoryDesc
        epsilon: float
        flags: Flags

    class primitive_desc(_PrimitiveDesc):
        _takes_post_ops = True


class batch_normalization_backward(primitive):
    """The gradients of batch normalization. It may overwrite diff_dst."""

    kind = primitive_kind.batch_normalization

    @dataclass(frozen=True, init=False)
    class desc(_BatchDesc):
        """`prop_kind.backward` gives the gradients of any scale and shift too."""

        prop_kind: PropKind
        diff_data_desc: MemoryDesc
        data_desc: MemoryDesc
        epsilon: float
        flags: Flags

    class primitive_desc(_PrimitiveDesc):
        _forward = batch_normalization_forward.primitive_desc


class layer_normalization_forward(primitive):
    """dst = gamma * (src - mean) / sqrt(variance + epsilon) + beta, along the last dim.

    The variance is biased. With `rms_norm`, the mean counts as 0. It may work in place.
    """

    kind = primitive_kind.layer_normalization

    @dataclass(frozen=True, init=False)
    class desc(_LayerDesc):
        """`stat_desc` may be left out; the statistics then follow the order of the data's dims.

        `dst_desc` is for a result in another type or layout than the data.
        """

        prop_kind: PropKind
        data_desc: MemoryDesc
        stat_desc: MemoryDesc
        epsilon: float
        flags: Flags
        dst_desc: MemoryDesc = ABSENT

    class primitive_desc(_PrimitiveDesc):
        _takes_post_ops, _takes_scales = True, ("src", "dst")


class layer_normalization_backward(primitive):
    """The gradients of layer normalization. It may overwrite diff_dst."""

    kind = primitive_kind.layer_normalization

    @dataclass(frozen=True, init=False)
    class desc(_LayerDesc):
        """`prop_kind.backward` gives the gradients of any scale and shift too.

        `diff_dst_desc` is for a diff_dst in another type or layout than diff_src.
        """

        prop_kind: PropKind
        diff_data_desc: MemoryDesc
        data_desc: MemoryDesc
        stat_desc: MemoryDesc
        epsilon: float
        flags: Flags
        diff_dst_desc: MemoryDesc = ABSENT

    class primitive_desc(_PrimitiveDesc):
        _forward = layer_normalization_forward.primitive_desc


class group_normalization_forward(primitive):
    """dst = gamma * (src - mean) / sqrt(variance + epsilon) + beta, for each group of channels.

    Each sample has its own statistics, and the variance is biased. It may work in place.
    """

    kind = primitive_kind.group_normalization

    @dataclass(frozen=True, init=False)
    class desc(_GroupDesc):
        """The statistics are (samples, groups), and gamma and beta have each channel."""

        prop_kind: PropKind
        src_desc: MemoryDesc
        dst_desc: MemoryDesc
        groups: int
        epsilon: float
        flags: Flags

    class primitive_desc(_PrimitiveDesc):
        _takes_post_ops, _takes_scales = True, ("src", "dst")


class group_normalization_backward(primitive):
    """The gradients of group normalization. It may overwrite diff_dst."""

    kind = primitive_kind.group_normalization

    @dataclass(frozen=True, init=False)
    class desc(_GroupDesc):
        """`prop_kind.backward` gives the gradients of any scale and shift too."""

        prop_kind: PropKind
        diff_src_desc: MemoryDesc
        diff_dst_desc: MemoryDesc
        src_desc: MemoryDesc
        groups: int
        epsilon: float
        flags: Flags

    class primitive_desc(_PrimitiveDesc):
        _forward = group_normalization_forward.primitive_desc
