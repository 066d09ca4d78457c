"""Checking and timing problems, and reporting what was found."""
