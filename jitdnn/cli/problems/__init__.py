"""What a problem is, and the notation for its sizes and options."""
