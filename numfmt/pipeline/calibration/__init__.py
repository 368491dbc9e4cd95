"""Calibrated quantization of a whole decoder."""
