"""The record of which kernel settings proved right, and faster than XLA, on a kind of GPU."""

import ast
import functools
import hashlib
import json
import math
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax

from numfmt.native.build import cache_folder
from numfmt.ops.gpu import cards
from pallas_kernels import architectures

Record = dict[str, Any]
_SHIPPED = Path(__file__).parents[1] / "records"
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
    device = cards.in_use()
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
    own = {"device": cards.in_use().device_kind, "jax": jax.__version__, "source": source_hash()}
    return own | cards.software()


@functools.cache
def source_hash(root: Path = Path(__file__).parents[3]) -> str:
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
    """Return the path of the user's record for this `identity`."""
    known = identity()
    digest = hashlib.sha256(json.dumps(known).encode()).hexdigest()[:12]
    return cache_folder() / (re.sub(r"\W+", "-", f"{known['device']} {digest}").lower() + ".json")


def load() -> Record | None:
    """Read the user's own record for this `identity`, or else one that we ship."""
    own = cache_path()
    for path in own, _SHIPPED / own.name:
        try:
            return _read(path, path.stat().st_mtime_ns)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            _say_unreadable(path, error.strerror)
    return None


@functools.cache
def _say_unreadable(path: Path, cause: str) -> None:
    warnings.warn(
        f"numfmt is not using {path} ({cause}); set NUMFMT_CACHE to a folder of your own",
        stacklevel=2,
    )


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
