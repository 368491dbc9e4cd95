# %% [markdown]
# # Where does a ResNet break in four bits, and how much does calibration mend?
#
# The forward pass below is plain JAX. Images are crops of the photograph that comes with
# matplotlib: from its left half to calibrate, and from its right half to score.

# %% tags=["parameters"]
MODEL = "timm/resnet18.a1_in1k"
SCHEMES, SIZE, BATCHES, BATCH = ["fp8", "nvfp4", "int4"], 128, 8, 16

# %%
from typing import Any

import jax
import matplotlib.cbook
import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

params = nf.checkpoints.load(MODEL, where=lambda name: "num_batches" not in name)


def resnet(p: dict[str, Any], x: Any) -> jax.Array:
    def normalized(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        w = p[f"{conv}.weight"]
        x = jax.lax.conv_general_dilated(x, w, (stride, stride), [(w.shape[-1] // 2,) * 2] * 2)
        parts = "running_mean", "running_var", "weight", "bias"
        mean, variance, gain, bias = (p[f"{norm}.{part}"][None, :, None, None] for part in parts)
        return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * gain + bias

    x = jax.nn.relu(normalized(x, "conv1", "bn1", 2))
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for block in sorted(name.removesuffix(".conv2.weight") for name in p if ".conv2." in name):
        stride = 2 if f"{block}.downsample.0.weight" in p else 1
        y = jax.nn.relu(normalized(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride == 2:
            x = normalized(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = jax.nn.relu(x + normalized(y, f"{block}.conv2", f"{block}.bn2"))
    return x.mean((2, 3)) @ p["fc.weight"].T + p["fc.bias"][None]


def crops(image: np.ndarray, count: int) -> np.ndarray:
    corners = np.random.default_rng(0).integers(np.subtract(image.shape[1:], SIZE), size=(count, 2))
    return np.stack([image[:, y : y + SIZE, x : x + SIZE] for y, x in corners])


photo = plt.imread(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) / 255
photo = ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("f4").transpose(2, 0, 1)
left, right = np.split(photo, 2, 2)
seen, unseen = np.split(crops(left, BATCHES * BATCH), BATCHES), crops(right, 2 * BATCH)

# %% [markdown]
# Each product's weight is rounded alone, to see what that does to the logits.

# %%
rows = nf.profile(resnet, SCHEMES, params, unseen[:4], activations=False)
figure = rows.plot()
worst = max((row for row in rows if row.scheme == SCHEMES[-1]), key=lambda row: row.effect)

# %% [markdown]
# Then all of them are, plainly and with calibration, and the model runs from the packed weights.

# %%
exact, served = resnet(params, unseen), nf.transform(resnet)
plain = nf.quantize_tree(params, SCHEMES[-1], like=(resnet, unseen))
calibrated = nf.ptq.calibrate(resnet, params, seen, SCHEMES[-1])
errors = [
    np.linalg.norm(jax.jit(served)(small, unseen) - exact) / np.linalg.norm(exact - exact.mean())
    for small in (plain, calibrated)
]

# %%
conclusion = (
    f"In {SCHEMES[-1]}, {worst.name} moves the logits most, by {worst.effect:.1%}. "
    f"With {served.coverage(calibrated, unseen).flops:.0%} of the FLOPs on packed weights, the "
    f"logits are off by {errors[0]:.1%} of their spread after plain rounding, and by "
    f"{errors[1]:.1%} after calibration."
)
print(conclusion)
