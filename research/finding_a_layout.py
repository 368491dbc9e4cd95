# %% [markdown]
# # Which nibble is which weight?
#
# A file holds 4-bit codes in an order that nobody wrote down, and we have the original weights.
# A code follows its own weight closely and any other not at all, so correlation reveals the order.

# %% tags=["parameters"]
ROWS, COLUMNS = 256, 1024
NOISES = [0, 0.1, 0.2, 0.5, 1, 2, 4]

# %%
import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

rng = np.random.default_rng(0)
w = rng.standard_normal((ROWS, COLUMNS)) * rng.lognormal(-4, 0.3, (ROWS, 1))
q = nf.quantize(w, "int4")
packing = nf.checkpoints.Packing("interleaved", high_first=True)
secret = nf.checkpoints.Layout("int4", packing, scales="transposed")
buffers = nf.checkpoints.to_buffers(secret, q)

# %% [markdown]
# By hand: correlate each of 16 neighbouring nibbles with each of 16 neighbouring weights.

# %%
nibbles = nf.unpack(buffers["codes"].view(np.uint8), 4).reshape(-1, 16)
correlation = np.corrcoef(nibbles, w.reshape(-1, 16), rowvar=False)[:16, 16:]

# %% [markdown]
# `infer_layout` also finds the blocks, scales and zero points, from nameless bytes. How poor may
# the known weights be? They might come from a fine-tuned copy of the model.

# %%
nameless = {f"buffer {i}": each.tobytes() for i, each in enumerate(buffers.values())}
noisy = [w + size * w.std() * rng.standard_normal(w.shape) for size in NOISES]
results = [nf.infer_layout(nameless, known) for known in noisy]
exact = [np.array_equal(nf.dequantize(found.tensor), nf.dequantize(q)) for found in results]
print(results[0])

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
figure.colorbar(left.imshow(correlation, cmap="Blues", vmin=0, vmax=1), label="Correlation")
left.set(xlabel="Weight", ylabel="Nibble", title="Two 32-bit words")
left.set(xticks=range(0, 16, 2), yticks=range(0, 16, 2))
labels = [f"{size:g}" for size in NOISES]
right.plot(labels, [found.ranking[0].score for found in results], "o-", label="winner")
right.plot(labels, [found.ranking[1].score for found in results], "s--", label="runner-up")
right.set(
    xlabel="Noise in the known weights, over their size", ylabel="Score (1 is a perfect match)"
)
right.set_title("infer_layout's best two candidates")
right.legend(frameon=False)

# %%
ranked = np.sort(np.abs(correlation), 1)
right_at = [size for size, ok in zip(NOISES, exact, strict=True) if ok]
certain_at = [size for size, found in zip(NOISES, results, strict=True) if found.certain]
conclusion = (
    f"Each nibble correlates at least {ranked[:, -1].min():.2f} with one weight, and at most "
    f"{ranked[:, -2].max():.2f} with any other, so a word holds the weights "
    f"{', '.join(map(str, correlation.argmax(1)[:8]))}. `infer_layout` recovers the tensor exactly "
    f"at {len(right_at)} of {len(NOISES)} noise levels, up to {max(right_at):g} times the weights' "
    f"size. It calls the result certain up to {max(certain_at):g}. Results that were certain but "
    f"wrong: {len({*certain_at} - {*right_at})}."
)
print(conclusion)
