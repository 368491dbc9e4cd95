"""transformers with compressed-tensors runs what `nfmt quantize` writes: `make interop`."""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.numpy import load_file, save_file

import numfmt as nf
from numfmt.cli import main
from numfmt.llm.evaluation import evaluate
from numfmt.llm.text.windows import sampled_windows, text_windows
from tests.llm import tiny
from tests.llm.tiny import TOKENS, VARIANTS, save_model

MODEL = "HuggingFaceTB/SmolLM2-135M"
SCHEMES = "fp8", "fp8-tensor", "fp8-block", "int8", "int4", "nvfp4", "mxfp4"
EXPORTS = [f"{scheme} --method rtn" for scheme in SCHEMES]
REAL = {
    MODEL: EXPORTS,
    "openai-community/gpt2": [""],
    "EleutherAI/pythia-160m": ["", "int4 --method rtn"],
}
# Each with its tolerance, for one layer: over a whole model, one flipped rounding of an activation
# flips many more.
CALIBRATED = {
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
PERPLEXITY_TOLERANCE, DENSE_TOLERANCE = 0.005, 0.0005
# compressed-tensors unpacks 4-bit floats to bf16, and so rounds each weight once more.
LOGIT_TOLERANCE = {"nvfp4 --method rtn": 0.05}


Checks = Iterator[tuple[str, bool]]


def exported(source: Any, scheme: str, folder: Path) -> Path:
    arguments = ["quantize", source, "--scheme", *scheme.split(), "-o", folder, "--force"]
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = main([*map(str, arguments), "--no-score"])
    assert status == 0, err.getvalue()
    return folder


def their_model(folder: Path | str) -> Any:
    with contextlib.redirect_stderr(io.StringIO()):
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
        )
        loading["unexpected_keys"] = [k for k in loading["unexpected_keys"] if "_input." not in k]
        assert not any(loading.values()), loading
        # The first call unpacks the weights, and then fails if they came out as bf16.
        with contextlib.suppress(RuntimeError):
            model(torch.tensor([[1]]))
    return with_their_transforms(torch.nn.Module.float(model), Path(folder, "config.json"))


def with_their_transforms(model: Any, path: Path) -> Any:
    """transformers leaves them out, so compressed-tensors adds those that run with the model."""
    config = json.loads(path.read_bytes()).get("quantization_config", {}) if path.exists() else {}
    if stated := config.get("transform_config"):
        transforms = TransformConfig.model_validate(stated)
        for scheme in transforms.config_groups.values():
            scheme.apply = [each for each in scheme.apply if each.is_online()]
        with contextlib.redirect_stderr(io.StringIO()):
            apply_transform_config(model, transforms)
    return model


def their_family(name: str, folder: Path) -> Path:
    """A tiny model as transformers writes it, with seeded weights large enough to matter."""
    settings = tiny.BASE | {"intermediate_size": 64, "model_type": name} | tiny.FAMILIES[name]
    if name.startswith("gpt"):
        del settings["num_key_value_heads"]
    if name == "gpt2":
        settings["n_inner"] = settings.pop("intermediate_size")
    config = transformers.AutoConfig.for_model(**settings)
    with contextlib.redirect_stderr(io.StringIO()):
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_file(tiny.seeded(shapes_in(folder)), folder / "model.safetensors", {"format": "pt"})
    return tiny.with_tokenizer(folder)


def shapes_in(folder: Path) -> dict[str, tuple[int, ...]]:
    return {name: w.shape for name, w in sorted(load_file(folder / "model.safetensors").items())}


def record(scratch: Path) -> None:
    lines = []
    for name in tiny.FAMILIES:
        folder = their_family(name, scratch / name)
        logits = their_model(folder)(torch.tensor(TOKENS)).logits[0, -1, :8].tolist()
        config = json.loads((folder / "config.json").read_bytes())
        family = {"logits": [round(x, 6) for x in logits], "config": config}
        lines.append(f'"{name}": {json.dumps(family | {"shapes": shapes_in(folder)})}')
    tiny.FAMILIES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def with_bf16_experts(model: Any) -> Any:
    """transformers unpacks experts in the type of their scales."""
    return jax.tree.map(lambda w: w.astype("bfloat16") if w.ndim == 3 else w, model)


def same_logits(name: str, source: Path, scheme: str, scratch: Path) -> tuple[str, bool]:
    folder = exported(source, scheme, scratch / "out") if scheme else source
    theirs = their_model(folder)(torch.tensor(TOKENS)).logits.numpy()
    model = nf.llm.load_model(folder)
    if scheme.startswith("int4") and model.config.experts:
        model = with_bf16_experts(nf.llm.load_model(folder, dense=True))
    ours = np.asarray(model(TOKENS))
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    line = f"{name}, {scheme or 'dense'}: logits differ by {error:.1e}"
    return line, error < LOGIT_TOLERANCE.get(scheme, 1e-4)


def check_architectures(scratch: Path, quick: bool) -> Checks:
    for name, options in VARIANTS.items() if not quick else [("llama", VARIANTS["llama"])]:
        source = save_model(scratch / name, **options, intermediate_size=64)
        for scheme in ["", *EXPORTS]:
            yield same_logits(name, source, scheme, scratch)


def check_families(scratch: Path) -> Checks:
    for name in tiny.FAMILIES:
        source = their_family(name, scratch / name)
        # compressed-tensors takes only torch's Linear, and GPT-2's layers are of another class.
        for scheme in ["", *["int4 --windows 2", "fp8 --method rtn"] * (name != "gpt2")]:
            yield same_logits(name, source, scheme, scratch)


def check_calibrated(scratch: Path, quick: bool) -> Checks:
    source = save_model(scratch / "source", **VARIANTS["llama"], intermediate_size=64)
    layer, tensors = "model.layers.1.mlp.up_proj", load_file(source / "model.safetensors")
    tensors[f"{layer}.weight"][:, 3] *= 8  # so that a rotation pays
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    x = np.random.default_rng(0).standard_normal((1, 50, 32), np.float32)
    for options, tolerance in [*CALIBRATED.items()][-2 * quick :]:
        folder = exported(source, options, scratch / "out")
        theirs = their_model(folder).model.layers[1].mlp.up_proj(torch.tensor(x)).numpy()
        ours = np.asarray(nf.llm.load_model(folder).layers[1].mlp.up_proj(x))
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        rotation = nf.checkpoints.load(folder)[f"{layer}.weight"].rotation
        passed = error < tolerance and (rotation > 1) == ("--rotate" in options)
        yield f"{options}: a layer's outputs differ by {error:.1e}", passed


def check_perplexity(scratch: Path, text: Path | None, count: int) -> Checks:
    for name, schemes in REAL.items():
        if text:
            windows = text_windows(text, nf.llm.load_tokenizer(name), count, 512)
        else:
            samples = sampled_windows(nf.llm.load_model(name), count, 512, lambda _: None)
            windows = np.stack([*samples])
        for scheme in schemes:
            folder = exported(name, scheme, scratch / "out") if scheme else name
            ours = evaluate(nf.llm.load_model(folder), [], windows)[0].perplexity
            model, batches = their_model(folder), torch.tensor(windows, dtype=torch.long).split(1)
            theirs = np.exp(np.mean([float(model(ids, labels=ids).loss) for ids in batches]))
            yield (
                f"{name}, {scheme or 'dense'}: perplexity {ours:.3f}, theirs {theirs:.3f}",
                abs(theirs / ours - 1) < (PERPLEXITY_TOLERANCE if scheme else DENSE_TOLERANCE),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="to score; else the model's own samples")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens")
    parser.add_argument("--quick", action="store_true", help="tiny models only, as in CI")
    parser.add_argument("--record", action="store_true", help="write the tests' families.json")
    options = parser.parse_args()
    os.environ["NUMFMT_NATIVE"] = "off"  # the kernels' own rounding would hide a small misreading
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        at = Path(scratch)
        if options.record:
            record(at)
        parts = [check_architectures(at, options.quick), check_calibrated(at, options.quick)]
        real = check_perplexity(at, options.text, options.windows)
        for checks in parts if options.quick else [*parts, check_families(at), real]:
            for line, passed in checks:
                print("ok  " if passed else "FAIL", line, flush=True)
                failures += not passed
    sys.exit(failures > 0)
