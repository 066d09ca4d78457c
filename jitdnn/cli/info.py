"""`jitdnn info`"""

import platform

import click
import llvmlite.binding
import numpy as np

import jitdnn
from jitdnn.cli.terminal import print_facts
from jitdnn.codegen.target import TARGETS
from jitdnn.core.system import cpu_model
from jitdnn.runtime.disk_cache import describe_folder
from jitdnn.runtime.host import host_target, runnable_isas


def _dot_products(default: str) -> str:
    """The instruction sets that add dot products to a weaker one, as this CPU has them."""
    found = [isa for isa in runnable_isas() if len(TARGETS[isa].dots) > 1]
    used = default if default in found else f"{default}'s 16-bit multiply-adds"
    return f"{', '.join(found) or 'none'} (default: {used})"


@click.command()
def info() -> None:
    """Show versions, and what jitdnn knows about this CPU."""
    target = host_target()
    llvm = ".".join(map(str, llvmlite.binding.llvm_version_info))
    print_facts(
        {
            "jitdnn": jitdnn.__version__,
            "Python": platform.python_version(),
            "NumPy": np.__version__,
            "llvmlite": f"{llvmlite.__version__} (LLVM {llvm})",
            "CPU": f"{cpu_model()} ({target.cpu})",
            "Instruction set": f"{target.isa} (can run {', '.join(runnable_isas())})",
            "Dot products": _dot_products(target.isa),
            "Vector registers": f"{target.registers} of {target.vector_bytes * 8} bits",
            "Data caches": f"L1 {target.l1_bytes // 1024} KiB, L2 {target.l2_bytes // 1024} KiB",
            "Threads": jitdnn.get_num_threads(),
            "Disk cache": describe_folder(),
        }
    )
