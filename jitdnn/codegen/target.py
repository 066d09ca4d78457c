"""The machine that code is generated for. This is the one file that names x86 or Arm features."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace

from jitdnn.codegen.dots import Dot, NibbleDot
from jitdnn.codegen.elements import Element, Word
from jitdnn.codegen.value import Emitter, Value

CACHE_LINE = 64
# A target does without these on a CPU that lacks them.
OPTIONAL_FEATURES = frozenset({"f16c"})


def _x86_swap_float_mode(k: Emitter, mode: Value) -> Value:
    old, new = k.variable(mode), k.variable(mode)
    k.call("llvm.x86.sse.stmxcsr", old.address)
    k.call("llvm.x86.sse.ldmxcsr", new.address)
    return old.get()


def _arm_swap_float_mode(k: Emitter, mode: Value) -> Value:
    old = k.call("llvm.aarch64.get.fpcr", returns=mode.type)
    k.call("llvm.aarch64.set.fpcr", mode)
    return old


@dataclass(frozen=True)
class Family:
    """What the instruction sets of one processor architecture have in common."""

    baseline_cpu: str
    # The floating-point control register: how to swap it, its type, its default, its FTZ bits.
    swap_float_mode: Callable[[Emitter, Value], Value]
    mode_type: str
    ieee_mode: int
    flush_bits: int
    # The intrinsic that pauses a spin loop, with its operands, and how many pauses last 0.2 ms.
    pause: tuple[str, tuple[int, ...]]
    spins: int
    # Whether a multiply-add can take an operand from memory, and so needs no register for it.
    has_memory_operands: bool
    # Regular expressions that recognise these instructions in an assembly listing.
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
        has_memory_operands=True,
        multiply_add=r"vfn?m(add|sub)|mul[ps][sd]|v?pmadd(wd|ubsw)|(\{vex\}\s+)?vp?dp",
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
        has_memory_operands=False,
        multiply_add=r"fml[as]|fn?m(add|sub)|smlal|(s|us|bf)dot",
        store=r"st",
        load=r"ld",
    ),
}


@dataclass(frozen=True)
class Rates:
    """How fast one core is. `kernels/costs.py` turns a planner's counts into cycles with these."""

    # How many instructions of each kind it sustains in a cycle, and how many of any kind.
    multiply_adds: float
    loads: float
    stores: float
    shuffles: float
    instructions: float
    # The cycles that it waits for a multiply-add's result, for a cache line that was not
    # prefetched, and for the other threads at the end of a phase.
    multiply_add_latency: float
    miss_latency: float
    barrier_latency: float
    # How many bytes it writes in a cycle to each level of memory.
    l2_bandwidth: float
    l3_bandwidth: float
    memory_bandwidth: float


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
    # From the best to the last resort.
    dots: tuple[Dot, ...]
    # They guide the planners and not the code generator, so they are no part of a kernel's key.
    rates: Rates = field(repr=False)
    # For 4-bit weights, with which a quicker instruction cannot saturate.
    nibble_dot: NibbleDot | None = None
    # The instruction set that this one only adds dot products to, if any.
    extends: str | None = None
    # Further features that mark the CPUs on which it is faster than the set that it extends.
    faster_with: tuple[str, ...] = ()
    system: str = "unknown-linux-gnu"
    # Only the scheduling follows the name, which virtual machines misreport.
    cpu: str = "generic"

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    @property
    def triple(self) -> str:
        # LLVM's loader cannot resolve the constants in Windows' own object format.
        suffix = "-elf" if "windows" in self.system else ""
        return f"{self.architecture}-{self.system}{suffix}"

    @property
    def converts_f16(self) -> bool:
        """Whether it has instructions that convert between f16 and f32."""
        return self.architecture == "aarch64" or "f16c" in self.features

    @property
    def has_halves(self) -> bool:
        """Whether a vector has two halves, within which bytes move faster than between them."""
        return self.vector_bytes == 32

    @property
    def at_half_width(self) -> Target | None:
        """The same CPU with vectors of half the size, if it multiplies twice as many of those."""
        rates = _typical_rates(self.vector_bytes // 2)
        if rates.multiply_adds < 2 * self.rates.multiply_adds:
            return None
        half = self.vector_bytes // 2
        return replace(self, vector_bytes=half, dots=(), nibble_dot=None, rates=rates)

    def lanes(self, dtype: Element) -> int:
        return self.vector_bytes // dtype.itemsize


def _pairs(intrinsic: str | None, accumulates: bool = False) -> Dot:
    """Multiplies pairs of 8-bit values as 16-bit ones. The quicker `pmaddubsw` would saturate."""
    return Dot(Word.s16x2, Word.s16x2, intrinsic, accumulates)


def _nibbles(intrinsic: str, pairs: Dot) -> NibbleDot:
    return NibbleDot(Word.u8x4, Word.s8x4, intrinsic, pairs=pairs)


def _extended(base: Target, isa: str, features: str, *dots: Dot) -> Target:
    features_now, dots_now = (*base.features, *features.split()), (*dots, *base.dots)
    return replace(base, isa=isa, features=features_now, dots=dots_now, extends=base.isa)


def _vnni(base: Target, isa: str, feature: str) -> Target:
    prefix, bits = "llvm.x86.avx512", 8 * base.vector_bytes
    quads = Dot(Word.u8x4, Word.s8x4, f"{prefix}.vpdpbusd.{bits}")
    pairs = _pairs(f"{prefix}.vpdpwssd.{bits}", accumulates=True)
    return _extended(base, isa, feature, quads, pairs)


def _typical_rates(vector_bytes: int) -> Rates:
    """Fitted on one AVX2 processor. Other widths are taken to handle as many vectors a cycle."""
    return Rates(
        multiply_adds=2,
        loads=1.6,
        stores=1,
        shuffles=1,
        instructions=4,
        multiply_add_latency=4,
        miss_latency=16,
        barrier_latency=1000,
        l2_bandwidth=16,
        l3_bandwidth=vector_bytes / 3,
        memory_bandwidth=vector_bytes / 12,
    )


def rates_on(target: Target, features: Set[str]) -> Rates:
    """On a CPU with these features. Zen 4, which they single out, takes 512 bits in two turns."""
    is_zen_4 = "sse4a" in features and "avx512vp2intersect" not in features
    if not is_zen_4 or target.vector_bytes < 64:
        return target.rates
    return replace(_typical_rates(32), multiply_adds=1, loads=1, stores=0.5, shuffles=1)


_KB = 1024
_AVX2_PAIRS = _pairs("llvm.x86.avx2.pmadd.wd")
_AVX512_PAIRS = _pairs("llvm.x86.avx512.pmaddw.d.512")
_SSE2 = Target(
    "sse2", "x86_64", (), 16, 16, False, False, 32 * _KB, 256 * _KB,
    (_pairs("llvm.x86.sse2.pmadd.wd"),), _typical_rates(16),
)  # fmt: skip
_AVX2 = Target(
    "avx2", "x86_64", ("avx2", "fma", "f16c"), 32, 16, True, False, 32 * _KB, 512 * _KB,
    (_AVX2_PAIRS,), _typical_rates(32), _nibbles("llvm.x86.avx2.pmadd.ub.sw", _AVX2_PAIRS),
)  # fmt: skip
_AVX512 = Target(
    "avx512", "x86_64", (*_AVX2.features, "avx512f", "avx512vl", "avx512bw", "avx512dq"),
    64, 32, True, True, 32 * _KB, 1024 * _KB, (_AVX512_PAIRS,),
    _typical_rates(64), _nibbles("llvm.x86.avx512.pmaddubs.w.512", _AVX512_PAIRS),
)  # fmt: skip
_NEON = Target(
    "neon", "aarch64", (), 16, 32, True, False, 64 * _KB, 1024 * _KB,
    (_pairs(None),), _typical_rates(16),
)  # fmt: skip

_DPBF16 = Dot(Word.bf16x2, Word.bf16x2, "llvm.x86.avx512bf16.dpbf16ps.512")
_SDOT = Dot(Word.s8x4, Word.s8x4, "llvm.aarch64.neon.sdot.v4i32.v16i8")
_USDOT = Dot(Word.u8x4, Word.s8x4, "llvm.aarch64.neon.usdot.v4i32.v16i8")
_BFDOT = Dot(Word.bf16x2, Word.bf16x2, "llvm.aarch64.neon.bfdot.v4f32.v8bf16")
_AVX512_VNNI = _vnni(_AVX512, "avx512_vnni", "avx512vnni")
# `vdpbf16ps` doubles the rate of f32 multiply-adds on AMD's cores, which alone have SSE4a. On
# Intel's it is reported to halve it.
_AVX512_BF16 = replace(
    _extended(_AVX512_VNNI, "avx512_bf16", "avx512bf16", _DPBF16), faster_with=("sse4a",)
)
_NEON_DOT = _extended(_NEON, "neon_dot", "dotprod", _SDOT)

# From the weakest to the strongest of each architecture, with the caches of a typical processor.
TARGETS = {
    target.isa: target
    for target in (
        _SSE2,
        _AVX2,
        _vnni(_AVX2, "avx2_vnni", "avxvnni"),
        _AVX512,
        _AVX512_VNNI,
        _AVX512_BF16,
        _NEON,
        _NEON_DOT,
        _extended(_NEON_DOT, "neon_bf16", "i8mm bf16", _USDOT, _BFDOT),
    )
}
