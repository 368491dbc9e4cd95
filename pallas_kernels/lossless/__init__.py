"""The tiered code of exact bf16 weights, which the kernels and `numfmt.lossless` both read."""
