# %% [markdown]
# # Footprint or speed: what does each precision buy on this hardware?
#
# One row of activations reads every weight once, so fewer bytes can mean less time. Many rows are
# bound by arithmetic, which packed weights do not reduce.

# %% tags=["parameters"]
SIZE, MANY, ROUNDS = 4096, 512, 15
SCHEMES = ["fp8", "int8", "nvfp4", "mxfp4", "int4", "nf4"]

# %%
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

w = jax.random.normal(jax.random.key(0), (SIZE, SIZE), jnp.bfloat16)
stored = {"lossless": nf.lossless.compress(w)} | {name: nf.quantize(w, name) for name in SCHEMES}
prepared = {name: nf.prepare(each.T) for name, each in stored.items()}
device = jax.devices()[0]
dtype = jnp.float32 if device.platform == "cpu" else jnp.bfloat16

# %% [markdown]
# The baseline is the fastest of four dense forms. All forms take turns, so that a slow spell on the
# machine hits each alike.


# %%
def speedups(rows: int) -> dict[str, float]:
    x = jax.random.normal(jax.random.key(1), (rows, SIZE), dtype)
    forms: dict[str, tuple] = {
        name: (jax.jit(nf.matmul), x, each) for name, each in prepared.items()
    }
    for kind in "float32", "bfloat16":
        forms[kind] = jax.jit(jnp.matmul), x.astype(kind), w.T.astype(kind)
        forms[kind + ".T"] = jax.jit(jnp.inner), x.astype(kind), w.astype(kind)

    def seconds(product: Any, *operands: Any) -> float:
        return timeit.timeit(lambda: product(*operands).block_until_ready(), number=3)

    rounds = [[seconds(*form) for form in forms.values()] for _ in range(1 + ROUNDS)]
    packed, dense = np.split(np.median(rounds[1:], 0), [len(prepared)])  # the first compiles
    return dict(zip(prepared, dense.min() / packed, strict=True))


one, many = speedups(1), speedups(MANY)

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", sharey=True)
places = np.arange(len(stored))
smaller = {name: w.nbytes / each.nbytes for name, each in stored.items()}
left.bar_label(left.barh(places, [*smaller.values()], color="C2"), fmt=" %.2fx")
left.set(xlabel="Times smaller than bf16", title="Footprint", yticks=places, yticklabels=[*stored])
for shift, label, speeds in (-0.2, "1 row", one), (0.2, f"{MANY} rows", many):
    right.barh(places + shift, [*speeds.values()], 0.4, label=label)
right.set(xlabel="Times faster than the fastest dense form", title=f"Speed ({device.device_kind})")
right.legend(frameon=False)
left.invert_yaxis()
for axes in left, right:
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.15)

# %%
both = [name for name in stored if one[name] > 1.1]
alone = [name for name in stored if name not in both]
conclusion = (
    f"On this {device.device_kind}, at {SIZE}x{SIZE} and one row, these buy over 10% of speed as "
    f"well as footprint: {', '.join(both) or 'none'}. These buy footprint alone: "
    f"{', '.join(alone) or 'none'}. At {MANY} rows, they run at {min(many.values()):.2f}x to "
    f"{max(many.values()):.2f}x the dense speed."
)
print(conclusion)
