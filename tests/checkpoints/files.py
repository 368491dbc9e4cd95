"""Checkpoints in other tools' conventions, packed here by hand and not by the package."""

import json

import numpy as np
from safetensors.numpy import save_file

from numfmt.checkpoints import loose
from tests.support import SHARED, shared

VECTORS = sorted(path.stem for path in SHARED.glob("vectors/*.safetensors")) or ["nvfp4_modelopt"]


def vector(name):
    path = shared(f"vectors/{name}.safetensors")
    return path, {key: read() for key, read in loose.readers(path).items()}


def words(nibbles, order=range(8)):
    """Each eight along the last axis as an int32, with `order[0]` lowest."""
    runs = nibbles.reshape(*nibbles.shape[:-1], -1, 8).astype(np.uint32)
    return sum(runs[..., source] << 4 * place for place, source in enumerate(order)).view(np.int32)


def int4_layer(tool, shape=(16, 64), group=32, seed=0):
    """The stored tensors by suffix, the config, and the `[out, in]` values."""
    rng, (outputs, inputs) = np.random.default_rng(seed), shape
    codes, groups = rng.integers(0, 16, shape), np.arange(inputs) // group
    zeros = rng.integers(1, 16, (outputs, inputs // group))
    scales = rng.uniform(0.01, 0.05, zeros.shape).astype(np.float16)
    config = {"quant_method": tool.partition("_")[0], "bits": 4, "group_size": group}
    if tool == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        stored = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order)}
    else:
        groups = rng.permutation(groups)
        config |= {"checkpoint_format": tool, "desc_act": True}
        stored = {"qweight": words(codes).T, "qzeros": words(zeros.T - (tool == "gptq"))}
        stored["g_idx"] = groups.astype(np.int32)
    values = (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32)
    return stored | {"scales": scales.T}, config, values.astype(np.float32)


def save_folder(folder, tensors, config):
    """`config` joins any config.json that is there."""
    folder.mkdir(exist_ok=True)
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    save_file(contiguous, folder / "model.safetensors")
    path = folder / "config.json"
    others = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(others | {"quantization_config": config}))
    return folder
