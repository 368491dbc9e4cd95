"""Operands for the accelerators' forms of a product, and ways to run and to read those forms."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import numfmt as nf
from numfmt.quant import platforms

SCHEMES = {
    "e5m2": nf.get_scheme("fp8-tensor", element="e5m2"),
    "fp8-128": nf.get_scheme("fp8", block=128),
    "fp8-128-e8m0": nf.get_scheme("fp8", block=128, scale_format="e8m0"),
    "fp8-e8m0": nf.get_scheme("fp8", scale_format="e8m0"),
    "int8-128": nf.get_scheme("int8", block=128),
    "int8-256": nf.get_scheme("int8", block=256),
    "int4-channel": nf.get_scheme("int4", block="channel"),
    "mxfp8-2d": nf.get_scheme("mxfp8", block=(32, 32)),
    "nvfp4-2d": nf.get_scheme("nvfp4", block=(16, 16)),
}


def cast(x, name, axis):
    """Quantize a matrix along `axis`, or cast it if `name` is a dtype's."""
    if name in ("float32", "bfloat16", "float16"):
        return jnp.asarray(x, name)
    if name == "nvfp4-rows":  # with a tensor scale for each stored row
        rows = jax.vmap(lambda row: nf.quantize(row, "nvfp4"))(jnp.moveaxis(x, axis, -1))
        return rows.T if axis == 0 else rows
    return nf.quantize(x, SCHEMES.get(name, name), axis=axis)


def values(q):
    """Return `q` in float64, without the subnormals that a CPU's products read as zero."""
    wide = np.asarray(q).astype(np.float64)
    return np.where(np.abs(wide) < 2.0**-126, 0, wide)


def take_branch(monkeypatch, platform):
    """Run the form that is meant for `platform` on whatever is here."""

    def on_platforms(*operands, **branches):
        # Work that runs at once, such as making the operands, has only the CPU's branch.
        return (branches.get(platform) or branches.get("default") or branches["cpu"])(*operands)

    monkeypatch.setattr(platforms, "on_platforms", on_platforms)


def lowered(platform, function, *operands):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=(platform,)).as_text()


def dots(text, operation="dot_general"):
    """List the element types of each product in StableHLO, such as `i8 i8 i32`."""
    lines = [line for line in text.splitlines() if re.search(rf"hlo\.{operation}\b", line)]
    return [" ".join(re.findall(r"tensor<(?:\d+x)*(\w+)>", line)) for line in lines]
