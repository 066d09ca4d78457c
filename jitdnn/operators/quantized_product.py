"""A linear layer whose weights are 8- or 4-bit integers, and the weights that those stand for.

The tensors lie as the kernel reads them on any CPU, in panels of 16 outputs:

    weights       (panels, words, 16)    s32; a word holds neighbours along K, the first lowest
    scales        (panels, groups, 16)   any floating-point type
    zero_points   (panels, groups, 16)   any type, or absent

Each group fills whole words, and the last panel is whole too. What pads them is never used.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jitdnn.codegen.elements import Word
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import tiles
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.kernels import costs
from jitdnn.kernels.product.quantized import PANEL, Scaling, along_k
from jitdnn.kernels.product.quantized_planner import QuantizedFactor, plan_quantized_product
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import row_major
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.operator import Apply, Descs, Operator, Shapes, Values
from jitdnn.operators.reduction import Reduction
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import common_float_type

STORED = "weights", "scales", "zero_points"
_WORDS = {(8, True): Word.s8x4, (8, False): Word.u8x4, (4, True): Word.s4x8, (4, False): Word.u4x8}


class Quantization(NamedTuple):
    """How weights of shape (outputs, inputs) are stored. Each is (integer - zero point) * scale."""

    outputs: int
    inputs: int
    bits: int
    # How many neighbouring inputs share a scale. It divides their number.
    group_size: int
    is_signed: bool = True

    @property
    def word(self) -> Word:
        return _WORDS[self.bits, self.is_signed]

    @property
    def groups(self) -> int:
        return self.inputs // self.group_size

    @property
    def group_words(self) -> int:
        return -(-self.group_size // self.word.count)

    @property
    def shapes(self) -> Shapes:
        panels = -(-self.outputs // PANEL)
        grouped = panels, self.groups, PANEL
        words = panels, self.groups * self.group_words, PANEL
        return {"weights": words, "scales": grouped, "zero_points": grouped}

    def factor(self, tensors: Tensors) -> QuantizedFactor:
        def columns(name: str, along: str) -> View:
            view = tensors.view(name, ["panel", along, "n"]).flattened("n", ["panel", "n"])
            view = view.resized({"n": self.outputs})
            return view.at(group=0) if self.groups == 1 else view

        words = columns("weights", "k")
        if words.dtype is not data_type.s32:
            raise InvalidArgumentsError(f"weights has type {words.dtype.name}, but must be s32")
        words = replace(words, buffer=replace(words.buffer, read_as=self.word))
        zero_points = columns("zero_points", "group") if "zero_points" in tensors else None
        return QuantizedFactor(words, columns("scales", "group"), zero_points, self.group_size)


def in_panels(rows: Any) -> Any:
    """From (outputs, n) to (panels, n, 16)."""
    whole = np.pad(rows, [(0, -len(rows) % PANEL), (0, 0)])
    return whole.reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2)


@dataclass(frozen=True)
class QuantizedProduct(Operator):
    """dst[n, o] = bias[o] + the sum of src[n, i] * the real weight [o, i], computed in f32."""

    quantization: Quantization
    # Whether src may be rounded to 8 bits, where integer dot products are then faster.
    quantizes_src: bool = False

    kind = "quantized_product"
    flushes_subnormals = takes_epilogue = True
    inputs = "src", *STORED, "bias"
    optional = "zero_points", "bias"

    def shapes(self, given: Shapes) -> Shapes:
        batch, (outputs, inputs, *_) = given["src"][0], self.quantization
        own = {"src": (batch, inputs), "bias": (outputs,), "dst": (batch, outputs)}
        return {**self.quantization.shapes, **own}

    def result_order(self, name: str, shape: Ints, strides: Ints) -> None:
        return None

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        common_float_type({name: desc for name, desc in tensors.items() if name not in STORED})
        return {name: row_major(desc) for name, desc in tensors.items()}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        src, dst = tensors.view("src", "mk"), tensors.view("dst", "mn")
        then = tensors.epilogue(dst).after_adding(tensors.optional("bias", "n"))
        weights = self.quantization.factor(tensors)
        plan_quantized_product(schedule, src, weights, dst, then, self.quantizes_src)

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return {"src": ["batch", None], "dst": ["batch", None]}

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        """The weights have none. Rounding src counts as changing nothing."""
        dy, found = tensors["diff_dst"], {}
        if "diff_src" in wanted:
            weights = dequantized(apply, self.quantization, tensors, dy.dtype)
            found["diff_src"] = apply(MatMul(), {"src": dy, "weights": weights})["dst"]
        if "diff_bias" in wanted:
            found["diff_bias"] = apply(Reduction((0,)), {"src": dy})["dst"].reshape(-1)
        return found

    @property
    def settings(self) -> str:
        own = self.quantization
        return f"weights:{own.word.part} group:{own.group_size}" + " src:s8" * self.quantizes_src

    def operations(self, shapes: Shapes) -> int:
        return 2 * shapes["dst"][0] * self.quantization.outputs * self.quantization.inputs

    def notation(self, shapes: Shapes) -> str:
        return f"mb{shapes['src'][0]}ic{self.quantization.inputs}oc{self.quantization.outputs}"


def dequantized(apply: Apply, own: Quantization, tensors: Values, dtype: object) -> Any:
    """The real weights, of shape (outputs, inputs)."""
    stored = {name: tensors.get(name) for name in STORED}
    padded = apply(_Dequantize(own), stored, dtype=dtype)["dst"]
    return padded[:, : own.group_size].reshape(own.inputs, own.outputs).T


@dataclass(frozen=True)
class _Dequantize(Operator):
    """dst[group, position, output], with each group's padding."""

    quantization: Quantization

    kind = "dequantize"
    inputs = STORED
    optional = ("zero_points",)

    def shapes(self, given: Shapes) -> Shapes:
        own = self.quantization
        return {**own.shapes, "dst": (own.groups, own.group_words * own.word.count, own.outputs)}

    def result_order(self, name: str, shape: Ints, strides: Ints) -> None:
        return None

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        common_float_type({"dst": tensors["dst"]})
        return {name: row_major(desc) for name, desc in tensors.items()}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        weights, dst = self.quantization.factor(tensors), tensors.view("dst", ["group", "k", "n"])
        words = along_k(weights.words, "k", weights.word.count)
        step = _Decode(
            words, weights.scaling(weights.padded_group), dst.flattened("k", ["group", "k"])
        )
        if elements := schedule.elements(dst):
            schedule.add(step, costs.formula_cycles(schedule.target, elements, operations=4))


@dataclass(frozen=True)
class _Decode:
    words: View
    scaling: Scaling
    real: View

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("decode", n=tiles(self.real["n"].size, PANEL).in_runs(1)):
            words, real = self.words.at(**task), self.real.at(**task)
            self.scaling.at(**task).decode(k, words, task["n"].tiles, real)

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Scale the integers of {self.words.buffer.name} into {self.real.buffer.name}."
