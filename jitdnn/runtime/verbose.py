"""The lines that `JITDNN_VERBOSE` asks for, with the eleven fields of DNNL's."""

from functools import cache

from jitdnn.core import system
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.runtime import host, settings


def describe(role: str, desc: MemoryDesc) -> str:
    marks = "p" * (desc.padded_dims != desc.dims) + "0" * (desc.offset0 != 0)
    return f"{role}_{desc.data_type.name}:{marks}:blocked:{desc.tag}:f0"


def report(event: str, *fields: str, seconds: float) -> None:
    _introduce()
    _print(event, "cpu", *fields, f"{1000 * seconds:g}")


@cache
def _introduce() -> None:
    _print("info", f"CPU is {system.cpu_model()}")
    _print("info", f"Detected ISA is {host.host_target().isa}")
    _print("info", f"Threads: {settings.get_num_threads()}")


def _print(*fields: str) -> None:
    # One write a line, so that the lines of several threads do not mix.
    print(",".join(("jitdnn_verbose", *fields)) + "\n", end="", flush=True)
