"""What pooling and resampling share: each output combines a box of inputs in its own channel."""
