"""Trying kernels on the device at hand, and recording which are right and faster."""

from numfmt.autotune.tuning import tune

__all__ = ["tune"]
