"""Writing a folder with `nfmt quantize`, and running it in transformers."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from compressed_tensors.transform import TransformConfig, apply_transform_config

from numfmt.cli import main
from tests.llm.tiny import TOKENS

Checks = Iterator[tuple[str, bool]]  # a line to print, and whether the check passed


def quietly() -> contextlib.AbstractContextManager[io.StringIO]:
    return contextlib.redirect_stderr(io.StringIO())


def exported(source: Path | str, options: str, folder: Path) -> dict[str, Any]:
    """Writes the folder, and gives the command's report."""
    report = folder.with_suffix(".json")
    arguments = ["quantize", source, *options.split(), "-o", folder, "--json", report]
    with contextlib.redirect_stdout(io.StringIO()), quietly() as errors:
        status = main([*map(str, arguments), "--force", "--no-score"])
    assert status == 0, errors.getvalue()
    return json.loads(report.read_bytes())


def model_class(config: Any) -> Any:
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def their_model(folder: Path | str) -> tuple[Any, list[str]]:
    """Gives the model in float32, and the tensors that transformers missed or did not use."""
    with quietly():
        model, loading = model_class(
            transformers.AutoConfig.from_pretrained(folder)
        ).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
        )
        # The first call unpacks the weights, and then fails if they came out as bf16.
        with contextlib.suppress(RuntimeError):
            model(torch.tensor([[1]]))
    strays = sorted(str(name) for names in loading.values() for name in names)
    return torch.nn.Module.float(model), strays


def their_rotated_model(folder: Path) -> Any:
    """Gives the model with compressed-tensors' own hooks for its rotations, as vLLM applies them.

    It changes the folder's config, so that transformers no longer refuses it.
    """
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"]["quantization_status"] = "compressed"
    (folder / "config.json").write_text(json.dumps(config))
    model, _ = their_model(folder)
    transforms = TransformConfig.model_validate(config["quantization_config"]["transform_config"])
    for scheme in transforms.config_groups.values():
        scheme.apply = [each for each in scheme.apply if each.is_online()]
    with quietly():
        apply_transform_config(model, transforms)
    return model


def their_logits(model: Any) -> np.ndarray:
    return model(torch.tensor(TOKENS)).logits.numpy()


def relative_error(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected))
