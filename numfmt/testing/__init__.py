"""Hypothesis strategies and chex-style assertions. They need the `testing` extra."""

try:
    from numfmt.testing.assertions import (
        assert_bit_identical,
        assert_within_format_bound,
        assert_within_scheme_bound,
    )
    from numfmt.testing.strategies import float_formats, formats, schemes, shapes, tensors
except ModuleNotFoundError as error:
    error.add_note("numfmt.testing needs the testing extra: pip install '.[testing]'")
    raise

__all__ = [
    "assert_bit_identical",
    "assert_within_format_bound",
    "assert_within_scheme_bound",
    "float_formats",
    "formats",
    "schemes",
    "shapes",
    "tensors",
]
