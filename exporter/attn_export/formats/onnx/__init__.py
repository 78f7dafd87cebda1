"""Write and read ONNX."""
