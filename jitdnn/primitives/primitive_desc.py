"""The primitive descriptor: an operation with its layouts chosen and its plan made."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar

from jitdnn.codegen.hot_loops import HotLoop
from jitdnn.codegen.target import Target
from jitdnn.core import keys
from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes, frozen, primitive_attr
from jitdnn.core.choices import Fields, Forced, checked_plan
from jitdnn.core.data_types import NIBBLES, ONLY_IN_GRAPHS
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.engine import Engine, checked_engine
from jitdnn.core.enums import query, scratchpad_mode
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError, error, speaking_of
from jitdnn.operators.attributes import check_quantization
from jitdnn.operators.cache_keys import descriptor_key
from jitdnn.operators.layouts import like
from jitdnn.operators.operator import Backward, Descs, Operator, first_equal
from jitdnn.operators.per_call import quantities
from jitdnn.operators.weighted import VERSION_1_WORD_LAYOUTS, Weighted
from jitdnn.primitives.operation import ABSENT, DescribedProblem, OperationDesc, operation_name
from jitdnn.primitives.unsized import Unsized
from jitdnn.runtime import cache, host, plan_revision
from jitdnn.runtime.lowered import Lowered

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


def tensor_query(key: int, summary: str) -> Callable[[PrimitiveDesc], MemoryDesc]:
    """A method that gives the descriptor of one argument."""

    def method(self: PrimitiveDesc) -> MemoryDesc:
        return self.query_md(query.exec_arg_md, key)

    method.__doc__ = f"{summary} If there is none, the zero descriptor."
    return method


class PrimitiveDesc:
    """An operation with its layouts chosen and its work planned. Creating one compiles nothing.

        K.primitive_desc(desc, [attr,] engine, [hint_fwd_pd], allow_empty=False, plan=None)
        K.primitive_desc(other_pd, plan=None)

    With `allow_empty`, an operation that jitdnn cannot carry out gives a descriptor that is false,
    and not an `UnimplementedError`. `plan` forces some or all of the fields that `pd.plan` shows.
    Without it, a plan that `jitdnn.tune` kept is used if there is one; `plan={}` ignores that.
    """

    # The class of the forward primitive descriptors that it takes as hints.
    _forward: ClassVar[type[Any] | None] = None
    # The field whose `any` means the layout of the hint's dst, if there is one.
    _follows_hint: ClassVar[str] = ""
    _queries: ClassVar[Mapping[query, tuple[int, ...]]] = QUERIES
    # The tensors that may have zero points, and scales of their own.
    _takes_zero_points: ClassVar[tuple[str, ...]] = ()
    _takes_scales: ClassVar[tuple[str, ...]] = ()
    # Those that may be s4 or u4.
    _takes_nibbles: ClassVar[tuple[str, ...]] = ()
    _takes_post_ops: ClassVar[bool] = False

    # What came from a pickle of version 1 keeps that release's default instruction set and its
    # layouts for `any`, so that the tensors which were stored with it still fit.
    _pickle_version = 2
    _result: Lowered | None = None
    # It stands in for the result if only a call gives the sizes.
    _unsized: Unsized | None = None
    # Why an unpickled descriptor has no plan here. Its first use raises this.
    _failure: error | None = None

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or PrimitiveDesc.__doc__

    def __init__(
        self,
        desc: OperationDesc | PrimitiveDesc,
        *positional: primitive_attr | Engine | PrimitiveDesc | bool | None,
        attr: primitive_attr | None = None,
        engine: Engine | None = None,
        hint_fwd_pd: PrimitiveDesc | None = None,
        allow_empty: bool = False,
        plan: Mapping[str, int | str] | None = None,
    ) -> None:
        if isinstance(desc, type(self)) and not (positional or attr or engine):
            vars(self).update(vars(desc))
            if plan is not None:
                self._make_plan(plan, allow_empty)
            return
        if not isinstance(desc, OperationDesc) or operation_name(type(desc)) != self._name():
            raise self._refusal(
                f"expected {self._name()}.desc, or a primitive_desc of this kind alone, "
                f"but got {type(desc).__qualname__}"
            )
        keywords = attr, engine, hint_fwd_pd, bool(allow_empty)
        attr, engine, hint, allow_empty = self._options(list(positional), keywords)
        if hint is not None and type(hint) is not self._forward:
            expected = self._forward.__qualname__ if self._forward else "no hint"
            raise self._refusal(f"hint_fwd_pd is a {type(hint).__qualname__}; expected {expected}")

        if hint and self._follows_hint:
            own, model = getattr(desc, self._follows_hint), hint.dst_desc()
            if own.dims == model.dims:
                desc = replace(desc, **{self._follows_hint: like(own, model)})

        self._desc, self._engine = desc, checked_engine(self._name(), engine)
        self._attributes = frozen(attr)
        self._make_plan(plan, allow_empty)

    def _make_plan(self, plan: Fields | None, allow_empty: bool) -> None:
        forced = None if plan is None else checked_plan(self._name(), plan)
        self._forced = forced
        target, attributes = host.target_for(self._engine.isa), self._attributes
        if self._pickle_version == 1 and self._engine.isa is None:
            target = host.version_1_target()
        self._result = self._unsized = self._failure = None
        try:
            desc, revision = self._desc._settled(forced), plan_revision.current
            planned, self._keys = self._lower(
                desc, attributes, target, forced, revision, self._pickle_version
            )
        except UnimplementedError:
            if allow_empty:
                return
            raise
        if isinstance(planned, Unsized):
            self._unsized = planned
        elif attributes.scratchpad_mode is scratchpad_mode.user:
            self._result = planned.with_scratchpad()
            if self._result.scratchpad_workers:
                self._keys += (keys.SCRATCHPAD,)
        else:
            self._result = planned

    @classmethod
    @cache.remembered(256)
    def _lower(
        cls,
        desc: OperationDesc,
        attributes: Attributes,
        target: Target,
        forced: Forced | None,
        records_revision: int,
        pickle_version: int,
    ) -> tuple[Lowered | Unsized, tuple[int, ...]]:
        """The kernel and the key of each parameter, remembered until a tuning record changes."""
        operator = first_equal(desc._operator())
        tensors = desc._tensors(operator)
        with speaking_of(cls._name()):
            if not cls._takes_post_ops and (attributes.post_ops or attributes.has_scales):
                raise UnimplementedError("it takes no post-ops or output scales")
            if attributes.has_quantization:
                scaled = cls._scaled(tensors)
                check_quantization(attributes, tensors, cls._takes_zero_points, scaled)
            for name, tensor in tensors.items():
                if tensor.data_type in NIBBLES and name not in cls._takes_nibbles:
                    raise UnimplementedError(
                        f"{name} is {tensor.data_type.name}, but 4 bits are only for reorder and "
                        "for the weights of matmul and inner_product_forward"
                    )
            forward = operator.forward if isinstance(operator, Backward) else operator
            if pickle_version == 1 and isinstance(forward, Weighted):
                chosen = forward.layouts_for(tensors, target, VERSION_1_WORD_LAYOUTS)
                tensors = {name: chosen[name] for name in tensors}
            operator = cls._adapted(operator, tensors, attributes)
        own, descs = list(map(keys.key_of, tensors)), list(tensors.values())
        for position, entry in enumerate(attributes.post_ops):
            for number, operand in enumerate(entry.operands):
                own.append(keys.ATTR_MULTIPLE_POST_OP(position) | entry.key_of(number))
                descs.append(operand)
                if operand.has_runtime_dims and not desc._takes_runtime_dims:
                    desc._refuse_runtime_dims(f"an operand of post-op {position}", operand)
        if attributes.has_quantization:
            own += [each.key for each in quantities(attributes, tensors)]
        if others := [each.data_type.name for each in descs if each.data_type in ONLY_IN_GRAPHS]:
            raise UnimplementedError(f"{cls._name()}: primitives do not take the type {others[0]}")
        plan = None if forced is None else dict(forced)
        if any(each.has_runtime_dims for each in descs):
            return Unsized(desc, operator, attributes, target, plan), tuple(own)
        return DescribedProblem(desc, operator, tensors, attributes, target).lower(plan), tuple(own)

    @classmethod
    def _scaled(cls, tensors: Descs) -> tuple[str, ...]:
        return cls._takes_scales

    @staticmethod
    def _adapted(operator: Operator, tensors: Descs, attributes: Attributes) -> Operator:
        """The descriptor's operator, or another if the types or the attributes call for it."""
        return operator

    def _check_values(self, args: Mapping[int, Any]) -> None:
        """Refuses a call whose `SEQ_LENGTHS` have the right form, but make no sense."""

    def _options(self, positional: list[Any], keywords: tuple[Any, ...]) -> list[Any]:
        """Attr, engine, hint and allow_empty, told apart by type where they come by position."""
        found, kinds = [], (primitive_attr, Engine, PrimitiveDesc, bool)
        for kind, value in zip(kinds, keywords, strict=True):
            if positional and (positional[0] is None or isinstance(positional[0], kind)):
                value = positional.pop(0)
            elif value is not None and not isinstance(value, kind):
                positional.append(value)
            found.append(value)
        if positional:
            raise self._refusal(
                "primitive_desc takes (desc, [attr,] engine, [hint_fwd_pd], allow_empty), "
                f"but got a stray {type(positional[0]).__name__}"
            )
        return found

    def __getstate__(self) -> dict[str, Any]:
        """What was asked for and not what was planned, as the receiver may have another CPU."""
        plan = None if self._forced is None else dict(self._forced)
        asked = {"desc": self._desc, "attributes": self._attributes, "engine": self._engine}
        is_empty = not self and self._failure is None
        return {"version": self._pickle_version, **asked, "plan": plan, "allow_empty": is_empty}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if state["version"] not in (1, 2):
            raise self._refusal("this pickle is from a later release of jitdnn")
        self._pickle_version = state["version"]
        self._desc, self._engine = state["desc"], state["engine"]
        self._attributes = state["attributes"]
        # An error here would end a pool's worker before it could answer.
        try:
            self._make_plan_or_default(state["plan"], state["allow_empty"])
        except error as failure:
            self._forced, self._failure = state["plan"], failure

    def _make_plan_or_default(self, plan: Fields | None, allow_empty: bool) -> None:
        try:
            self._make_plan(plan, allow_empty)
        except InvalidArgumentsError as refusal:
            if not plan:
                raise
            self._make_plan({}, allow_empty)
            warnings.warn(f"{refusal}; using the default plan", RuntimeWarning, stacklevel=3)

    def __bool__(self) -> bool:
        return self._result is not None or self._unsized is not None

    def __repr__(self) -> str:
        return f"<{type(self).__qualname__} {self._desc._notation() if self else 'empty'}>"

    @property
    def inputs(self) -> tuple[int, ...]:
        """The keys of the arguments that a call reads."""
        return tuple(key for key, each in self._parameters.items() if not each.is_output)

    @property
    def outputs(self) -> tuple[int, ...]:
        """The keys of the arguments that a call writes."""
        return tuple(key for key, each in self._parameters.items() if each.is_output)

    @property
    def cache_key(self) -> str:
        """The descriptor hash, in hex: equal for equal problems, in any process, under any plan."""
        if self._result is None:
            return descriptor_key(self._desc, self._attributes)
        return self._result.cache_key

    @property
    def plan(self) -> Mapping[str, int | str]:
        """The value of each of the plan's fields. As `plan=`, it gives this kernel again."""
        return self.__lowered__.plan

    def get_engine(self) -> Engine:
        """The engine that it was made for."""
        return self._engine

    def get_primitive_attr(self) -> primitive_attr:
        """A copy of its attributes."""
        return self._attributes.thawed()

    def query_md(self, what: query, idx: int = 0) -> MemoryDesc:
        """A tensor by DNNL's indices, or with `query.exec_arg_md` by its argument key."""
        if not isinstance(what, query) or not what.name.endswith("_md"):
            raise self._refusal(f"query_md needs a query that ends in _md, but got {what!r}")
        if not isinstance(idx, Integral):
            raise self._refusal(f"the index of a query must be an integer, but got {idx!r}")
        key = idx if what is query.exec_arg_md else dict(enumerate(self._queries[what])).get(idx)
        return next((each.desc for own, each in self._parameters.items() if own == key), ABSENT)

    def query_s64(self, what: query) -> int:
        """The number of inputs or outputs, or the bytes of scratch at today's thread count."""
        if what is query.memory_consumption_s64:
            return self.__lowered__.scratch_bytes()
        if what is not query.num_of_inputs_s32 and what is not query.num_of_outputs_s32:
            raise self._refusal(f"query_s64 needs a query for a number, but got {what!r}")
        return len(self.inputs if what is query.num_of_inputs_s32 else self.outputs)

    def src_desc(self, idx: int = 0) -> MemoryDesc:
        """A source; the zero descriptor if there is none."""
        return self.query_md(query.src_md, idx)

    def diff_src_desc(self, idx: int = 0) -> MemoryDesc:
        """The gradient of a source; the zero descriptor if there is none."""
        return self.query_md(query.diff_src_md, idx)

    def weights_desc(self, idx: int = 0) -> MemoryDesc:
        """The weights, or at index 1 the bias; the zero descriptor if there is none."""
        return self.query_md(query.weights_md, idx)

    def diff_weights_desc(self, idx: int = 0) -> MemoryDesc:
        """The gradient of the weights, or at index 1 of the bias; else the zero descriptor."""
        return self.query_md(query.diff_weights_md, idx)

    def dst_desc(self, idx: int = 0) -> MemoryDesc:
        """A destination; the zero descriptor if there is none."""
        return self.query_md(query.dst_md, idx)

    def diff_dst_desc(self, idx: int = 0) -> MemoryDesc:
        """The gradient of a destination; the zero descriptor if there is none."""
        return self.query_md(query.diff_dst_md, idx)

    bias_desc = tensor_query(keys.BIAS, "The bias.")
    diff_bias_desc = tensor_query(keys.DIFF_BIAS, "The gradient of the bias.")
    workspace_desc = tensor_query(keys.WORKSPACE, "What forward leaves for backward.")
    scratchpad_desc = tensor_query(keys.SCRATCHPAD, "The scratch that the caller provides.")

    def scratchpad_engine(self) -> Engine:
        """The engine that scratch belongs to."""
        return self._engine

    def next_impl(self) -> bool:
        """Always False: there is one implementation, made for this problem."""
        return False

    def impl_info_str(self) -> str:
        """The name of the implementation, such as "jit:avx2" or "jit_winograd:avx2"."""
        if self._unsized:
            return f"jit:{self._unsized.target.isa}"
        return self.__lowered__.implementation

    def explain(self) -> str:
        """The plan in words: layouts, tiles, work split, scratch, and why."""
        return self.__lowered__.explain()

    def llvm_ir(self, optimized: bool = False) -> str:
        """The kernel's LLVM IR, as it was written or as it goes to code generation."""
        return self.__lowered__.llvm_ir(optimized)

    def assembly(self) -> str:
        """The kernel's machine code, as text."""
        return self.__lowered__.assembly()

    def hot_loops(self) -> tuple[HotLoop, ...]:
        """The FMAs, loads, stores and spills in each innermost loop that multiplies."""
        return self.__lowered__.hot_loops()

    @property
    def __lowered__(self) -> Lowered:
        """For `lowered_of`, through which the tuner, `export` and the commands see it."""
        if self._unsized:
            raise self._refusal(
                "with run-time dims or strides there is no one plan or kernel to show, tune or "
                "export; make a primitive_desc with the sizes in question"
            )
        if self._result is None:
            raise copy(self._failure) or self._refusal("the primitive descriptor is empty")
        return self._result

    # The first release's `bench --vs jitdnn=PATH` asks another checkout for `_planned.origin`.
    _planned = __lowered__

    @property
    def _parameters(self) -> dict[int, Parameter]:
        parameters = (self._unsized or self.__lowered__).parameters
        return dict(zip(self._keys, parameters, strict=True))

    @classmethod
    def _name(cls) -> str:
        return operation_name(cls)

    def _refusal(self, message: str) -> InvalidArgumentsError:
        return InvalidArgumentsError(f"{self._name()}: {message}")
