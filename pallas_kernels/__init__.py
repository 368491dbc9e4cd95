"""Mosaic GPU kernels on plain arrays, each with its operand layout. They need jax 0.11.2."""
