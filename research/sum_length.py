# %% [markdown]
# # How does a tensor core's error grow with the length of a sum?
#
# The operands are rounded first, and the reference is their float64 product. So all the error here
# comes from the sum. It is the norm of the difference, over the norm of the reference.

# %% tags=["parameters"]
SIDE = 16
LENGTHS = [128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536]
CARDS = {
    "fp16": ["V100", "A100", "H100", "MI250", "MI300"],
    "FP8": ["Ada", "H100", "B200", "MI300"],
}
PROMOTE = 128

# %%
import dataclasses

import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

gaussian = np.random.default_rng(0).standard_normal((2, SIDE, max(LENGTHS)), np.float32)
data = {"Gaussian": gaussian, "positive": abs(gaussian)}


def errors(values: np.ndarray, inputs: str, accumulator: nf.Accumulator) -> np.ndarray:
    a, b = np.asarray(nf.round_to(values, inputs))
    # Zeros change no sum, so the shorter ones are padded, and one call computes them all.
    rows = np.stack([np.where(np.arange(a.shape[1]) < length, a, 0) for length in LENGTHS])
    found = nf.emulation.matmul(rows, b.T, inputs=inputs, accumulator=accumulator)
    exact = rows.astype(np.float64) @ b.T
    difference = np.asarray(found, np.float64) - exact
    return np.linalg.norm(difference, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))


# %% [markdown]
# Ada sums fp16 as an A100 does, and a B200 as an H100 does. AMD's FP8 is the variant with no -0.
# An MI250 flushes subnormal inputs, which counts as its error.
# With promotion, the card's total is added to a float32 sum at intervals, and starts again.

# %%
curves = {}
for kind, cards in CARDS.items():
    for card in cards:
        inputs = "fp16" if kind == "fp16" else "e4m3fnuz" if card == "MI300" else "e4m3"
        for promote in None, PROMOTE:
            accumulator = dataclasses.replace(nf.Accumulator.of(card, inputs), promote=promote)
            for signs, values in data.items():
                curves[kind, signs, card, promote] = errors(values, inputs, accumulator)

# %%
figure, grid = plt.subplots(2, 2, figsize=(10, 7), sharex=True, sharey=True, layout="constrained")
colours = {card: f"C{i}" for i, card in enumerate(dict.fromkeys(key[2] for key in curves))}
for (kind, signs, card, promote), curve in curves.items():
    axes = grid[list(CARDS).index(kind), list(data).index(signs)]
    inexact = np.where(curve > 0, curve, np.nan)
    axes.loglog(LENGTHS, inexact, "--" if promote else "-", color=colours[card])
    axes.set_title(f"{kind}, {signs} values")
handles = [plt.Line2D([], [], color=colour, label=card) for card, colour in colours.items()]
handles.append(plt.Line2D([], [], color="black", linestyle="--", label=f"promoted every {PROMOTE}"))
figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
for axes in grid[1]:
    axes.set_xlabel("Products in the sum")
for axes in grid[:, 0]:
    axes.set_ylabel("Relative error")


# %%
def hopper(signs: str, promote: int | None, length: int) -> str:
    return f"{curves['FP8', signs, 'H100', promote][LENGTHS.index(length)]:.2%}"


def longest(kind: str) -> str:
    ends = {card: curves[kind, "positive", card, None][-1] for card in CARDS[kind]}
    return ", ".join(f"{card} {error:.1e}" for card, error in ends.items())


last = LENGTHS[-1]
conclusion = (
    f"An H100 sums 4,096 positive FP8 products {hopper('positive', None, 4096)} off, and {last:,} "
    f"of them {hopper('positive', None, last)} off. Promotion every {PROMOTE} holds that to "
    f"{hopper('positive', PROMOTE, last)}. With Gaussian values, the longer sum is "
    f"{hopper('Gaussian', None, last)} off, or {hopper('Gaussian', PROMOTE, last)} with promotion. "
    f"At that length, the errors for positive FP8 values are: {longest('FP8')}. For fp16 they are: "
    f"{longest('fp16')}."
)
print(conclusion)
