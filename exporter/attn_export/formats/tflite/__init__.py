"""Write and read TFLite."""
