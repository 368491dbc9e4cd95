"""Calibrates DINOv2-small in INT4: `python -m research.scripts.vision_transformer`.

The forward pass is plain JAX, with its blocks in a scan. Images are crops of the photograph that
comes with matplotlib: from its left half to calibrate, and from its right half to score.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.cbook
import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

MODEL = "facebook/dinov2-small"
BLOCKS, HEADS, PATCH, STORED_PATCHES = 12, 6, 14, 37
SIDE, BATCHES, BATCH = 6, 4, 16  # an image is SIDE by SIDE patches
METHODS = "rtn", "gptq", "quick", "standard"


def parameters() -> dict[str, Any]:
    stored = nf.checkpoints.load(MODEL)
    first = "encoder.layer.0."
    names = [name.removeprefix(first) for name in stored if name.startswith(first)]
    blocks = {
        name: jnp.stack([stored[f"encoder.layer.{index}.{name}"] for index in range(BLOCKS)])
        for name in names
    }
    of_class, of_patches = jnp.split(stored["embeddings.position_embeddings"][0], [1])
    grid = of_patches.reshape(STORED_PATCHES, STORED_PATCHES, -1)
    grid = jax.image.resize(grid, (SIDE, SIDE, grid.shape[-1]), "bicubic", antialias=False)
    return {
        "blocks": blocks,
        "class": stored["embeddings.cls_token"][0] + of_class,
        "positions": grid.reshape(SIDE * SIDE, -1),
        "patch.weight": stored["embeddings.patch_embeddings.projection.weight"],
        "patch.bias": stored["embeddings.patch_embeddings.projection.bias"],
        "norm.weight": stored["layernorm.weight"],
        "norm.bias": stored["layernorm.bias"],
    }


def linear(p: dict[str, Any], name: str, x: jax.Array) -> jax.Array:
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def normalized(p: dict[str, Any], name: str, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-6) * p[f"{name}.weight"] + p[f"{name}.bias"]


def block(x: jax.Array, p: dict[str, Any]) -> tuple[jax.Array, None]:
    inputs = normalized(p, "norm1", x)
    q, k, v = (
        linear(p, f"attention.attention.{part}", inputs).reshape(*x.shape[:2], HEADS, -1)
        for part in ("query", "key", "value")
    )
    mixed = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
    x += linear(p, "attention.output.dense", mixed) * p["layer_scale1.lambda1"]
    hidden = jax.nn.gelu(linear(p, "mlp.fc1", normalized(p, "norm2", x)), approximate=False)
    return x + linear(p, "mlp.fc2", hidden) * p["layer_scale2.lambda1"], None


def features(p: dict[str, Any], images: jax.Array) -> jax.Array:
    """Gives each image's class token."""
    patches = jax.lax.conv(images, p["patch.weight"], (PATCH, PATCH), "VALID")
    x = patches.reshape(*patches.shape[:2], -1).mT + p["patch.bias"] + p["positions"]
    x = jnp.concatenate([jnp.broadcast_to(p["class"], (len(x), *p["class"].shape)), x], 1)
    return normalized(p, "norm", jax.lax.scan(block, x, p["blocks"])[0][:, 0])


def crops(image: np.ndarray, count: int) -> np.ndarray:
    size = SIDE * PATCH
    corners = np.random.default_rng(0).integers(np.subtract(image.shape[1:], size), size=(count, 2))
    return np.stack([image[:, y : y + size, x : x + size] for y, x in corners])


if __name__ == "__main__":
    photo = plt.imread(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) / 255
    photo = (photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    left, right = np.split(photo.astype(np.float32).transpose(2, 0, 1), 2, 2)
    seen, unseen = np.split(crops(left, BATCHES * BATCH), BATCHES), crops(right, 2 * BATCH)
    params = parameters()
    exact = jax.jit(features)(params, unseen)
    for method in METHODS:
        start = time.process_time()
        small = nf.ptq.calibrate(features, params, seen, "int4", method)
        seconds = time.process_time() - start
        errors = jax.jit(nf.transform(features))(small, unseen) - exact
        share = jnp.linalg.norm(errors) / jnp.linalg.norm(exact)
        print(f"{method}: off by {share:.1%}, in {seconds:.0f} CPU seconds", flush=True)
