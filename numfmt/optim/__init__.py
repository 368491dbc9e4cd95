"""Optimizer state, and parameters, in few bits."""

from numfmt.optim.restoring import restore_state
from numfmt.optim.state import QuantizedState, quantize_state, state_formats
from numfmt.optim.updates import apply_updates

__all__ = ["QuantizedState", "apply_updates", "quantize_state", "restore_state", "state_formats"]
