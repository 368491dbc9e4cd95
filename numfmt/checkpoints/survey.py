"""What is in a model's tensors: entropy by field, and the size in each lossless layout."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from numfmt.checkpoints import sources
from numfmt.checkpoints.archive import compressed
from numfmt.checkpoints.finite import is_finite
from numfmt.checkpoints.reading import Checkpoint
from numfmt.formats import FloatFormat
from numfmt.lossless.entropy import Entropy, by_field, code_counts, entropy, entropy_of_counts
from numfmt.quant import QArray

LAYOUTS = "fixed", "tiered", "archive"


@dataclasses.dataclass(frozen=True)
class Survey:
    """Entropies and sizes are in bits a value, and None where they do not apply.

    `totals` has a row for each dtype, with the tensors' figures weighted by their sizes.
    `exponents` counts each dtype's exponent fields, less the bias.
    """

    tensors: list[dict[str, Any]]
    totals: list[dict[str, Any]]
    exponents: dict[str, dict[int, int]]


def survey(listing: sources.Listing, on_tensor: Callable[[], None]) -> Survey:
    rows = []
    exponents: dict[str, Any] = collections.defaultdict(collections.Counter)
    for entry, stored in listing.tensors():
        row: dict[str, Any] = {"name": entry.name, "dtype": entry.dtype, "shape": entry.shape}
        row |= {"values": int(np.prod(entry.shape))} | dict.fromkeys([*Entropy._fields, *LAYOUTS])
        w = sources.dense(stored)
        row["finite"] = is_finite(entry.name, w)
        if compressed.is_archived(entry) and entry.size:
            counts, fmt = code_counts(w)
            assert isinstance(fmt, FloatFormat)
            row |= entropy_of_counts(counts, fmt)._asdict()
            found = enumerate(by_field(counts, fmt).sum((0, 2)).tolist())
            exponents[entry.dtype].update({field - fmt.bias: n for field, n in found if n})
            for layout in LAYOUTS if entry.dtype == "BF16" else ["archive"]:
                row[layout] = 8 * compressed.coded_size(entry, w, layout) / w.size
        del w, stored  # before the next is read
        rows.append(row)
        on_tensor()
    totals = [_total(dtype, rows) for dtype in exponents]
    return Survey(rows, totals, {dtype: dict(sorted(n.items())) for dtype, n in exponents.items()})


def quantized_weights(
    checkpoint: Checkpoint, on_tensor: Callable[[], None]
) -> list[dict[str, Any]]:
    """A row for each, with the entropy of its codes."""
    rows = []
    for name, q in checkpoint.tensors(checkpoint.assemblies.__contains__):
        if isinstance(q, QArray):
            assembly, scheme = checkpoint.assemblies[name], q.scheme
            inputs = assembly.declared.activations
            rows.append(
                {
                    "name": name,
                    "convention": assembly.convention,
                    "scheme": scheme.name,
                    "shape": q.shape,
                    "element": scheme.element.name,
                    "block": scheme.block if scheme.scale_format else None,
                    "scale": scheme.scale_format and scheme.scale_format.name,
                    "zero_points": not scheme.symmetric,
                    "act_order": q.permutation is not None,
                    "activations": inputs and inputs.name + " static" * assembly.declared.static,
                    "finite": is_finite(name, q),
                    "bits_per_weight": q.bits_per_weight,
                    "code_entropy": entropy(q).whole
                    if q.size and scheme.element.bits <= 16
                    else None,
                }
            )
        on_tensor()
    return rows


def _total(dtype: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    own = [row for row in rows if row["dtype"] == dtype and row["values"]]
    values = sum(row["values"] for row in own)
    means = {
        key: None if own[0][key] is None else sum(row[key] * row["values"] for row in own) / values
        for key in [*Entropy._fields, *LAYOUTS]
    }
    return {"name": "all", "dtype": dtype, "shape": (values,), "values": values} | means
