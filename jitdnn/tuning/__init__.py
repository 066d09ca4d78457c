"""Finds the fastest plan for a problem by timing the alternatives."""
