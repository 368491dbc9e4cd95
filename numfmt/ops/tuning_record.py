"""The record of which kernel settings proved right, and faster than XLA, on a kind of GPU."""

import ast
import functools
import hashlib
import json
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import jax

from numfmt.native.build import cache_folder
from pallas_kernels import architectures

Record = dict[str, Any]
_SHIPPED = Path(__file__).with_name("records")
# The kernels, their operands, the XLA forms that they compete with, and the trials that judge them.
_DECIDING = (
    "pallas_kernels/**/*.py",
    *(
        f"numfmt/{name}/**/*.py"
        for name in ("formats", "quant", "lossless", "ops", "training", "autotune")
    ),
)


def why_no_kernels() -> str | None:
    """Say why kernels cannot run on this device, or return None if they can."""
    device = jax.devices()[0]
    if architectures.of(device) not in architectures.SUPPORTED:
        return f"the kernels need an NVIDIA GPU from Ampere on, and this is {device.device_kind}"
    return why_no_interpreter()


def why_no_interpreter() -> str | None:
    """Say why this JAX cannot even interpret the kernels, or return None if it can."""
    if jax.__version_info__ < (0, 11, 2):
        return f"the kernels need jax 0.11.2 or later, and this is {jax.__version__}"
    return None


def identity() -> dict[str, str]:
    """Return what a record depends on."""
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "source": source_hash()}


@functools.cache
def source_hash(root: Path = Path(__file__).parents[2]) -> str:
    """Hash the code that decides a record, without its comments and docstrings."""
    sources = sorted(path for pattern in _DECIDING for path in root.glob(pattern))
    return hashlib.sha256("".join(map(_code, sources)).encode()).hexdigest()[:12]


def _code(path: Path) -> str:
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        body = getattr(node, "body", None)
        if isinstance(body, list):
            body[:] = [each for each in body if not _is_text(each)]
    return ast.unparse(tree)


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def cache_path() -> Path:
    """Return the path of the user's record for this GPU, JAX and kernel source."""
    name = re.sub(r"[^\w.]+", "-", "-".join(identity().values())).lower()
    return cache_folder() / f"{name}.json"


def load() -> Record | None:
    """Read the user's own record for this GPU, JAX and kernel source, or else one that we ship."""
    own = cache_path()
    path = next((path for path in (own, _SHIPPED / own.name) if path.is_file()), None)
    return None if path is None else _read(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=4)
def _read(path: Path, _modified: int) -> Record:
    try:
        record = json.loads(path.read_bytes())
        return {**record, "cases": list(record["cases"])}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged; run `nfmt tune` to replace it") from error


def why_not_writable() -> str | None:
    """Say why no record can be saved, or return None if one can."""
    folder = cache_path().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"{folder} cannot keep a record ({error.strerror}); set NUMFMT_CACHE to another"
    return None


def save(record: Record) -> Path:
    """Write a record atomically, and return its path."""
    path = cache_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    return draft.replace(path)


def nearest_case(
    record: Record, kernel: str, rows: int, inputs: int, outputs: int
) -> dict[str, Any] | None:
    """Find the kernel's measured case that is closest in shape."""

    def distance(case: dict[str, Any]) -> float:
        ratios = case["rows"] / rows, case["inputs"] / inputs, case["outputs"] / outputs
        return sum(abs(math.log(ratio)) for ratio in ratios)

    cases = [case for case in record["cases"] if case["kernel"] == kernel]
    return min(cases, key=distance, default=None)
