"""Turns views and loops into LLVM IR. Nothing here knows a primitive or runs any code."""
