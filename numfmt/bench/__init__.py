"""Timing, energy, and benchmarks against peers."""

from numfmt.bench.ops_report import count_instructions, time_ops
from numfmt.bench.serving_report import time_serving
from numfmt.bench.training_report import time_training
from numfmt.planner import GPUS, Gpu, Option, Plan, plan  # 0.2.0 had the planner here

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
