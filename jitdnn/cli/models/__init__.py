"""`bench`, `dump` and `export` for an ONNX file."""
