"""Read any TFLite or ONNX file and say what is in it and where it runs."""
