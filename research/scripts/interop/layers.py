"""One layer's outputs, for the options that round activations.

Over a whole model, one flipped rounding flips many more, so the matrix compares these loosely.
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

import numfmt as nf
from research.scripts.interop.peer import (
    Checks,
    exported,
    relative_error,
    their_model,
    their_rotated_model,
)
from tests.llm.tiny import VARIANTS, save_model

TOLERANCES = {
    "int4 --method awq": 1e-5,
    "int4 --scheme nvfp4 --scheme int8 --bits 6": 0.005,
    "fp8 --activations fp8": 1e-5,
    "fp8-tensor --activations fp8-tensor --static": 1e-5,
    "int8 --activations int8 --static": 1e-5,
    "int8 --activations int8 --static --rotate": 1e-3,
    "int8 --activations int8 --method auto": 0.02,  # their scale is amax / 127.5
    "int4 --rotate --method gptq": 1e-5,
    "nvfp4 --activations nvfp4": 0.005,
}


def check(scratch: Path, quick: bool) -> Checks:
    source = save_model(scratch / "source", **VARIANTS["llama"], intermediate_size=64)
    layer, tensors = "model.layers.1.mlp.up_proj", load_file(source / "model.safetensors")
    tensors[f"{layer}.weight"][:, 3] *= 8  # so that a rotation pays
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    x, folder = np.random.default_rng(0).standard_normal((1, 50, 32), np.float32), scratch / "out"
    for options, tolerance in [*TOLERANCES.items()][-1 if quick else 0 :]:
        rotates = "--rotate" in options
        report = exported(source, f"--scheme {options}", folder)
        ours = nf.llm.load_model(folder).layers[1].mlp.up_proj(x)
        model = their_rotated_model(folder) if rotates else their_model(folder)[0]
        error = relative_error(ours, model.get_submodule(layer)(torch.tensor(x)).numpy())
        passed = error < tolerance and (f"{layer}.weight" in report["rotated"]) == rotates
        yield f"{options}: a layer's outputs differ by {error:.1e}", passed
