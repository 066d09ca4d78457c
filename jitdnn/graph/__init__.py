"""Whole functions: tracing them into graphs, and compiling those into programs."""
