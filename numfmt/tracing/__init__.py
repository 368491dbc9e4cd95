"""Finding and rewriting the products in a jaxpr. It knows no format."""

from numfmt.tracing.listing import products

__all__ = ["products"]
