"""Writes a kernel or a whole program as an object file with a C header."""
