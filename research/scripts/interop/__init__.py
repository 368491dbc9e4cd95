"""Checks that transformers reads right, or refuses, whatever `nfmt quantize` writes."""
