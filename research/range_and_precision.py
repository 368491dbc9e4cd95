# %% [markdown]
# # What do range and precision trade, and what does an outlier do?
#
# Both measures are SQNR: signal power over error power, where 6 dB is worth one bit.

# %% tags=["parameters"]
ROWS, COLUMNS = 64, 4096

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

x = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)


def sqnr(exact: np.ndarray, rounded: jax.Array) -> float:
    noise = np.asarray(rounded, np.float64) - exact
    return 10 * np.log10(np.square(exact, dtype=np.float64).sum() / np.square(noise).sum())


# %% [markdown]
# Cast Gaussian values of each size, with no scale. A curve's height is the format's precision, and
# its width is the range.

# %%
powers = np.arange(-28, 21, 0.25)
sized = [x * np.float32(2**power) for power in powers]
by_size = {
    name: np.array([sqnr(each, nf.round_to(each, name)) for each in sized])
    for name in ["bf16", "fp16", "e5m2", "e4m3", "int8", "e2m1"]
}

# %% [markdown]
# A scale slides a tensor to the top of that range, so one outlier pushes its neighbours down. Put
# one in each row, and measure the other values.

# %%
outliers = 10 ** np.arange(0, 7.1, 0.25)
spoiled = [np.hstack([np.full((ROWS, 1), size, np.float32), x[:, 1:]]) for size in outliers]
by_outlier = {
    name: np.array([sqnr(x[:, 1:], nf.fake_quantize(w, name)[:, 1:]) for w in spoiled])
    for name in ["int8", "fp8", "mxfp8", "int4", "nvfp4", "mxfp4"]
}

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name, curve in by_size.items():
    left.plot(powers, curve, label=name)
left.set(xlabel="Standard deviation (log2)", ylabel="SQNR (dB)", title="Formats, with no scale")
for name, curve in by_outlier.items():
    block = nf.get_scheme(name).block
    right.semilogx(outliers, curve, label=f"{name}, per {'row' if block == 'channel' else block}")
right.set(xlabel="Outlier (standard deviations)", ylabel="SQNR of the other values (dB)")
right.set_title(f"Schemes, with one outlier in {COLUMNS}")
for axes in left, right:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=3, frameon=False)


# %%
def plateau(name: str) -> str:
    curve = by_size[name]
    return f"{curve.max():.0f} dB over {np.ptp(powers[curve > curve.max() - 6]):.1f} binades"


def tolerated(name: str) -> str:
    curve = by_outlier[name]
    return f"{outliers[curve > curve[0] - 6].max():,.0f}"


conclusion = (
    f"Within one bit of its best, INT8 gives {plateau('int8')}, E4M3 {plateau('e4m3')} and E5M2 "
    f"{plateau('e5m2')}. The largest outlier tried that costs the other values under one bit is "
    f"{tolerated('int8')} standard deviations for INT8, and {tolerated('fp8')} for FP8. "
    f"Blocks confine the harm: beside an outlier of {outliers[-1]:,.0f}, MXFP4 keeps "
    f"{by_outlier['mxfp4'][-1]:.0f} dB of its {by_outlier['mxfp4'][0]:.0f}. NVFP4's block scales "
    f"share a tensor scale, so it keeps {by_outlier['nvfp4'][-1]:.0f} dB."
)
print(conclusion)
