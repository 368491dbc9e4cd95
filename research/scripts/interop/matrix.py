"""Every family with every scheme and option that changes the file.

A cell passes if transformers gives our logits and the report said that it loads the folder, or if
it raises and the report said that it would.
"""

import itertools
import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

import numfmt as nf
from numfmt.checkpoints.conventions import loaders
from research.scripts.interop import models
from research.scripts.interop.peer import (
    Checks,
    exported,
    relative_error,
    their_logits,
    their_model,
    their_rotated_model,
)
from tests.llm.tiny import TOKENS

SAME, RAISES = "same logits", "raises"
_SCHEMES = "fp8 fp8-tensor fp8-block int8 int7 int6 int5 int4 int3 int2 uint5 nf4"
_SCHEMES += " nvfp4 mxfp4 mxfp6 mxfp8"
_PLAIN = [
    f"--scheme {each} --method rtn"
    for each in [
        *_SCHEMES.split(),
        "int4 --embeddings int8",
        "int8 --activations int8",
        "int8 --activations fp8",
        "int4 --activations int8",
        "fp8 --activations fp8",
        "fp8 --activations int8",
        "fp8-block --activations fp8",
        "mxfp4 --activations mxfp4",
        "mxfp8 --activations mxfp8",
    ]
]
_WITH_BLOCK = "--scheme int4 --block 32 --method rtn"  # some rounded models have odd widths
_CALIBRATED = [
    f"{each} --windows 2 --length 16"
    for each in [
        "--scheme int4 --effort quick",
        "--scheme int4 --method awq",
        "--scheme int4 --method gptq --rotate",
        "--scheme int4,int8 --bits 6 --method rtn",
        "--scheme int4,nvfp4,int8 --bits 5 --method rtn",
        "--scheme int8 --activations int8 --static --method smoothquant",
        "--scheme fp8-tensor --activations fp8-tensor --static --method rtn",
        "--scheme nvfp4 --activations nvfp4 --method rtn",
    ]
]
_QUICK = [
    *(("llama", f"--scheme {each} --method rtn") for each in ("fp8", "int4", "int5", "nvfp4")),
    *(("llama", f"--scheme {each} --method rtn") for each in ("mxfp4", "mxfp6", "mxfp8", "nf4")),
    ("llama", "--scheme int8 --activations int8 --method rtn"),
    ("llama", "--scheme int4 --method rtn --rotate --windows 2 --length 16"),
    *(("mixtral", f"--scheme {each} --method rtn") for each in ("int4", "nvfp4")),
    ("gemma3", "--scheme int4 --method rtn"),
]
_EXACT = 1e-4
_WITH_BF16_WEIGHTS = 0.05  # compressed-tensors unpacks NVFP4 to bf16, and so rounds it once more


def check(scratch: Path, quick: bool, families: Collection[str] = ()) -> Checks:
    """Checks the cells of these families; by default, of all."""
    assert {*models.RUN, *models.ROUNDED} == {*loaders.CHECKED_TYPES}
    every = [
        *itertools.product(models.RUN, ["", *_PLAIN, _WITH_BLOCK, *_CALIBRATED]),
        *itertools.product(models.ROUNDED, _PLAIN),
    ]
    for family, options in _QUICK if quick else every:
        if families and family not in families:
            continue
        if not (source := scratch / f"{family}-source").exists():
            jax.clear_caches()  # compiled programs would otherwise fill the memory
            models.save((models.RUN | models.ROUNDED)[family], source)
        result, passed = _cell(source, options, scratch / "out", family in models.RUN)
        yield f"{family}, {options or 'dense'}: {result}", passed


def _cell(source: Path, options: str, folder: Path, is_run: bool) -> tuple[str, bool]:
    if not options:
        ours = nf.llm.load_model(source)(TOKENS)
        error = relative_error(ours, their_logits(their_model(source)[0]))
        return f"{SAME}, within {error:.1e}", error < _EXACT
    report = exported(source, options, folder)
    claim = report["loaders"]["transformers"]
    try:
        model, strays = their_model(folder)
        their_logits(model)
    except Exception as error:
        if claim["loads"]:
            return f"the report says that it loads, but it raises {error!r:.300}", False
        if not report["rotated"] or report["convention"] == "numfmt":
            return f"{RAISES}, since {claim['remark']}", True
        result, passed = _compared(their_rotated_model(folder), folder, report, is_run)
        return f"{RAISES}; with compressed-tensors' own hooks, {result}", passed
    if strays or not claim["loads"]:
        return f"it loads, with the stray tensors {strays[:2]}; the report has {claim}", False
    return _compared(model, folder, report, is_run)


def _compared(model: Any, folder: Path, report: dict[str, Any], is_run: bool) -> tuple[str, bool]:
    """Compares the weights' effect exactly, and then that of rounding the activations."""
    theirs_rounded = their_logits(model)
    for module in model.modules():
        module.quantization_enabled = False
    theirs = their_logits(model)
    ours = _ours(folder) if is_run else _theirs_on_our_weights(folder)
    error = relative_error(ours, theirs)
    has_nvfp4 = "nvfp4" in report["quantized"].values()
    passed = error < (_WITH_BF16_WEIGHTS if has_nvfp4 else _EXACT)
    result = f"{SAME if passed else 'other logits'}, within {error:.1e}"
    if not report["activations"]:
        return result, passed
    # One flipped rounding flips many more, so only the size of the effect can agree.
    their_effect = relative_error(theirs_rounded, theirs)
    result += f"; rounded activations move theirs by {their_effect:.3f}"
    if not is_run:
        return result, passed and their_effect > 0
    our_effect = relative_error(nf.llm.load_model(folder)(TOKENS), ours)
    return f"{result}, and ours by {our_effect:.3f}", passed and 0.5 < their_effect / our_effect < 2


def _decoded(name: str, tensor: Any) -> np.ndarray:
    """transformers unpacks experts in the type of their scales."""
    if not isinstance(tensor, nf.QArray):
        return np.asarray(tensor)
    values = nf.dequantize(tensor)
    if ".experts." in name and tensor.scheme.scale_format == nf.get_format("bf16"):
        values = values.astype("bfloat16")
    return np.asarray(values, np.float32)


def _dense_copy(folder: Path) -> Path:
    """Writes the weights as numfmt decodes them, with no `quantization_config`."""
    copy = folder.with_name("decoded")
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    tensors = {name: _decoded(name, each) for name, each in nf.checkpoints.load(folder).items()}
    weights = {name: w for name, w in tensors.items() if "input_" not in name.rpartition(".")[2]}
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    del config["quantization_config"]
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def _ours(folder: Path) -> np.ndarray:
    return np.asarray(nf.llm.load_model(_dense_copy(folder))(TOKENS))


def _theirs_on_our_weights(folder: Path) -> np.ndarray:
    return their_logits(their_model(_dense_copy(folder))[0])
