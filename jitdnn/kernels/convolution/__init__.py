"""Direct and Winograd convolution, in all three directions."""
