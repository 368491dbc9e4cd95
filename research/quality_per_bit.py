# %% [markdown]
# # How much quality does each megabyte buy, with and without calibration?
#
# Quality is the KL divergence from SmolLM2-135M's own predictions, on 16 windows of 512 tokens of
# WikiText-2's test text. Each tool is calibrated on as much of the validation text. A point takes
# minutes, so `research/scripts/frontier.py` measures one at a time, and this draws its record.
# llm-compressor's sizes are computed from its settings, which give INT4 float32 scales.

# %% tags=["parameters"]
RECORD = "research/frontier.json"  # from the repository's root

# %%
import json
from pathlib import Path

import matplotlib.pyplot as plt

record = json.loads(Path(RECORD).read_bytes())


def ours(*words: str) -> dict[str, dict]:
    """The points whose options have these words, and no others that set a series."""
    marks = {"rtn", "best", "--bits", "--activations", "--rotate"}
    each = record["ours"].items()
    return {options: point for options, point in each if {*options.split()} & marks == {*words}}


series = {
    "plain rounding": (ours("rtn"), {"marker": "o", "color": "C0", "fillstyle": "none"}),
    "standard": (ours(), {"marker": "o", "color": "C0"}),
    "--bits, standard": (ours("--bits"), {"marker": "s", "color": "C4"}),
    "llm-compressor": (record["llm-compressor"], {"marker": "x", "color": "C3"}),
    "llama.cpp": (record["llama.cpp"], {"marker": "+", "color": "black"}),
}

# %% [markdown]
# With one scheme, the embedding stays in bf16 and takes 57 MB. `--bits` and llama.cpp quantize it.

# %%
figure, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
for label, (points, style) in series.items():
    sizes, kls = zip(
        *((point["bytes"] / 1e6, point["kl"]) for point in points.values()), strict=True
    )
    axes.semilogy(sizes, kls, linestyle="none", label=label, **style)
for options, point in (ours("rtn") | ours("--bits")).items():
    place, name = (point["bytes"] / 1e6, point["kl"]), options.split()[1]
    axes.annotate(name, place, (0, 5), textcoords="offset points", ha="center", fontsize=8)
axes.set(xlabel="File (MB)", ylabel="KL from the original (nats a token)", title="SmolLM2-135M")
axes.grid(alpha=0.3, which="both")
axes.legend(loc="upper left", framealpha=1)

# %%
gains = {
    options.split()[1]: plain["kl"] / ours()[options.removesuffix(" --method rtn")]["kl"]
    for options, plain in ours("rtn").items()
}
name, peer = min(record["llama.cpp"].items(), key=lambda each: each[1]["bytes"])
smallest = min(
    (point for point in record["ours"].values() if point["kl"] <= peer["kl"]),
    key=lambda point: point["bytes"],
)
conclusion = (
    "At the same size, standard effort divides the KL of plain rounding by "
    + ", ".join(f"{gain:.1f} for {scheme}" for scheme, gain in gains.items())
    + f". llama.cpp's {name} has a KL of {peer['kl']:.3f} in {peer['bytes'] / 1e6:.0f} MB. The "
    f"smallest file here that does as well has {smallest['kl']:.3f} in "
    f"{smallest['bytes'] / 1e6:.0f} MB."
)
print(conclusion)
