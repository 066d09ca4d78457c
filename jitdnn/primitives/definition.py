"""What each kind of primitive defines, and how that turns an operation into a plan."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

from jitdnn.codegen.target import Target
from jitdnn.core import keys
from jitdnn.core.arguments import Parameter, check_writable_layout
from jitdnn.core.attributes import Attributes
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import prop_kind, query
from jitdnn.core.errors import UnimplementedError
from jitdnn.primitives.attributed import check_quantization, post_op_parameters
from jitdnn.primitives.lowering import Lowered, Lowering
from jitdnn.primitives.operation import OperationDesc, identity, operation_name
from jitdnn.primitives.planned import Fields, Forced, Planned, plan_for

# The argument that each query means at index 0, 1...
QUERIES: Mapping[query, tuple[int, ...]] = {
    query.src_md: (keys.SRC,),
    query.diff_src_md: (keys.DIFF_SRC,),
    query.weights_md: (keys.WEIGHTS, keys.BIAS),
    query.diff_weights_md: (keys.DIFF_WEIGHTS, keys.DIFF_BIAS),
    query.dst_md: (keys.DST,),
    query.diff_dst_md: (keys.DIFF_DST,),
    query.workspace_md: (keys.WORKSPACE,),
    query.scratchpad_md: (keys.SCRATCHPAD,),
}


class Definition:
    """The half of a primitive descriptor that a kind of primitive fills in."""

    # Its tensors, named as the fields of its descriptor are.
    _inputs: ClassVar[tuple[str, ...]]
    _outputs: ClassVar[tuple[str, ...]]
    _direction: ClassVar[prop_kind] = prop_kind.undef
    # The class of the forward primitive descriptors that it takes as hints.
    _forward: ClassVar[type[Any] | None] = None
    _queries: ClassVar[Mapping[query, tuple[int, ...]]] = QUERIES
    _may_flush_subnormals: ClassVar[bool] = True
    _takes_post_ops: ClassVar[bool] = False
    # The tensors that may have zero points, and scales of their own.
    _takes_zero_points: ClassVar[tuple[str, ...]] = ()
    _takes_scales: ClassVar[tuple[str, ...]] = ()
    # The tensor whose `any` means the layout of the hint's dst, if there is one.
    _follows_hint: ClassVar[str] = ""
    # Each input and output that may be the same tensor.
    _in_place: ClassVar[tuple[tuple[str, str], ...]] = ()
    # The inputs that `_check_values` reads. A call that has none of them may skip it.
    _value_checked: ClassVar[frozenset[int]] = frozenset({keys.SEQ_LENGTHS})

    @classmethod
    def _arguments(cls, desc: Any) -> tuple[Sequence[str], Sequence[str]]:
        """The inputs and the outputs: their keys in lower case, or `multiple_src_0`."""
        return cls._inputs, cls._outputs

    @classmethod
    def _choose_layouts(
        cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
    ) -> Mapping[str, MemoryDesc]:
        """The tensors, with a layout in place of each `any`."""
        raise NotImplementedError

    @classmethod
    def _plan(cls, desc: Any, lowering: Lowering) -> None:
        """Adds the steps that compute the outputs."""
        raise NotImplementedError

    def _check_values(self, args: Mapping[int, Any]) -> None:
        """Refuses a call whose `_value_checked` inputs have the right form, but make no sense."""

    def _problem(self) -> str:
        """The problem in benchdnn's notation."""
        raise NotImplementedError

    @classmethod
    def _name(cls) -> str:
        return operation_name(cls)

    @classmethod
    @lru_cache(maxsize=256)
    def _lower(
        cls,
        desc: OperationDesc,
        attributes: Attributes,
        target: Target,
        forced: Forced | None,
        records_revision: int,
    ) -> Planned:
        """Remembered with its look at the tuning records, until their revision changes."""
        lower = partial(cls._lower_with, desc, attributes, target)
        return plan_for(problem_hash(desc, attributes), target, forced, lower)

    @classmethod
    def _lower_with(
        cls, desc: OperationDesc, attributes: Attributes, target: Target, forced: Fields
    ) -> Lowered:
        inputs, outputs = cls._arguments(desc)
        described = {name: desc._get(name) for name in (*inputs, *outputs)}
        present = {name: tensor for name, tensor in described.items() if not tensor.is_zero()}
        # The plan has no say in layouts, so that tuning never outdates a copy of the weights.
        tensors = cls._choose_layouts(desc, present, target)
        for name in present.keys() & outputs:
            check_writable_layout(cls._name(), name, tensors[name])
        parameters = [
            Parameter(_key(name), name, tensors[name], name in outputs) for name in present
        ]
        if cls._takes_post_ops:
            parameters += post_op_parameters(cls._name(), attributes, tensors["dst"])
        elif attributes.post_ops or attributes.has_scales:
            raise UnimplementedError(f"{cls._name()}: it takes no post-ops or output scales")
        check_quantization(
            cls._name(), attributes, parameters, cls._takes_zero_points, cls._takes_scales
        )
        lowering = Lowering(cls._name(), target, parameters, attributes, forced)
        cls._plan(desc, lowering)
        return lowering.finish(cls._may_flush_subnormals, bool(cls._in_place))


def problem_hash(desc: OperationDesc, attributes: Attributes) -> str:
    # Tuning records are filed under this, so it must not change from one release to the next.
    return hashlib.sha256(repr((identity(desc), identity(attributes))).encode()).hexdigest()


def _key(name: str) -> int:
    if name.startswith("multiple_src_"):
        return keys.MULTIPLE_SRC + int(name.rpartition("_")[2])
    return int(getattr(keys, name.upper()))
