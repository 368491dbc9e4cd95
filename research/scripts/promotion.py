"""The error of our product kernels' sums, by the model of each card's tensor cores.

    python -m research.scripts.promotion

Each figure is the worst of 64 x 64 results, over the sum of its products' magnitudes.
"""

import dataclasses
from typing import Any

import numpy as np

import numfmt as nf

LENGTHS = 4096, 65536
INTERVALS = 32, 64, 128, 256, 512, None
CARDS = "A100", "H100", "B200"


def errors(inputs: str, accumulator: Any, length: int) -> str:
    """Describe the errors with Gaussian values, and with their magnitudes."""
    gaussian = np.random.default_rng(0).standard_normal((2, 64, length), np.float32)
    found = []
    for values in gaussian, np.abs(gaussian):
        a, b = np.asarray(nf.round_to(values, inputs), np.float64)
        y = nf.emulation.matmul(
            np.float32(a), np.float32(b.T), inputs=inputs, accumulator=accumulator
        )
        found.append((np.abs(np.asarray(y) - a @ b.T) / (np.abs(a) @ np.abs(b.T))).max())
    return "{:.1e} Gaussian, {:.1e} of one sign".format(*found)


def main() -> None:
    hopper = nf.emulation.Accumulator.of("H100", "e4m3")
    for length in LENGTHS:
        for interval in INTERVALS:
            accumulator = dataclasses.replace(hopper, promote=interval)
            print(
                f"{length} FP8 products, promoted every {interval}:",
                errors("e4m3", accumulator, length),
            )
        for card in CARDS:
            print(f"{length} bf16 products on {card}:", errors("bf16", card, length))


if __name__ == "__main__":
    main()
