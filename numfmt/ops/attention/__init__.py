"""Attention on dense or packed keys and values."""

from numfmt.ops.attention.function import dot_product_attention

__all__ = ["dot_product_attention"]
