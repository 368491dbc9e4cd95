"""Runs what `nfmt quantize` writes in transformers, with compressed-tensors: `make interop`."""

import argparse
import collections
import itertools
import os
import sys
import tempfile
from pathlib import Path

import jax
import torch
import transformers

from research.scripts.interop import dense, layers, matrix, models, perplexity

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="to score; else the model's own samples")
parser.add_argument("--windows", type=int, default=4, help="of 512 tokens")
parser.add_argument("--quick", action="store_true", help="a few cells of the matrix, as in CI")
parser.add_argument("--family", nargs="+", default=(), help="only these rows of the matrix")
parser.add_argument("--record", action="store_true", help="write the tests' families.json")
options = parser.parse_args()
os.environ["NUMFMT_NATIVE"] = "off"  # the kernels' own rounding would hide a small misreading
# Tiny models spend their time compiling, and real ones running.
jax.config.update("jax_disable_most_optimizations", options.quick or bool(options.family))
torch.set_grad_enabled(False)
transformers.logging.set_verbosity_error()

counts = collections.Counter[str]()
with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    if options.record:
        models.record(scratch)
    parts = [matrix.check(scratch, options.quick, options.family)]
    if not options.family:
        parts.append(layers.check(scratch, options.quick))
    if not options.family and not options.quick:
        parts += [dense.check(scratch), perplexity.check(scratch, options.text, options.windows)]
    for line, passed in itertools.chain(*parts):
        print("ok  " if passed else "FAIL", line, flush=True)
        kinds = (kind for kind in (matrix.SAME, matrix.RAISES) if f": {kind}" in line)
        counts[next(kinds, "other checks passed") if passed else "failed"] += 1
print("; ".join(f"{kind}: {count}" for kind, count in counts.items()))
sys.exit(counts["failed"] > 0 or not counts.total())
