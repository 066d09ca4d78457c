"""The machine that code is generated for. This is the one file that names x86 or Arm features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jitdnn.core.data_types import data_type

if TYPE_CHECKING:
    from jitdnn.codegen.builder import Builder
    from jitdnn.codegen.value import Value

CACHE_LINE = 64


def _x86_swap_float_mode(k: Builder, mode: Value) -> Value:
    old, new = k.variable(mode), k.variable(mode)
    k.call("llvm.x86.sse.stmxcsr", old.address)
    k.call("llvm.x86.sse.ldmxcsr", new.address)
    return old.get()


def _arm_swap_float_mode(k: Builder, mode: Value) -> Value:
    old = k.call("llvm.aarch64.get.fpcr", returns=mode.type)
    k.call("llvm.aarch64.set.fpcr", mode)
    return old


@dataclass(frozen=True)
class Family:
    """What the instruction sets of one processor architecture have in common."""

    baseline_cpu: str
    # The floating-point control register: its type, IEEE's defaults, and the flush-to-zero bits.
    swap_float_mode: Callable[[Builder, Value], Value]
    mode_type: str
    ieee_mode: int
    flush_bits: int
    # The intrinsic for spin loops with its operands, and how many make about 0.2 ms.
    pause: tuple[str, tuple[int, ...]]
    spins: int
    # Patterns for an instruction in assembly text.
    multiply_add: str
    store: str
    load: str


FAMILIES = {
    "x86_64": Family(
        baseline_cpu="x86-64",
        swap_float_mode=_x86_swap_float_mode,
        mode_type="i32",
        ieee_mode=0x1F80,
        flush_bits=0x8040,
        pause=("llvm.x86.sse2.pause", ()),
        spins=1 << 13,
        multiply_add=r"vfn?m(add|sub)|mul[ps][sd]",
        store=r"(?!lea|prefetch|nop|cmp|test)\S+\s.*\)( \{%k\d\})?$",
        load=r"(?!lea|prefetch|nop)\S+\s.*\(",
    ),
    "aarch64": Family(
        baseline_cpu="generic",
        swap_float_mode=_arm_swap_float_mode,
        mode_type="i64",
        ieee_mode=0,
        flush_bits=1 << 24,
        pause=("llvm.aarch64.hint", (1,)),
        spins=1 << 16,
        multiply_add=r"fml[as]|fn?m(add|sub)",
        store=r"st",
        load=r"ld",
    ),
}


@dataclass(frozen=True)
class Target:
    isa: str
    architecture: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    fused_multiply_add: bool
    # Whether a store under a mask costs no more than a whole one.
    mask_registers: bool
    l1_bytes: int
    l2_bytes: int
    system: str = "unknown-linux-gnu"
    # Only the scheduling follows the name, which virtual machines misreport.
    cpu: str = "generic"

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    @property
    def triple(self) -> str:
        return f"{self.architecture}-{self.system}"

    def lanes(self, dtype: data_type) -> int:
        return self.vector_bytes // dtype.itemsize


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_KB = 1024

# From the weakest to the strongest of each architecture, with the caches of a typical processor.
TARGETS = {
    target.isa: target
    for target in (
        Target("sse2", "x86_64", (), 16, 16, False, False, 32 * _KB, 256 * _KB),
        Target("avx2", "x86_64", _AVX2, 32, 16, True, False, 32 * _KB, 512 * _KB),
        Target("avx512", "x86_64", _AVX512, 64, 32, True, True, 32 * _KB, 1024 * _KB),
        Target("neon", "aarch64", (), 16, 32, True, False, 64 * _KB, 1024 * _KB),
    )
}
