"""`jitdnn cache`"""

import click
from rich.filesize import decimal

from jitdnn.cli.terminal import print_facts
from jitdnn.runtime import disk_cache, tuning_records


@click.group()
def cache() -> None:
    """Inspect or empty the disk cache of compiled kernels and tuned plans."""


@cache.command()
def info() -> None:
    """Show where the cache is and how much it holds."""
    entries, size = disk_cache.usage()
    print_facts(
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
    print_facts({"Removed": before - left - records, "Left": left, "Tuned": records})
