"""Private kernels for the ops that have no primitive in DNNL, or one with other conventions."""
