"""Timing, energy, kernel tuning, and the format planner. Only the planner is public."""

from numfmt.bench.gpus import GPUS, Gpu
from numfmt.bench.planner import Option, Plan, plan

__all__ = ["GPUS", "Gpu", "Option", "Plan", "plan"]
