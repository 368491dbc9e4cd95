"""Timing, energy, and benchmarks against peers."""

from typing import TYPE_CHECKING

from numfmt import lazy

# Names load on first use, so that `make gpu` starts without the packages that models need.
if TYPE_CHECKING:
    from numfmt.bench.ops_report import count_instructions, time_ops
    from numfmt.bench.serving_report import time_serving
    from numfmt.bench.training_report import time_training
else:
    __getattr__, __dir__ = lazy.exports(__name__)

__all__ = [
    "count_instructions",
    "time_ops",
    "time_serving",
    "time_training",
]
