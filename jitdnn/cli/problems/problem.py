"""One primitive to run, and what a driver must state about it."""

import functools
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

import jitdnn
from jitdnn import fpmath_mode, prop_kind
from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.problems import signatures
from jitdnn.cli.problems.attributes import (
    Attributes,
    Masked,
    draw_condition,
    draw_masked,
    draw_operand,
)
from jitdnn.cli.problems.notation import (
    FOREIGN,
    INTEGERS,
    NIBBLES,
    parse_dims,
    parse_pairs,
    split_name,
)
from jitdnn.cli.problems.options import DIRECTIONS, OPTIONS, Settings, flag_of, one_of
from jitdnn.cli.problems.post_ops import ELTWISE, mask_of, parse_chain, parse_quantities
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.core.tags import parse_tag
from jitdnn.reference.compare import STEPS, TOLERANCE

LIMITS = TOLERANCE | STEPS | dict.fromkeys(NIBBLES, STEPS["s8"])
ATTRIBUTES = frozenset({"post_ops", "attr_scales", "attr_zero_points"})
"""The options that every driver reads."""


class Problem:
    """One primitive with its sizes, direction, types and layouts.

    A subclass is a driver. It fills in the class attributes and writes `parse` and `compute`.
    """

    driver: ClassVar[str]
    kind: str
    """The primitive's name, without its `_forward` or `_backward`."""
    options: ClassVar[frozenset[str]]
    """The fields of `Settings` that apply."""
    directions: ClassVar[tuple[str, ...]] = ("fwd",)
    algorithms: ClassVar[Mapping[str, Any]] = {"auto": None}
    """What `--dir` and `--alg` may say. `auto` means the first algorithm."""
    lacking_algorithms: ClassVar[tuple[str, ...]] = ()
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
    parameters: dict[str, Any]
    """The primitive's other arguments, by their names in `signatures`."""
    flops: int = 0
    """Zero for a primitive that memory bounds, whose speed is given in bytes."""
    operand_axis = 1
    """The axis of dst along which a `per_oc` operand of a post-op lies."""
    scales_result = False
    """Whether the scale of src multiplies the result, and not src itself."""

    forward_pass: "Problem | None" = None
    """Each side runs this first, untimed, for its outputs and its workspace."""
    skip_reason = ""
    """Why jitdnn cannot run it, as far as the notation tells. A batch goes on without it."""
    names_driver = False
    """Whether its arguments begin with the driver, which the command did not name."""

    def __init__(self, token: str, settings: Settings) -> None:
        self.settings = settings
        self.inputs, self.outputs, self.parameters = {}, {}, {}
        self.check_options()
        self.text, self.name = split_name(token)
        self.post_ops = parse_chain(settings.post_ops)
        self.prop = DIRECTIONS[settings.dir]
        self.algorithm = self.algorithms.get(settings.alg, next(iter(self.algorithms.values())))
        try:
            self.parse(self.text)
        except BadInputError:
            if not settings.grouped:  # A grouped matmul is skipped, and has another notation.
                raise
        if self.is_backward and self.outputs:
            self.turn_backward()
        if settings.strides:
            self._set_strides()
        self._check_tensors()
        if self.has_attributes:
            self._check_attributes()

    # What a driver writes or may override.

    def parse(self, sizes: str) -> None:
        """Set `text`, `parameters`, and the tensors and flops of the forward pass."""
        raise NotImplementedError

    def turn_backward(self) -> None:
        """Replace the tensors of the forward pass, usually by calling `differentiate`."""
        raise NotImplementedError

    def compute(self, inputs: Arrays) -> Any:
        """The reference's result before any attributes. Several are a tuple, in `outputs` order."""
        raise NotImplementedError

    def check_options(self) -> None:
        settings = self.settings
        for name in settings.changed():
            if lacking := OPTIONS[name].lacking:
                self.lacks(f"{lacking} ({flag_of(name)})")
            elif name not in self.options | ATTRIBUTES | {"attr_fpmath"}:
                raise BadInputError(f"{flag_of(name)} does not apply to {self.driver}")
        if settings.dtype.count(":") + 1 not in self.type_counts:
            several = {2: ", or two such as s8:f32", 3: ", or three such as u8:s8:f32"}
            taken = f"one type{several.get(self.type_counts[-1], '')}"
            raise BadInputError(f"--dtype: {self.driver} takes {taken}, not {settings.dtype}")
        if settings.alg in self.lacking_algorithms:
            self.lacks(f"the {self.driver} algorithm {settings.alg}")
        else:
            self._require("alg", dict.fromkeys(["auto", *self.algorithms]))
        self._require("dir", self.directions)

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """What the input called `name` holds."""
        tensor = self.inputs[name]
        if tensor.dtype in INTEGERS:
            count = 16 if tensor.dtype in NIBBLES else 256
            low = 0 if tensor.dtype.startswith("u") else -count // 2
            return rng.integers(low, low + count, tensor.dims, tensor.numpy_dtype)
        values = rng.random(tensor.dims, np.float64 if tensor.dtype == "f64" else np.float32)
        return values if self.has_steep_post_op else values - 0.5

    def arguments(self, descs: dict[str, Any]) -> dict[str, Any]:
        """All that a signature may name, given one library's descriptor for each tensor."""
        return {"prop": self.prop, "algorithm": self.algorithm} | self.parameters | descs

    def scales(self) -> dict[str, Masked]:
        """By tensor. Those that are not stated are powers of two, which round nothing."""
        return self._draw_quantities(self.settings.attr_scales, "f32", (0.25, 0.5, 1, 2))

    @property
    def output_scale_mask(self) -> int | None:
        """The mask over dst, if jitdnn takes the scales at creation and not with each call."""
        return None

    @property
    def fpmath(self) -> tuple[fpmath_mode, bool]:
        """The math mode, and whether it applies to integers."""
        mode, _, applies_to_int = self.settings.attr_fpmath.partition(":")
        return fpmath_mode[mode or "strict"], applies_to_int == "true"

    def mask(self, name: str, policy: str) -> int:
        """The dims of a tensor along which its scales or zero points vary."""
        return mask_of(policy, len(self.tensors[name].dims), channel_axis=1)

    @property
    def benchdnn_text(self) -> str:
        """The sizes as benchdnn prints them."""
        return re.sub("^mb2(?=[a-z])", "", self.text.replace("_", ""))

    @property
    def pass_name(self) -> str:
        return "backward" if self.is_backward else "forward"

    @property
    def narrow_roundings(self) -> int:
        """How many roundings to bf16 or f16 a result may show. The reference makes none."""
        return 4 if self.forward_pass else 1

    @property
    def tolerance(self) -> float:
        """In steps for integers, and otherwise as a share of the largest value."""
        if self.result_type == "s32" and self.has_attributes:
            return STEPS["s8"]  # The sum is no longer whole, so it is rounded.
        if self.result_type in ("bf16", "f16"):
            return LIMITS[self.result_type] * self.narrow_roundings
        return LIMITS[self.result_type]

    # What a driver calls.

    def skip(self, reason: str) -> None:
        self.skip_reason = self.skip_reason or reason

    def lacks(self, what: str) -> None:
        self.skip(f"jitdnn lacks {what}")

    def parse_sizes(self, text: str, required: Sequence[str], *optional: str) -> dict[str, int]:
        """As `parse_pairs`, with `mb` filled in: from `--mb`, the text, or benchdnn's default."""
        sizes = parse_pairs(text, required, optional)
        return sizes | {"mb": self.settings.mb or sizes.get("mb", 2)}

    def per_tensor(self, option: str, count: int) -> list[str]:
        """The option's value for each of `count` tensors. A single value is for them all."""
        values: list[str] = getattr(self.settings, option).split(":")
        if len(values) not in (1, count):
            raise BadInputError(
                f"{flag_of(option)}: got {len(values)} values, expected 1 or {count}"
            )
        return values if len(values) == count else values * count

    def differentiate(self, wanted: Iterable[str], reads: Container[str]) -> None:
        """Become the pass that gives the gradients of `wanted`, from those of dst and `reads`."""
        forward = self.tensors
        self.inputs = {name: forward[name] for name in forward if name in reads}
        self.inputs |= {f"diff_{name}": forward[name] for name in forward if name.startswith("dst")}
        self.outputs = {f"diff_{name}": forward[name] for name in wanted if name in forward}

    def with_settings(self, **changes: Any) -> Self:
        return type(self)(self.text, replace(self.settings, **changes))

    # What the commands use.

    def __str__(self) -> str:
        """Arguments that state this problem again."""
        words = [self.driver] if self.names_driver and self.driver else []
        for name, value in self.settings.changed().items():
            if name not in ("mb", "layers", "steps"):  # `text` holds these.
                words.append(f"{flag_of(name)}={value}")
        words.append(f'{self.text}_n"{self.name}"' if self.name else self.text)
        return " ".join(words)

    def spellings(self, token: str) -> Iterator[str]:
        """What `--match` is tried on. What was typed counts unless an option changed the sizes."""
        yield str(self)
        yield f'{self.benchdnn_text}n"{self.name}"' if self.name else self.benchdnn_text
        if not (self.settings.mb or self.settings.layers or self.settings.steps):
            yield token
        elif self.name:
            yield self.name

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.inputs | self.outputs

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def result_type(self) -> str:
        """The coarsest type among the outputs."""
        return max((tensor.dtype for tensor in self.outputs.values()), key=LIMITS.__getitem__)

    @property
    def is_backward(self) -> bool:
        return self.prop not in (prop_kind.forward_training, prop_kind.forward_inference)

    @property
    def in_place(self) -> tuple[str, ...]:
        """Under `--inplace`, the input and the output that share a buffer."""
        if not self.settings.inplace or not self.inputs:
            return ()
        return ("diff_dst", "diff_src") if self.is_backward else (next(iter(self.inputs)), "dst")

    @property
    def has_attributes(self) -> bool:
        return any(getattr(self.settings, name) for name in ATTRIBUTES)

    @property
    def has_steep_post_op(self) -> bool:
        """Near 0, these magnify the rounding errors before them, so the data avoids it."""
        steep = [ELTWISE[name] for name in ("log", "sqrt", "sqrt_dst", "pow")]
        return any(op.kind in steep for op in self.post_ops)

    @functools.cached_property
    def attributes(self) -> Attributes:
        choices = -2, -1, 0, 1, 2, 3
        zero_points = self._draw_quantities(self.settings.attr_zero_points, "s32", choices)
        operands, conditions = {}, {}
        for place, op in enumerate(self.post_ops):
            if op.is_binary:
                operands[place] = draw_operand(op, place, self.outputs["dst"], self.operand_axis)
            if op.condition:
                dst = self.outputs["dst"]
                conditions[place] = draw_condition(op.condition, place, dst, self.operand_axis)
        settings = self.fpmath, self.scales_result, conditions, self.output_scale_mask
        return Attributes(self.post_ops, operands, self.scales(), zero_points, *settings)

    @property
    def primitive_name(self) -> str:
        return self.kind if self.kind in signatures.JITDNN else f"{self.kind}_{self.pass_name}"

    @property
    def primitive(self) -> Any:
        """jitdnn's primitive class."""
        return getattr(jitdnn, self.primitive_name)

    def primitive_desc(self, engine: jitdnn.engine) -> Any:
        if self.skip_reason:
            raise jitdnn.UnimplementedError(self.skip_reason)
        attr = self.attributes.primitive_attr()
        values = self.arguments({name: tensor.desc for name, tensor in self.tensors.items()})
        values["engine"] = engine
        words = signatures.JITDNN[self.primitive_name].split()
        arguments = [values.get(word) for word in words if not word.endswith("=")]
        keywords = {word[:-1]: values[word[:-1]] for word in words if word.endswith("=")}
        if "engine" in words:
            return self.primitive.primitive_desc(*arguments, attr)
        desc = self.primitive.desc(*arguments, **keywords)
        hint = self.forward_pass.primitive_desc(engine) if self.forward_pass else None
        return self.primitive.primitive_desc(desc, attr, engine, hint_fwd_pd=hint)

    def reference(self, inputs: Arrays) -> Arrays:
        """The right outputs, in float64."""
        results = self.compute(self.attributes.dequantized(inputs))
        if not isinstance(results, tuple):
            results = (results,)
        outputs = dict(zip(self.outputs, results, strict=False))  # The last may be unwanted.
        if "dst" in outputs:
            outputs["dst"] = self.attributes.epilogue(outputs["dst"], self.outputs["dst"])
        return outputs

    def _require(self, option: str, choices: Iterable[str]) -> None:
        """Refuse a value that only other drivers take."""
        with blaming(f"--{option}"):
            one_of(*choices)(getattr(self.settings, option))

    def _set_strides(self) -> None:
        texts = dict(zip(self.strided, self.per_tensor("strides", len(self.strided)), strict=True))
        for tensors in self.inputs, self.outputs:
            for name, tensor in tensors.items():
                if text := texts.get(name.removeprefix("diff_")):
                    tensors[name] = replace(tensor, layout="plain", strides=parse_dims(text))

    def _check_tensors(self) -> None:
        for tensor in self.tensors.values():
            if tensor.dtype in FOREIGN:
                self.lacks(f"the type {tensor.dtype}")
            self._check_tag(tensor)
        if len({self.tensors[name] for name in self.in_place}) > 1:
            self.skip("--inplace needs a result with the dims, type and layout of the input")

    def _check_tag(self, tensor: Tensor) -> None:
        if tensor.layout not in ("any", "plain", "last"):
            rank = len(parse_tag(tensor.tag)[0])
            if rank != len(tensor.dims):
                self.skip(f"the tag {tensor.layout} is for tensors of {rank} dims")

    def _check_attributes(self) -> None:
        settings, dst = self.settings, self.outputs.get("dst")
        if not dst:
            self.skip("a post-op, scale or zero point needs a forward pass with a dst")
            return
        scales = parse_quantities(settings.attr_scales)
        for entry in scales + parse_quantities(settings.attr_zero_points):
            if entry.lacking or self._tensor_name(entry.argument) not in self.tensors:
                self.lacks(entry.lacking or f"scales and zero points for {entry.argument} here")
        for op in self.post_ops:
            if op.lacking:
                self.lacks(op.lacking)
            elif op.is_binary:
                self._check_tag(replace(dst, layout=op.tag))
                self._check_tag(replace(dst, layout=(op.condition or op).tag))
            elif op.is_sum and op.dtype not in ("", dst.dtype):
                self.lacks("a sum that reads dst in another type")
            elif op.is_sum and self.in_place:
                self.skip("--inplace leaves a sum no dst to add")
            elif op.is_sum:
                self.outputs["dst"] = replace(dst, start=5 if dst.dtype in INTEGERS else 0.25)

    def _draw_quantities(
        self, text: str, dtype: str, choices: tuple[float, ...]
    ) -> dict[str, Masked]:
        drawn = {}
        for entry in parse_quantities(text):
            name = self._tensor_name(entry.argument)
            dims, mask = self.tensors[name].dims, self.mask(name, entry.policy)
            drawn[name] = draw_masked(entry, dims, mask, entry.dtype or dtype, choices)
        return drawn

    def _tensor_name(self, argument: str) -> str:
        return "src_0" if argument == "src" and "src_0" in self.inputs else argument
