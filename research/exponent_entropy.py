# %% [markdown]
# # Why does a bf16 exponent carry 2.6 bits, and what is left in smaller formats?
#
# An exponent says which power of two a value lies under. A bell curve puts nearly all its values in
# a handful of those, and its width only shifts which. So a Gaussian should predict the entropy.

# %% tags=["parameters"]
MODEL = "HuggingFaceTB/SmolLM2-135M"
SCHEMES = ["fp8", "int8", "nvfp4", "mxfp4", "int4", "nf4"]
LENGTH = 512

# %%
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

weights = nf.checkpoints.load(MODEL, where=lambda name: name.endswith("_proj.weight"))
model = nf.llm.load_model(MODEL)
start = [[model.config.start_token]]
text = nf.llm.generate(model, start, LENGTH, temperature=1.0, key=jax.random.key(0))
keys, values = zip(*model.extend(text, model.init_cache(1, LENGTH))[1].layers, strict=True)
gaussians = np.random.default_rng(0).standard_normal((4, 2**18)) * [[1e-6], [0.02], [1], [300]]

sources: dict = {"weights": weights.values(), "keys": keys, "values": values, "Gaussian": gaussians}
groups = {name: [np.asarray(x, jnp.bfloat16) for x in group] for name, group in sources.items()}


def mean(measure: Callable, tensors: list[np.ndarray]) -> Any:
    return np.average([measure(x) for x in tensors], 0, [x.size for x in tensors])


def shares(x: np.ndarray) -> np.ndarray:
    """Of the 16 exponents around the tensor's commonest."""
    counts = np.bincount(x.view(np.uint16).ravel() >> 7 & 255, minlength=256)
    return counts[counts.argmax() + np.arange(-10, 6)] / x.size


entropies = {name: mean(nf.lossless.exponent_entropy, group) for name, group in groups.items()}

# %% [markdown]
# Quantizing has already spent most of that slack. Compare each code's width with its entropy.

# %%
unused = {}
for name in ["bf16", *SCHEMES]:
    whole = mean(lambda w, s=name: nf.lossless.entropy(nf.quantize(w, s)).whole, groups["weights"])
    unused[name] = 1 - whole / nf.get_scheme(name).element.bits

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name, group in groups.items():
    style, label = "k--" if name == "Gaussian" else ".-", f"{name}: {entropies[name]:.2f} bits"
    left.plot(range(-10, 6), mean(shares, group), style, label=label)
left.set(xlabel="Exponent, less the tensor's commonest", ylabel="Share of values")
left.set_title(MODEL, parse_math=False)
left.legend(frameon=False)
right.bar_label(right.bar(list(unused), 100 * np.array([*unused.values()])), fmt="%.0f%%")
right.set(ylabel="Share of each code that carries nothing (%)", title="What a coder could save")
right.margins(y=0.1)

# %%
spread = np.ptp([nf.lossless.exponent_entropy(x) for x in groups["Gaussian"]])
conclusion = (
    f"A Gaussian's exponent carries {entropies['Gaussian']:.2f} bits, within {spread:.3f} whatever "
    f"its width. Tensor by tensor, the weights' carry {entropies['weights']:.2f}, the keys' "
    f"{entropies['keys']:.2f} and the values' {entropies['values']:.2f}. An entropy coder could "
    "save this much of the weights' codes: "
    + ", ".join(f"{name} {share:.0%}" for name, share in unused.items())
    + "."
)
print(conclusion)
