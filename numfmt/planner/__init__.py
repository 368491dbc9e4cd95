"""Hardware data, memory arithmetic, and the advice on formats."""

from numfmt.planner.advice import Option, Plan, plan
from numfmt.planner.gpus import GPUS, Gpu

__all__ = ["GPUS", "Gpu", "Option", "Plan", "plan"]
