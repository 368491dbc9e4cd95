"""Exact bf16 weights in fewer bits, decoded in registers by the weight-only pipeline."""
