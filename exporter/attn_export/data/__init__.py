"""Samples: read as a stream, checked, and divided between calibration and the parity check."""
