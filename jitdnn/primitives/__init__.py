"""DNNL's descriptors and primitives. Each checks DNNL's parameters, and names an operator."""
