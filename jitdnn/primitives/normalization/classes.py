"""The descriptors and primitives of batch and layer normalization."""

from dataclasses import dataclass
from typing import ClassVar

from jitdnn.codegen.conversion import compute_type
from jitdnn.core import keys
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import normalization_flags as Flags
from jitdnn.core.enums import primitive_kind, query
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.operators.layouts import channels_last, laid_out, spelled_image
from jitdnn.operators.normalization import STATISTICS, Normalization
from jitdnn.primitives.operation import ABSENT, OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc, tensor_query


class _Desc(OperationDesc):
    _is_layer: ClassVar[bool] = False
    prop_kind: PropKind
    data_desc: MemoryDesc
    epsilon: float
    flags: Flags

    _optional = ("stat_desc",)
    _backward_kinds = PropKind.backward, PropKind.backward_data
    _flag_type = Flags

    def _check(self) -> None:
        self._check_rank("data", 2)
        self._expect("stat", self.data_desc.dims[:-1], "needs")
        if not self.epsilon >= 0:
            self._refuse(f"epsilon must be 0 or more, but got {self.epsilon}")
        if self._is_layer and Flags.fuse_norm_relu in self.flags:
            self._refuse("fuse_norm_relu is for batch normalization; use an eltwise post-op")

    def _forward(self) -> Normalization:
        last = self.data_desc.ndims - 1
        return Normalization(
            statistics_dims=tuple(range(last)) if self._is_layer else (1,),
            weights_dims=(last,) if self._is_layer else (1,),
            epsilon=self.epsilon,
            is_given=Flags.use_global_stats in self.flags,
            relu=Flags.fuse_norm_relu in self.flags,
            kind="layer_normalization" if self._is_layer else "batch_normalization",
        )

    def _get(self, name: str) -> MemoryDesc:
        """The flags and the direction say which tensors there are beside the data."""
        dims, is_inference = self.data_desc.dims, self.prop_kind is PropKind.forward_inference
        if name.endswith("scale_shift") and Flags.use_scale_shift in self.flags:
            is_there = name == "scale_shift" or self.prop_kind is PropKind.backward
            return self._derived("scale_shift", ()) if is_there else ABSENT
        if name == "workspace" and Flags.fuse_norm_relu in self.flags and not is_inference:
            # One layout for all data, so that any backward pass takes it.
            return laid_out(MemoryDesc(dims, data_type.u8, "any"), channels_last(len(dims)))
        if name in STATISTICS and (Flags.use_global_stats in self.flags or not is_inference):
            stat = super()._get("stat")
            return self._derived(name, "any") if stat.is_zero() else stat
        return super()._get(name)

    def _derived(self, name: str, layout: str | tuple[()]) -> MemoryDesc:
        dims = self._forward().shapes({"src": self.data_desc.dims})[name]
        return MemoryDesc(dims, compute_type(self.data_desc.data_type), layout)

    def _notation(self) -> str:
        return super()._notation() if self._is_layer else spelled_image(self.data_desc.dims)


class _PrimitiveDesc(PrimitiveDesc):
    _desc: _Desc

    mean_desc = tensor_query(keys.MEAN, "The mean, if a call reads or writes it.")
    variance_desc = tensor_query(keys.VARIANCE, "The variance, if a call reads or writes it.")

    def query_md(self, what: query, idx: int = 0) -> MemoryDesc:
        """As for any primitive. The statistics are sources or destinations 1 and 2."""
        found = super().query_md(what, idx)
        if what is query.weights_md and idx == 0:
            return self._desc._derived("scale_shift", ())
        if (what is query.src_md or what is query.dst_md) and idx in (1, 2):
            if (what is query.src_md) == (keys.MEAN in self.inputs):
                return self.mean_desc() if idx == 1 else self.variance_desc()
            return ABSENT
        return found


class batch_normalization_forward(primitive):
    """dst = gamma * (src - mean) / sqrt(variance + epsilon) + beta, for each channel.

    The statistics are over every dim but dim 1, and the variance is biased. It may work in place.
    """

    kind = primitive_kind.batch_normalization

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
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
    class desc(_Desc):
        """`prop_kind.backward` with `use_scale_shift` gives diff_scale_shift too."""

        prop_kind: PropKind
        diff_data_desc: MemoryDesc
        data_desc: MemoryDesc
        epsilon: float
        flags: Flags

    class primitive_desc(_PrimitiveDesc):
        _forward = batch_normalization_forward.primitive_desc


class layer_normalization_forward(primitive):
    """dst = gamma * (src - mean) / sqrt(variance + epsilon) + beta, along the last dim.

    The variance is biased. It may work in place.
    """

    kind = primitive_kind.layer_normalization

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """`stat_desc` may be left out; the statistics then follow the order of the data's dims."""

        _is_layer = True
        prop_kind: PropKind
        data_desc: MemoryDesc
        stat_desc: MemoryDesc
        epsilon: float
        flags: Flags

    class primitive_desc(_PrimitiveDesc):
        _takes_post_ops = True


class layer_normalization_backward(primitive):
    """The gradients of layer normalization. It may overwrite diff_dst."""

    kind = primitive_kind.layer_normalization

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """`prop_kind.backward` with `use_scale_shift` gives diff_scale_shift too."""

        _is_layer = True
        prop_kind: PropKind
        diff_data_desc: MemoryDesc
        data_desc: MemoryDesc
        stat_desc: MemoryDesc
        epsilon: float
        flags: Flags

    class primitive_desc(_PrimitiveDesc):
        _forward = layer_normalization_forward.primitive_desc
