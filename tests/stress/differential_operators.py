"""Problems of the differential run for the two products that have no DNNL primitive."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from jitdnn.cli.problems.tensor import Tensor
from jitdnn.core.attributes import Attributes
from jitdnn.kernels.product.activations import QuantizeRuns
from jitdnn.operators import eager
from jitdnn.operators.attention import Attention
from jitdnn.operators.lowering import Problem
from jitdnn.operators.operator import Backward, Operator
from jitdnn.operators.quantized_product import Quantization, QuantizedProduct, in_panels
from jitdnn.ops._quantization import in_words
from jitdnn.reference import attention, inner_product
from jitdnn.reference.compare import TOLERANCE, relative_error
from jitdnn.reference.values import widen
from jitdnn.runtime import cache, host
from jitdnn.runtime.compiled import Compiled
from tests.check import general_kernels
from tests.stress.differential_problems import FLOATS, size, spell, strided_tag
from tests.stress.differential_runs import fault_among
from tests.stress.differential_variations import draw_steps, sliced


@dataclass(frozen=True)
class OperatorCase:
    """A subclass writes `draw`, `features`, `values` and `error`."""

    isa: str
    operator: Operator
    inputs: dict
    outputs: dict
    plan: dict = field(default_factory=dict)
    steps: dict = field(default_factory=dict)
    takes_plan = True

    def __str__(self):
        tensors = (self.inputs | self.outputs).items()
        words = [f"{name}={spell(x.dims)}:{x.dtype}:{x.layout}" for name, x in tensors]
        return f"{self.isa} {self.operator} {' '.join(words)} plan={self.plan} steps={self.steps}"

    def with_random_steps(self, rng, names):
        chosen = rng.sample(names, rng.randint(1, len(names))) if rng.random() < 0.3 else []
        steps = {name: draw_steps(rng, self.inputs[name]) for name in chosen}
        return replace(self, steps={name: each for name, each in steps.items() if each})

    def laid_out(self):
        return self.inputs | {name: sliced(self.inputs[name], x) for name, x in self.steps.items()}

    def lowered(self):
        cache.first_sizes.clear()
        descs = {name: tensor.desc for name, tensor in (self.laid_out() | self.outputs).items()}
        return Problem(self.operator, descs, Attributes(), host.host_target()).lower(self.plan)

    def fault(self):
        kernels = {"specialised": Compiled(self.lowered())}
        if not self.plan:
            with general_kernels():
                kernels["general"] = Compiled(self.lowered())
        values = self.values(np.random.default_rng(0))

        def make_inputs():
            return {name: tensor.array(values[name]) for name, tensor in self.laid_out().items()}

        def run(kernel, inputs):
            outputs = {name: tensor.array() for name, tensor in self.outputs.items()}
            kernel((*inputs.values(), *outputs.values()))
            return outputs

        def judge(kernel, outputs):
            return self.error(values, outputs, kernel.lowered)

        return fault_among(kernels, make_inputs, run, judge)

    def normal(self, name, rng):
        tensor = self.inputs[name]
        return rng.standard_normal(tensor.dims).astype(tensor.numpy_dtype)


class AttentionCase(OperatorCase):
    @classmethod
    def draw(cls, kind, isa, rng):
        dtype, leading = rng.choice(FLOATS), [size(rng, 3) for _ in range(rng.choice((0, 1, 2, 2)))]
        heads = [*leading[:-1], leading[-1] * rng.choice((1, 1, 2, 3))] if leading else []
        queries, keys = size(rng, 100), size(rng, rng.choice((70, 70, 700)))
        features, results = size(rng, 70), size(rng, 70)
        causal = rng.choice((None, None, "top_left", "bottom_right"))
        operator = Attention(rng.choice((1, 0.5)) / math.sqrt(features), causal)

        def tensor(*dims, dtype=dtype):
            return Tensor(dims, dtype, strided_tag(rng, len(dims)))

        inputs = {
            "query": tensor(*heads, queries, features),
            "key": tensor(*leading, keys, features),
            "value": tensor(*leading, keys, results),
        }
        if mask_type := rng.choice((None, None, "u8", dtype)):
            dims = [rng.choice((each, each, 1)) for each in (*heads, queries, keys)]
            inputs["mask"] = tensor(*dims, dtype=mask_type)
        outputs = {"dst": tensor(*heads, queries, results)}
        if rng.random() < 0.35:
            rows = Tensor((*heads, queries), "f64" if dtype == "f64" else "f32", "plain")
            saved = outputs | {"maximum": rows, "total": rows}
            outputs = {f"diff_{name}": x for name, x in inputs.items() if x.dtype != "u8"}
            inputs |= saved | {"diff_dst": tensor(*saved["dst"].dims)}
            operator = Backward(operator, *operator.passes)
        return cls(isa, operator, inputs, outputs).with_random_steps(rng, list(inputs))

    def features(self):
        return {}

    def values(self, rng):
        values = {name: self.normal(name, rng) for name in self.inputs}
        if "mask" in values and self.inputs["mask"].dtype == "u8":
            values["mask"] = rng.random(values["mask"].shape) < 0.7
        if "diff_dst" in values:
            given = {name: values[name] for name in Attention.inputs if name in values}
            values |= eager.apply(self.operator.forward, given, ("dst", *Attention.saved))
        return values

    def error(self, values, outputs, lowered):
        given, dtype = [values.get(name) for name in Attention.inputs], self.inputs["query"].dtype
        forward = self.operator if "dst" in outputs else self.operator.forward
        how = {"scale": forward.scale, "causal": forward.causal}
        if "dst" in outputs:
            return relative_error(outputs["dst"], attention.forward(*given, **how)), TOLERANCE[
                dtype
            ]
        # With one visible key, terms near 1 cancel to 0. So errors count against at least 1.
        pairs = zip(
            outputs.values(), attention.backward(*given, values["diff_dst"], **how), strict=True
        )
        errors = [relative_error(np.append(widen(x), 1), np.append(y, 1)) for x, y in pairs]
        # As in `Problem.narrow_roundings`: this pass reads a dst that was rounded.
        return max(errors), TOLERANCE[dtype] * (4 if dtype in ("bf16", "f16") else 1)


class QuantizedCase(OperatorCase):
    """`ops.linear` with weights as `ops.quantize` stores them."""

    @classmethod
    def draw(cls, kind, isa, rng):
        dtype, rounds_src = rng.choice(FLOATS), rng.random() < 0.6
        group = 16 * size(rng, 10) if rounds_src or rng.random() < 0.5 else size(rng, 80)
        groups = size(rng, rng.choice((4, 12, 40)))
        group, groups = (group * groups, 1) if rng.random() < 0.25 else (group, groups)
        own = Quantization(size(rng, 150, 4), group * groups, rng.choice((4, 8)), group)
        rows, stored = size(rng, 60), own.shapes
        inputs = {
            "src": Tensor((rows, own.inputs), dtype, strided_tag(rng, 2)),
            "weights": Tensor(stored["weights"], "s32", "plain"),
            "scales": Tensor(stored["scales"], "f32", "plain"),
        }
        if rng.random() < 0.5:
            inputs["zero_points"] = Tensor(stored["zero_points"], "s8", "plain")
        if rng.random() < 0.5:
            inputs["bias"] = Tensor((own.outputs,), dtype, "plain")
        outputs = {"dst": Tensor((rows, own.outputs), dtype, strided_tag(rng, 2))}
        case = cls(isa, QuantizedProduct(own, rounds_src), inputs, outputs)
        return case.with_random_steps(rng, [name for name in ("src", "bias") if name in inputs])

    def features(self):
        own = self.operator.quantization
        return {
            f"weights in {own.bits} bits": True,
            "weights in groups": own.groups > 1,
            "weights with zero points": "zero_points" in self.inputs,
            "activations rounded to 8 bits": _rounds_src(self.lowered()),
        }

    def values(self, rng):
        own, src = self.operator.quantization, self.inputs["src"]
        half, grouped = 2 ** (own.bits - 1), (own.outputs, own.groups)
        integers = rng.integers(-half, half, (*grouped, own.group_size), np.int32)
        scales = rng.uniform(0.5, 1, grouped).astype(np.float32) / half
        zero_points = rng.integers(-half, half, grouped) * ("zero_points" in self.inputs)
        # Each 32 inputs are near multiples of one step, and each 16 have a peak of 127 steps.
        # So rounding them to 8 bits meets no tie, and its result is known.
        counts = rng.integers(-126, 127, src.dims)
        counts[:, rng.integers(16) :: 16] = 127
        noise = rng.uniform(-0.24, 0.24, src.dims) * (counts != 127)
        step = rng.choice([2**-8, 2**-7], src.dims)[:, np.arange(own.inputs) // 32]
        real = (integers - zero_points[..., None]) * widen(scales)[..., None]
        return {
            "src": ((counts + noise) * step).astype(src.numpy_dtype),
            "weights": in_panels(in_words(integers, own)),
            "scales": in_panels(scales),
            "zero_points": in_panels(zero_points),
            "bias": self.normal("bias", rng) if "bias" in self.inputs else None,
            "rounded_src": counts * step,
            "real_weights": real.reshape(own.outputs, own.inputs),
        }

    def error(self, values, outputs, lowered):
        src = values["rounded_src" if _rounds_src(lowered) else "src"]
        expected = inner_product.forward(src, values["real_weights"], values["bias"])
        # Its sums are in f32, even for f64.
        limit = max(TOLERANCE[self.inputs["src"].dtype], TOLERANCE["f32"])
        return relative_error(outputs["dst"], expected), limit


def _rounds_src(lowered):
    return any(isinstance(step, QuantizeRuns) for step in lowered.kernel.steps)
