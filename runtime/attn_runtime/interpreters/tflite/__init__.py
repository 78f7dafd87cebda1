"""What only the TFLite interpreters need."""
