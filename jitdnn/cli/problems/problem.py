"""What a driver must state."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

import jitdnn
from jitdnn.cli.errors import BadInputError, PeerError, blaming
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.attributes import Attributes, Masked, drawn
from jitdnn.cli.problems.notation import parse_dims, split_name
from jitdnn.cli.problems.options import OPTIONS, Settings, flag_of, one_of
from jitdnn.cli.problems.post_ops import mask_of, parse_chain, parse_quantities
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.cli.problems.types import FOREIGN, INTEGERS
from jitdnn.core.tags import parse_tag
from jitdnn.reference.compare import STEPS, TOLERANCE

Call = Callable[[], object]
"""The work that is timed. It fills the output arrays, or returns new outputs in a dict by name.

If they need converting, it returns a function that gives that dict, and which is not timed.
"""

LIMITS = TOLERANCE | STEPS
PREVIOUS_DST, PREVIOUS_INTEGER_DST = 0.25, 5
"""The scale of what dst holds before a checked call that has a sum."""
STEEP_AT_ZERO = jitdnn.algorithm.eltwise_log, jitdnn.algorithm.eltwise_sqrt
ATTRIBUTES = frozenset({"post_ops", "attr_scales", "attr_zero_points"})
"""The options that every driver reads."""


class Problem(ABC):
    """One primitive with its sizes, direction, types and layouts. A subclass is a driver."""

    driver: ClassVar[str]
    options: ClassVar[frozenset[str]]
    """The fields of `Settings` that apply."""
    type_counts: ClassVar[tuple[int, ...]] = (1,)
    """How many types `--dtype` may name."""
    strided: ClassVar[tuple[str, ...]] = ()
    """The tensors that `--strides` lists."""

    # `parse` sets these.
    text: str
    """The sizes, in the driver's notation."""
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    """By the argument key's name in lower case, such as `diff_dst`."""
    flops: int = 0
    """Zero for a primitive that memory bounds, whose speed is given in bytes."""
    forward_pass: "Problem | None" = None
    """Each side runs this first, untimed, for its outputs and its workspace."""
    operand_axis = 1
    """The axis of dst along which a `per_oc` operand of a post-op lies."""
    skip_reason = ""
    """Why jitdnn cannot run it, as far as the notation tells. A batch goes on without it."""
    names_driver = False
    """Whether its arguments begin with the driver, which the command did not name."""

    def __init__(self, token: str, settings: Settings) -> None:
        self.settings = settings
        for name in settings.changed():
            if lacking := OPTIONS[name].lacking:
                self.lacks(f"{lacking} ({flag_of(name)})")
            elif name not in self.options | ATTRIBUTES:
                raise BadInputError(f"{flag_of(name)} does not apply to {self.driver}")
        if settings.dtype.count(":") + 1 not in self.type_counts:
            raise BadInputError(f"--dtype: {self.driver} takes {self._types_taken()}")
        self.text, self.name = split_name(token)
        self.post_ops = parse_chain(settings.post_ops)
        self.inputs, self.outputs = {}, {}
        try:
            self.parse(self.text)
        except BadInputError:
            if not settings.grouped:  # Its sizes follow other rules.
                raise
        self._set_strides()
        self._check_tensors()
        if self.has_attributes:
            self._check_attributes()

    def skip(self, reason: str) -> None:
        self.skip_reason = self.skip_reason or reason

    def lacks(self, what: str) -> None:
        self.skip(f"jitdnn lacks {what}")

    def _types_taken(self) -> str:
        several = {2: ", or two such as s8:f32", 3: ", or three such as u8:s8:f32"}
        return f"one type{several.get(self.type_counts[-1], '')}, not {self.settings.dtype}"

    def _set_strides(self) -> None:
        if not self.settings.strides:
            return
        for role, text in zip(self.strided, self.each("strides", len(self.strided)), strict=True):
            for tensors in self.inputs, self.outputs:
                for name in tensors.keys() & {role, f"diff_{role}"} if text else ():
                    tensors[name] = replace(tensors[name], layout="plain", strides=parse_dims(text))

    def _check_tensors(self) -> None:
        for tensor in self.tensors.values():
            if tensor.dtype in FOREIGN:
                self.lacks(f"the type {tensor.dtype}")
            self._check_tag(tensor)
        if self.in_place and len(set(map(self.tensors.get, self.in_place))) > 1:
            self.skip("--inplace needs a result with the dims, type and layout of the input")

    def _check_tag(self, tensor: Tensor) -> None:
        if tensor.layout not in ("any", "plain", "last"):
            rank = len(parse_tag(tensor.tag)[0])
            if rank != len(tensor.dims):
                self.skip(f"the tag {tensor.layout} is for tensors of {rank} dims")

    def _check_attributes(self) -> None:
        settings, dst = self.settings, self.outputs.get("dst")
        if not dst:
            return self.skip("a post-op, scale or zero point needs a forward pass with a dst")
        quantities = map(parse_quantities, (settings.attr_scales, settings.attr_zero_points))
        for entry in (each for entries in quantities for each in entries):
            if entry.lacking or self._tensor_name(entry.argument) not in self.tensors:
                self.lacks(entry.lacking or f"scales and zero points for {entry.argument} here")
        for op in self.post_ops:
            if op.lacking:
                self.lacks(op.lacking)
            elif op.is_binary:
                self._check_tag(replace(dst, layout=op.tag))
            elif not op.kind and op.dtype not in ("", dst.dtype):
                self.lacks("a sum that reads dst in another type")
            elif not op.kind and self.in_place:
                self.skip("--inplace leaves a sum no dst to add")
            elif not op.kind:
                start = PREVIOUS_INTEGER_DST if dst.dtype in INTEGERS else PREVIOUS_DST
                self.outputs["dst"] = replace(dst, start=start)
        return None

    def __str__(self) -> str:
        """Arguments that state this problem again."""
        flags = [f"{flag_of(name)}={value}" for name, value in self.flags.items()]
        if self.names_driver and self.driver:
            flags.insert(0, self.driver)
        return " ".join([*flags, self.text + (f'_n"{self.name}"' if self.name else "")])

    def spellings(self, token: str) -> Iterator[str]:
        """What `--match` is tried on. What was typed counts unless an option changed the sizes."""
        yield str(self)
        yield self.benchdnn_text + (f'n"{self.name}"' if self.name else "")
        if not (self.settings.mb or self.settings.layers or self.settings.steps):
            yield token
        elif self.name:
            yield self.name

    @property
    def benchdnn_text(self) -> str:
        """The sizes as benchdnn prints them."""
        return re.sub("^mb2(?=[a-z])", "", self.text.replace("_", ""))

    @property
    def flags(self) -> dict[str, Any]:
        """The settings that `text` does not already hold."""
        changed = self.settings.changed()
        return {name: changed[name] for name in changed if name not in ("mb", "layers", "steps")}

    @property
    def in_place(self) -> tuple[str, ...]:
        """Under `--inplace`, the input and the output that share a buffer."""
        if not self.settings.inplace:
            return ()
        return ("diff_dst", "diff_src") if self.forward_pass else (next(iter(self.inputs)), "dst")

    @property
    def has_attributes(self) -> bool:
        return any(getattr(self.settings, name) for name in ATTRIBUTES)

    @functools.cached_property
    def attributes(self) -> Attributes:
        scales, output_scales = self.scales(), None
        for name in scales.keys() & {"src", "weights"}:
            factors = self.on_dst(name, scales[name].values)
            if factors is None:
                raise jitdnn.UnimplementedError(f"jitdnn lacks scales along that axis of {name}")
            output_scales = factors if output_scales is None else output_scales * factors
        zero_points = self._drawn(self.settings.attr_zero_points, (-2, -1, 0, 1, 2, 3))
        dst = self.outputs.get("dst")
        return Attributes(dst, self.post_ops, scales, zero_points, output_scales, self.operand_axis)

    def scales(self) -> dict[str, Masked]:
        """By tensor. Those that are not stated are powers of two, which round nothing."""
        return self._drawn(self.settings.attr_scales, (0.25, 0.5, 1, 2))

    def on_dst(self, name: str, scales: Array) -> Array | None:
        """An input's scales as factors of the results, or None if one result needs several."""
        sizes = zip(scales.shape, self.outputs["dst"].dims, strict=True)
        return scales if all(size in (1, whole) for size, whole in sizes) else None

    def per_oc_mask(self, name: str) -> int:
        return 0b10

    def mask(self, name: str, policy: str) -> int:
        """The dims of a tensor along which its scales or zero points vary."""
        return mask_of(policy, len(self.tensors[name].dims), self.per_oc_mask(name))

    def _drawn(self, text: str, choices: tuple[float, ...]) -> dict[str, Masked]:
        entries = {self._tensor_name(each.argument): each for each in parse_quantities(text)}
        return {
            name: drawn(entry, self.tensors[name].dims, self.mask(name, entry.policy), choices)
            for name, entry in entries.items()
        }

    def _tensor_name(self, argument: str) -> str:
        return "src_0" if argument == "src" and "src_0" in self.inputs else argument

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.inputs | self.outputs

    @property
    def descs(self) -> dict[str, jitdnn.memory.desc]:
        return {name: tensor.desc for name, tensor in self.tensors.items()}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def result_type(self) -> str:
        """The coarsest type among the outputs."""
        return max((tensor.dtype for tensor in self.outputs.values()), key=LIMITS.__getitem__)

    @property
    def narrow_roundings(self) -> int:
        """How many roundings to bf16 or f16 a result may show. The reference makes none."""
        return 4 if self.forward_pass else 1

    @property
    def tolerance(self) -> float:
        """In steps for integers, and otherwise as a share of the largest value."""
        if self.result_type == "s32" and self.has_attributes:
            return STEPS["s8"]  # The sum is no longer whole, so it is rounded.
        is_narrow = self.result_type in ("bf16", "f16")
        return LIMITS[self.result_type] * (self.narrow_roundings if is_narrow else 1)

    def require(self, option: str, choices: Iterable[str]) -> None:
        """Refuse a value that only other drivers take."""
        with blaming(f"--{option}"):
            one_of(*choices)(getattr(self.settings, option))

    def each(self, option: str, count: int) -> list[str]:
        """The option's value for each of `count` tensors. A single value is for them all."""
        values: list[str] = getattr(self.settings, option).split(":")
        if len(values) not in (1, count):
            raise BadInputError(
                f"{flag_of(option)}: got {len(values)} values, expected 1 or {count}"
            )
        return values if len(values) == count else values * count

    def free_descs(self, library: Library) -> dict[str, Handle]:
        """oneDNN's descriptors that leave every layout to it."""
        return {
            name: library.memory_desc(t.dims, t.dtype, "any") for name, t in self.tensors.items()
        }

    def onednn_forward(self, library: Library, descs: dict[str, Handle]) -> Handle:
        """oneDNN's forward pass for a backward pass that works on `descs`."""
        assert self.forward_pass
        return self.forward_pass.onednn(library, self.forward_pass.free_descs(library))

    def onednn_inputs(self, inputs: Arrays) -> Arrays:
        """The values with which oneDNN computes the same."""
        return inputs

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """What the input called `name` holds."""
        tensor = self.inputs[name]
        if tensor.dtype in INTEGERS:
            low = 0 if tensor.dtype == "u8" else -128
            return rng.integers(low, low + 256, tensor.dims, tensor.numpy_dtype)
        values = rng.random(tensor.dims, np.float64 if tensor.dtype == "f64" else np.float32)
        return values if self.has_steep_post_op else values - 0.5

    @property
    def has_steep_post_op(self) -> bool:
        """Near 0, log and sqrt magnify the rounding errors before them, so the data avoids it."""
        return any(op.kind in STEEP_AT_ZERO for op in self.post_ops)

    def primitive_desc(self, engine: jitdnn.engine) -> Any:
        if self.skip_reason:
            raise jitdnn.UnimplementedError(self.skip_reason)
        return self.describe(self.attributes.own(), engine)

    @abstractmethod
    def parse(self, sizes: str) -> None: ...

    @property
    @abstractmethod
    def primitive(self) -> Any:
        """jitdnn's primitive class."""

    @abstractmethod
    def describe(self, attr: jitdnn.primitive_attr, engine: jitdnn.engine) -> Any:
        """jitdnn's primitive descriptor."""

    @abstractmethod
    def reference(self, inputs: Arrays) -> Arrays:
        """The right outputs."""

    @abstractmethod
    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        """oneDNN's primitive descriptor, given its memory descriptor for each tensor."""

    @abstractmethod
    def torch(self, torch: Any, arrays: Arrays) -> Call: ...

    def numpy(self, arrays: Arrays) -> Call:
        raise PeerError("it has no such operation")
