"""Timing, energy, and benchmarks against peers."""

import importlib
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `make gpu` starts without the packages that models need.
if TYPE_CHECKING:
    from numfmt.bench.ops_report import count_instructions, time_ops
    from numfmt.bench.serving_report import time_serving
    from numfmt.bench.training_report import time_training
    from numfmt.planner import GPUS, Gpu, Option, Plan, plan

__all__ = [
    "GPUS",
    "Gpu",
    "Option",
    "Plan",
    "count_instructions",
    "plan",
    "time_ops",
    "time_serving",
    "time_training",
]
_HOMES = {
    "count_instructions": "bench.ops_report",
    "time_ops": "bench.ops_report",
    "time_serving": "bench.serving_report",
    "time_training": "bench.training_report",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'numfmt.bench' has no attribute {name!r}")
        home = _HOMES.get(name, "planner")  # 0.2.0 had the planner here
        return getattr(importlib.import_module(f"numfmt.{home}"), name)

    def __dir__() -> list[str]:
        return __all__
