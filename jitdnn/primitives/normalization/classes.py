"""The descriptors and primitives of batch and layer normalization."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.target import Target
from jitdnn.core import keys
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import normalization_flags as Flags
from jitdnn.core.enums import primitive_kind, query
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.layout import factors
from jitdnn.primitives.layouts import laid_out, like, row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.normalization.plan import Planner
from jitdnn.primitives.operation import ABSENT, OperationDesc, spelled_dims
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.types import common_float_type

_STATISTICS = ("mean", "variance")


class _Desc(OperationDesc):
    _is_layer: ClassVar[bool] = False
    prop_kind: PropKind
    data_desc: MemoryDesc
    epsilon: float
    flags: Flags

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._bind(args, kwargs)
        self._make_floats("epsilon")
        vars(self)["flags"] = self._flags("flags", Flags)
        dims, diff, stat = self.data_desc.dims, super()._get("diff_data"), super()._get("stat")
        if diff.is_zero():
            self._require_forward(self.prop_kind)
        elif (
            self.prop_kind is not PropKind.backward and self.prop_kind is not PropKind.backward_data
        ):
            self._refuse(f"prop_kind must be backward or backward_data, not {self.prop_kind!r}")
        else:
            self._require_diff_like_data()
        if not 2 <= len(dims) <= 5:
            self._refuse(f"data must have 2 to 5 dims, but has {dims}")
        if not stat.is_zero() and stat.dims != dims[:-1]:
            self._refuse(f"stat has dims {stat.dims}, but needs {dims[:-1]}")
        if not self.epsilon >= 0:
            self._refuse(f"epsilon must be 0 or more, but got {self.epsilon}")
        if self._is_layer and Flags.fuse_norm_relu in self.flags:
            self._refuse("fuse_norm_relu is for batch normalization; use an eltwise post-op")

    def _get(self, name: str) -> MemoryDesc:
        dims, dtype = self.data_desc.dims, compute_type(self.data_desc.data_type)
        channels = dims[-1 if self._is_layer else 1]
        if name.endswith("scale_shift"):
            return MemoryDesc((2, channels), dtype)
        if name == "workspace":
            # One layout for all data, so that any backward pass takes it.
            return laid_out(MemoryDesc(dims, data_type.u8, "any"), [0, *range(2, len(dims)), 1])
        if name not in _STATISTICS:
            return super()._get("diff_data" if name.startswith("diff_") else "data")
        if not (stat := super()._get("stat")).is_zero():
            return stat
        return MemoryDesc(dims[:-1] if self._is_layer else (channels,), dtype, "any")

    def _if(self, flag: Flags, *names: str) -> tuple[str, ...]:
        return names if flag in self.flags else ()


class _PrimitiveDesc(PrimitiveDesc):
    _desc: Any
    _may_flush_subnormals = False

    @classmethod
    def _choose_layouts(
        cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
    ) -> Mapping[str, MemoryDesc]:
        common_float_type(cls._name(), {n: md for n, md in tensors.items() if n != "workspace"})
        data = row_major(tensors["src"])
        strides = [abs(digits[0][1]) for digits in factors(data)]
        kept = range(data.ndims - 1 if desc._is_layer else 1)
        order = sorted(kept, key=lambda dim: -strides[dim])
        return {
            name: laid_out(md, order) if name in _STATISTICS else like(md, data)
            for name, md in tensors.items()
        }

    @staticmethod
    @contextmanager
    def _planner(desc: Any, lowering: Lowering) -> Iterator[Planner]:
        planner = Planner(lowering, desc.data_desc.ndims, desc._is_layer, desc.epsilon)
        with planner.workspace_like_data():
            yield planner

    def mean_desc(self) -> MemoryDesc:
        """The mean; the zero descriptor if a call neither reads nor writes it."""
        return self.query_md(query.exec_arg_md, keys.MEAN)

    def variance_desc(self) -> MemoryDesc:
        """The variance; the zero descriptor if a call neither reads nor writes it."""
        return self.query_md(query.exec_arg_md, keys.VARIANCE)

    def query_md(self, what: query, idx: int = 0) -> MemoryDesc:
        """As for any primitive. The statistics are sources or destinations 1 and 2."""
        found = super().query_md(what, idx)
        if what is query.weights_md and idx == 0:
            scale_shift: MemoryDesc = self._desc._get("scale_shift")
            return scale_shift
        if (what is query.src_md or what is query.dst_md) and idx in (1, 2):
            if (what is query.src_md) == (keys.MEAN in self.inputs):
                return self.mean_desc() if idx == 1 else self.variance_desc()
            return ABSENT
        return found

    def _problem(self) -> str:
        if self._desc._is_layer:
            return spelled_dims(self.src_desc())
        dims = self.src_desc().dims
        names = ["mb", "ic", *["id", "ih", "iw"][5 - len(dims) :]]
        return "".join(f"{name}{size}" for name, size in zip(names, dims, strict=True))


class _Forward(_PrimitiveDesc):
    _in_place = (("src", "dst"),)
    _takes_post_ops = True

    @classmethod
    def _arguments(cls, desc: Any) -> tuple[Sequence[str], Sequence[str]]:
        given = desc._if(Flags.use_global_stats, *_STATISTICS)
        inputs = "src", *given, *desc._if(Flags.use_scale_shift, "scale_shift")
        if desc.prop_kind is PropKind.forward_inference:
            return inputs, ["dst"]
        found = () if given else _STATISTICS
        return inputs, ["dst", *found, *desc._if(Flags.fuse_norm_relu, "workspace")]

    @classmethod
    def _plan(cls, desc: Any, lowering: Lowering) -> None:
        with cls._planner(desc, lowering) as planner:
            planner.forward(
                is_training=desc.prop_kind is PropKind.forward_training,
                global_stats=Flags.use_global_stats in desc.flags,
                relu=Flags.fuse_norm_relu in desc.flags,
            )


class _Backward(_PrimitiveDesc):
    _in_place = (("diff_dst", "diff_src"),)
    _direction = PropKind.backward

    @classmethod
    def _arguments(cls, desc: Any) -> tuple[Sequence[str], Sequence[str]]:
        weights = desc._if(Flags.use_scale_shift, "scale_shift")
        workspace = desc._if(Flags.fuse_norm_relu, "workspace")
        learnt = ["diff_scale_shift"] if weights and desc.prop_kind is PropKind.backward else []
        return ["src", *_STATISTICS, "diff_dst", *weights, *workspace], ["diff_src", *learnt]

    @classmethod
    def _plan(cls, desc: Any, lowering: Lowering) -> None:
        with cls._planner(desc, lowering) as planner:
            planner.backward(Flags.use_global_stats in desc.flags)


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

    class primitive_desc(_Forward):
        pass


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

    class primitive_desc(_Backward):
        _forward = batch_normalization_forward.primitive_desc


class layer_normalization_forward(primitive):
    """dst = gamma * (src - mean) / sqrt(variance + epsilon) + beta, along the last dim.

    The variance is biased. It may work in place.
    """

    kind = primitive_kind.layer_normalization

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """`stat_desc` may be left out; the statistics then follow the order of the data's dims."""

        _is_layer, _optional = True, ("stat_desc",)
        prop_kind: PropKind
        data_desc: MemoryDesc
        stat_desc: MemoryDesc
        epsilon: float
        flags: Flags

    class primitive_desc(_Forward):
        pass


class layer_normalization_backward(primitive):
    """The gradients of layer normalization. It may overwrite diff_dst."""

    kind = primitive_kind.layer_normalization

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """`prop_kind.backward` with `use_scale_shift` gives diff_scale_shift too."""

        _is_layer, _optional = True, ("stat_desc",)
        prop_kind: PropKind
        diff_data_desc: MemoryDesc
        data_desc: MemoryDesc
        stat_desc: MemoryDesc
        epsilon: float
        flags: Flags

    class primitive_desc(_Backward):
        _forward = layer_normalization_forward.primitive_desc
