"""A model's folder, here or on the hub, and its JSON files."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numfmt.checkpoints.containers import hub
from numfmt.checkpoints.faults import blaming, refuse_lfs_pointer

Source = str | os.PathLike[str]
ReadJson = Callable[[Path], dict[str, Any]]
INDEX = "model.safetensors.index.json"


def fetch(source: Source, *patterns: str) -> Path:
    """The folder that holds the model, with these files downloaded if it is on the hub."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        raise NotADirectoryError(f"{source} is a file; give the model's folder")
    return hub.download(os.fspath(source), patterns)


def weight_map(folder: Path) -> dict[str, str]:
    indexes = sorted(folder.glob("*.safetensors.index.json"), key=lambda path: path.name != INDEX)
    if not indexes:
        return {}
    places = read_json(indexes[0]).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(each, str) for each in places.values()):
        raise ValueError(f"{indexes[0]} has no weight_map from tensors to files")
    return places


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(existing(path))
    with blaming(path, (ValueError, RecursionError)):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it does not hold a JSON object")
    return content


def existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"the model in {path.parent} has no {path.name}")
    return path
