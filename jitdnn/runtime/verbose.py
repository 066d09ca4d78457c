"""The lines that `JITDNN_VERBOSE` asks for, with the eleven fields of DNNL's."""

from functools import cache

from jitdnn.core import system
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.runtime import host, settings
from jitdnn.runtime.lowered import Lowered


def report(event: str, lowered: Lowered, seconds: float) -> None:
    _introduce()
    _, kind, direction, *rest = lowered.label
    tensors = " ".join(_described(each.name, each.desc) for each in lowered.parameters)
    _print(
        event, "cpu", kind, lowered.implementation, direction, tensors, *rest, f"{1000 * seconds:g}"
    )


def _described(role: str, desc: MemoryDesc) -> str:
    padded = "p" if desc.padded_dims != desc.dims else ""
    offset = "0" if desc.offset0 else ""
    return f"{role}_{desc.data_type.name}:{padded}{offset}:blocked:{desc.tag}:f0"


@cache
def _introduce() -> None:
    _print("info", f"CPU is {system.cpu_model()}")
    _print("info", f"Detected ISA is {host.host_target().isa}")
    _print("info", f"Threads: {settings.get_num_threads()}")


def _print(*fields: str) -> None:
    # One write a line, so that the lines of several threads do not mix.
    print(",".join(("jitdnn_verbose", *fields)) + "\n", end="", flush=True)
