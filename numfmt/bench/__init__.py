"""Timing, kernel tuning and offline compilation. Reached through `nfmt`; not a public API."""
