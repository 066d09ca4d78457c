"""Which target this machine is, and which others it can run."""

from collections.abc import Reversible
from dataclasses import replace
from functools import cache
from itertools import takewhile

from jitdnn.codegen.target import OPTIONAL_FEATURES, TARGETS, Target, rates_on
from jitdnn.core import system
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.runtime import llvm, settings


def runnable_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU has, from the weakest to the strongest."""
    return tuple(_native_targets())


def host_target() -> Target:
    """The fastest target that this CPU and `JITDNN_MAX_ISA` allow, or the one that it names."""
    native, limit = _native_targets(), settings.max_isa()
    if not native:
        raise UnimplementedError(f"jitdnn runs on x86-64 and AArch64, not on {llvm.host().triple}")
    if limit is None:
        return _fastest(native.values())
    architecture = next(iter(native.values())).architecture
    if TARGETS[limit].architecture != architecture:
        raise InvalidArgumentsError(
            f"JITDNN_MAX_ISA is {limit!r}, but this CPU is {architecture}; "
            f"expected one of {', '.join(native)}"
        )
    if limit in native:
        return native[limit]
    allowed = list(takewhile(lambda isa: isa != limit, TARGETS))
    return _fastest([target for target in native.values() if target.isa in allowed])


def _fastest(targets: Reversible[Target]) -> Target:
    features = llvm.host().features
    for target in reversed(targets):
        if features.issuperset(target.faster_with):
            break
    return target


def version_1_target() -> Target:
    """The default of the release that wrote version 1 pickles: VNNI and BF16 only if named."""
    target = host_target()
    while target.extends and target.architecture == "x86_64" and target.isa != settings.max_isa():
        target = target_for(target.extends)
    return target


def target_for(isa: str | None) -> Target:
    """This machine's target for an instruction set that it has, or else a typical one."""
    return host_target() if isa is None else _native_targets().get(isa, TARGETS[isa])


def check_runnable(target: Target) -> None:
    if target.isa not in _native_targets():
        raise UnimplementedError(
            f"this CPU cannot run {target.isa} code, only {', '.join(_native_targets())}; "
            "the primitive descriptor can still show its plan, IR and assembly"
        )


@cache
def _native_targets() -> dict[str, Target]:
    host = llvm.host()
    architecture, operating_system = host.triple.replace("arm64", "aarch64").split("-", 1)
    typical = {}
    for isa, target in TARGETS.items():
        lacking = set(target.features) - host.features
        if target.architecture == architecture and lacking <= OPTIONAL_FEATURES:
            features = tuple(name for name in target.features if name not in lacking)
            typical[isa] = replace(target, system=operating_system, features=features)
    if settings.wants_generic_cpu():
        return typical
    l1_bytes, l2_bytes = system.cache_sizes()
    return {
        isa: replace(
            target,
            cpu=host.cpu,
            rates=rates_on(target, host.features),
            l1_bytes=l1_bytes or target.l1_bytes,
            l2_bytes=l2_bytes or target.l2_bytes,
        )
        for isa, target in typical.items()
    }
