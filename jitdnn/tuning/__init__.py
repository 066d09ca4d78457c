"""Work that is done ahead of time: finding the fastest plan, and filling the disk cache."""
