"""What a TFLite file needs of a microcontroller, and of its NPU."""
