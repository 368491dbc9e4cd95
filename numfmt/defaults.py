"""Defaults and limits that the commands share with the calls behind them. It loads no JAX."""

from collections.abc import Mapping

MODEL = "HuggingFaceTB/SmolLM2-135M"
COMPARED_SCHEMES = "fp8", "int8", "int4", "nvfp4", "mxfp4"
SERVED_SCHEMES = "fp8", "int4", "nvfp4"
TIMED_SCHEMES = "fp8", "int8", "mxfp8", "int4", "nvfp4", "mxfp4", "nf4"
TIMED_LAYOUTS = "lossless-fixed", "lossless-tiered"
CALIBRATION_WINDOWS, CALIBRATION_LENGTH = 16, 512
EFFORTS, QUICK_WINDOWS = ("quick", "standard", "best"), 4

# The least and the most that each option may be. The flags and the Python calls both take their
# limits from here. Each upper one is far above real use.
RANGES: dict[str, tuple[int, int]] = {
    "batch": (1, 2**16),
    "bits": (0, 64),
    "block": (1, 2**16),
    "layers": (1, 2**10),
    "length": (2, 2**24),
    "max_kl": (0, 64),
    "memory": (0, 10**6),
    "prompt": (1, 2**24),
    "rounds": (1, 10**4),
    "seed": (0, 2**31 - 1),
    "seeds": (1, 1000),
    "size": (128, 2**14),
    "steps": (1, 10**7),
    "strength": (0, 1),
    "temperature": (0, 100),
    "tokens": (1, 2**24),
    "width": (32, 2**16),
    "windows": (1, 2**16),
}
# A plan runs nothing, so it takes far more. Training predicts a byte past each window.
PLAN_RANGES = {"batch": (1, 2**24), "context": (1, 2**30), "gpus": (1, 2**24)}
TRAINING_RANGES = RANGES | {"length": (1, 2**24)}


def check_ranges(ranges: Mapping[str, tuple[int, int]] = RANGES, **options: float | None) -> None:
    """Raise a `ValueError` that names the first option outside its range. None is in any range."""
    for name, value in options.items():
        check_range("--" + name.replace("_", "-"), value, *ranges[name])


def check_range(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise ValueError(f"{name} is from {least} to {most}, not {value}")
