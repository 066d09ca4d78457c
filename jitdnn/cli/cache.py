"""`jitdnn cache`"""

import click
from rich.filesize import decimal

from jitdnn.cli.terminal import print_facts
from jitdnn.runtime import disk_cache
from jitdnn.runtime.settings import cache_directory


@click.group()
def cache() -> None:
    """Inspect or empty the disk cache of compiled kernels."""


@cache.command()
def info() -> None:
    """Show where the cache is and how much it holds."""
    entries, size = disk_cache.usage()
    print_facts({"Folder": cache_directory() or "off", "Entries": entries, "Size": decimal(size)})


@cache.command()
def clear() -> None:
    """Remove every entry."""
    before, _ = disk_cache.usage()
    disk_cache.clear()
    after, _ = disk_cache.usage()
    print_facts({"Removed": before - after, "Left": after})
