"""What a problem is, and how command lines and batch files state problems."""
