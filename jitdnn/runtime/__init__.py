"""Compiles, caches and runs what `codegen` wrote."""
