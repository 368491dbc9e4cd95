"""Defaults and limits that the commands share with the calls behind them. It loads no JAX."""

MODEL = "HuggingFaceTB/SmolLM2-135M"
COMPARED_SCHEMES = "fp8", "int8", "int4", "nvfp4", "mxfp4"
SERVED_SCHEMES = "fp8", "int4", "nvfp4"
TIMED_SCHEMES = "fp8", "int8", "mxfp8", "int4", "nvfp4", "mxfp4", "nf4"
TIMED_LAYOUTS = "lossless-fixed", "lossless-tiered"
CALIBRATION_WINDOWS, CALIBRATION_LENGTH = 16, 512
EFFORTS, QUICK_WINDOWS = ("quick", "standard", "best"), 4
# Each is far above real use.
MOST_WINDOWS = MOST_BLOCK = MOST_BATCH = 2**16
MOST_TOKENS, MOST_ROUNDS = 2**24, 10**4


def check_range(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise ValueError(f"{name} is from {least} to {most}, not {value}")
