# %% [markdown]
# # How much quality does each bit buy, with and without calibration?
#
# Quality is the KL divergence from the original model's predictions, on text that it wrote itself.

# %% tags=["parameters"]
MODEL = "HuggingFaceTB/SmolLM2-135M"
WIDTHS, FLOATS = [3, 4, 5, 6, 8], ["nvfp4", "mxfp4"]
CALIBRATED, SCORED, LENGTH = 16, 8, 256  # windows, and tokens in each

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

model = nf.llm.load_model(MODEL)
start = np.full((CALIBRATED + SCORED, 1), model.config.start_token)
samples = nf.llm.generate(model, start, LENGTH - 1, temperature=1.0, key=jax.random.key(0))
seen, unseen = np.split(np.hstack([start, samples]), [CALIBRATED])

# %% [markdown]
# The integers differ only in width. Each scheme is rounded plainly, and then by GPTQ with a search
# for its scales. The embedding and the output head stay as they are.

# %%
schemes = {f"int{n}": nf.get_scheme("int4", element=f"uint{n}", block=64) for n in WIDTHS}
schemes |= {name: nf.get_scheme(name) for name in FLOATS}


def in_a_block(path: str, layer: object) -> bool:
    return path.startswith("layers/")


def measured(scheme: nf.Scheme) -> tuple[float, ...]:
    plain = nf.nn.quantize_model(model, scheme, where=in_a_block)
    searched = nf.get_scheme(scheme, scale="search")
    calibrated = nf.nn.gptq_model(model, searched, seen[:, None], where=in_a_block)
    _, *scores = nf.llm.evaluate(model, [plain, calibrated], unseen)
    bits = nf.quantize(np.ones((1024, 1024)), scheme).bits_per_weight
    return bits, *(score.kl for score in scores)


results = {name: measured(scheme) for name, scheme in schemes.items()}
bits, plain, calibrated = np.transpose([results[f"int{n}"] for n in WIDTHS])

# %%
figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
axes.semilogy(bits, plain, "o--", color="C0", fillstyle="none", label="integers, plain")
axes.semilogy(bits, calibrated, "o-", color="C0", label="integers, GPTQ")
for index, name in enumerate(FLOATS, 1):
    size, before, after = results[name]
    axes.plot(size, before, "s", color=f"C{index}", fillstyle="none", label=f"{name}, plain")
    axes.plot(size, after, "s", color=f"C{index}", label=f"{name}, GPTQ")
axes.set(xlabel="Bits a weight, scales included", ylabel="KL from the original (nats a token)")
axes.set_title(MODEL, parse_math=False)
axes.grid(alpha=0.3)
axes.legend(frameon=False)

# %%
per_bit = np.exp(-np.polyfit(bits, np.log(plain), 1)[0])
gain = np.exp(np.log(plain / calibrated).mean())
four_bits = sorted(["int4", *FLOATS], key=lambda name: results[name][2])
conclusion = (
    f"From {WIDTHS[0]}-bit to {WIDTHS[-1]}-bit integers, each bit divides KL by {per_bit:.1f}. "
    f"Calibration divides it by {gain:.1f}, which is worth {np.log(gain) / np.log(per_bit):.1f} "
    "bits a weight. Calibrated, the 4-bit schemes rank "
    + ", ".join(f"{name} ({results[name][2]:.3f})" for name in four_bits)
    + "."
)
print(conclusion)
