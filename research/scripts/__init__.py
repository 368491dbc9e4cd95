"""Scripts that measure, or that need peers which the tests do without."""
