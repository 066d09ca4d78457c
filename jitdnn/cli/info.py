"""`jitdnn info` and `jitdnn cache`, which print facts about this machine."""

import platform

import click
import llvmlite.binding
import numpy as np
from rich.filesize import decimal

import jitdnn
from jitdnn.codegen.target import TARGETS
from jitdnn.core.system import cpu_model
from jitdnn.runtime import disk_cache, tuning_records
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
    _print_facts(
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
            "Disk cache": disk_cache.describe_folder(),
        }
    )


@click.group()
def cache() -> None:
    """Inspect or empty the disk cache of compiled kernels and tuned plans."""


@cache.command("info")
def cache_info() -> None:
    """Show where the cache is and how much it holds."""
    entries, size = disk_cache.usage()
    _print_facts(
        {
            "Folder": disk_cache.describe_folder(),
            "Entries": entries,
            "Size": decimal(size),
            "Tuned": tuning_records.count(),
        }
    )


@cache.command()
@click.option("--tuned", is_flag=True, help="Also remove the plans that `jitdnn tune` kept.")
def clear(tuned: bool) -> None:
    """Remove the compiled kernels. Tuned plans stay, unless asked for."""
    before = disk_cache.usage()[0] + tuning_records.count()
    disk_cache.clear()
    if tuned:
        tuning_records.clear()
    left, records = disk_cache.usage()[0], tuning_records.count()
    _print_facts({"Removed": before - left - records, "Left": left, "Tuned": records})


def _print_facts(facts: dict[str, object]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:{width}}  {value}")
